"""Turns the result of a training step, live or simulated, into what the controller reads."""

from controller.observation import TrainerReading
from trainer.batch import StepResult
from trainer.ess import pooled


def reading_of(result: StepResult, entropy: float | None, train_s: float, publish_s: float) -> TrainerReading:
    by_lag = result.token_weights
    overall = pooled(by_lag.values()) if by_lag else None
    gain = result.gain._asdict() if result.gain else {}
    return TrainerReading(
        train_s=train_s,
        publish_s=publish_s,
        computed_tokens=result.computed_tokens,
        ess=overall.ess if overall else None,
        ess_by_lag={lag: (sums.tokens, sums.ess) for lag, sums in by_lag.items()},
        noise_signal=result.noise.signal if result.noise else None,
        noise_variance=result.noise.variance if result.noise else None,
        sequence_ess=result.sequence_ess,
        entropy=entropy,
        kl=overall.kl if overall else None,
        kl_by_lag={lag: (sums.tokens, sums.kl) for lag, sums in by_lag.items()},
        masked_share=result.masked_share,
        truncated_share=result.truncated_share,
        grad_norm=result.grad_norm if result.updated else None,
        **gain,
    )
