"""What a user's loop may report of a step, and the observation that the controller gets from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any

import numpy as np

from controller.knobs import Knobs
from controller.observation import BatchReading, DecodeReading, Observation, Outline, SamplerReading, TrainerReading
from trimtab.errors import InputError
from trimtab.integrations.own_loop.description import Loop

ENGINE_SIGNALS = ("step_s", "train_s", "decode", "response_tokens")
NEEDS = {
    "batch_groups": ("step_s", "noise_signal", "noise_variance"),
    "max_staleness": ("step_s", "train_s", "staleness"),
    "trainers": ("step_s", "train_s", "sample_s"),
    "concurrency": ENGINE_SIGNALS,
    "lending": ENGINE_SIGNALS,
    "learning_rate": ("step_kl", "entropy"),
}
"""The signals without which each setting holds."""
NEVER_NEGATIVE = (
    *("staleness", "schedule_scale", "kl_floor", "groups", "equal_groups", "prompt_tokens", "response_tokens_mean"),
    *("grad_norm", "reward_gain_error", "held_out_error", "held_out_step"),
)
GOES_WITH = {
    "reward_gain": "reward_gain_error",
    "reward_gain_error": "reward_gain",
    "held_out_error": "held_out_reward",
    "held_out_step": "held_out_reward",
}
"""For each signal that means nothing alone, the one that it needs."""


@dataclass
class Readings:
    """docs/steering.md says what each means. Every one may be left out, and NaN counts as left out."""

    step_s: float | None = None
    train_s: float | None = None
    sync_s: float | None = None
    sample_s: float | None = None
    move_s: float | None = None
    fixed_s: float | None = None
    noise_signal: float | None = None
    noise_variance: float | None = None
    step_kl: float | None = None
    kl_floor: float | None = None
    entropy: float | None = None
    staleness: float | None = None
    ess: float | None = None
    schedule_scale: float | None = None
    prompt_tokens: float | None = None
    groups: float | None = None
    equal_groups: float | None = None
    grad_norm: float | None = None
    response_tokens_mean: float | None = None
    reward_gain: float | None = None
    reward_gain_error: float | None = None
    drift_loss: float | None = None
    held_out_reward: float | None = None
    held_out_error: float | None = None
    held_out_step: float | None = None
    rewards: Sequence[float] = ()
    response_tokens: Sequence[Sequence[int]] = ()
    decode: Sequence[DecodeReading] = ()
    kl_by_lag: Mapping[int, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any], group_size: int) -> "Readings":
        """Take numbers and sequences from torch and numpy too, and copy them."""
        known = [each.name for each in fields(cls)]
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise InputError(f"there is no signal {name!r}; the signals are {', '.join(known)}")
            if value is None:
                continue
            try:
                values[name] = _plain(name, value, group_size)
            except (TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
                raise InputError(f"the signal {name} can't be {value!r:.100}: {error}") from None
        for name, partner in GOES_WITH.items():
            if values.get(name) is not None and partner not in given:
                raise InputError(f"the signal {name} means nothing without {partner}; give both or neither")
            if values.get(partner) is None:
                values[name] = None
        readings = cls(**values)
        if readings.step_s is not None and (readings.train_s or 0) > 1.01 * readings.step_s:
            raise InputError(
                f"train_s is {readings.train_s:g}, but it is a part of step_s, which is {readings.step_s:g}"
            )
        return readings

    def given(self) -> set[str]:
        """The signals that this step has, with those that others stand in for."""
        names = {name for name, value in vars(self).items() if isinstance(value, float) or value}
        if self.kl_by_lag:
            names.add("step_kl")
        if self.decode:
            names.add("sample_s")
        return names

    def observation(
        self, loop: Loop, step: int, time_s: float, knobs: Knobs, lacking: Mapping[str, Sequence[str]]
    ) -> Observation:
        step_s = self.step_s or 0.0
        train_s = self.train_s or 0.0
        sync_s = self.sync_s or 0.0
        lag = self.staleness or 0.0
        if self.staleness is None and loop.overlapped:
            lag = self._mean_token_lag()
        if lag and not loop.overlapped:
            raise InputError("staleness is above 0, so give the loop's max_staleness in knobs or in fixed")
        held_out_step = None if self.held_out_step is None else round(self.held_out_step)
        if held_out_step and held_out_step > step:
            raise InputError(f"held_out_step is {held_out_step}, but this is only step {step}")
        groups = round(self.groups or len(self.response_tokens) or knobs.batch_groups) or 1
        lengths = self.response_tokens if len(self.response_tokens) == groups else [()] * groups
        has_engines = set(ENGINE_SIGNALS) <= self.given()
        rollouts = groups * loop.group_size
        trainer = TrainerReading(
            train_s=train_s,
            publish_s=sync_s,
            computed_tokens=round(sum(map(sum, lengths)) + rollouts * (self.prompt_tokens or 0)),
            ess=self.ess,
            ess_by_lag={round(lag): (rollouts, self.ess)} if self.ess else {},
            noise_signal=self.noise_signal,
            noise_variance=self.noise_variance and self.noise_variance * loop.minibatches,  # an update has only a part
            entropy=self.entropy,
            kl_by_lag=self.kl_by_lag,
            update_kl=self.step_kl,
            update_kl_floor=self.kl_floor,
            taught_groups=None if self.equal_groups is None else max(0, groups - round(self.equal_groups)),
            reward_gain=self.reward_gain,
            reward_gain_error=self.reward_gain_error,
            drift_loss=self.drift_loss,
            grad_norm=self.grad_norm,
        )
        batch = BatchReading(
            response_tokens=lengths,
            prompt_tokens_mean=self.prompt_tokens or 0.0,
            skipped_groups=0,
            staleness_mean=lag,
            staleness_max=math.ceil(lag),
            rewards=self.rewards,
            stated_tokens_mean=self.response_tokens_mean,
        )
        rest_s = max(0.0, step_s - train_s - sync_s)
        limits = loop.limits
        slot_s = {"training": train_s, "syncing": sync_s, "starved" if loop.overlapped else "generating": rest_s}
        return Observation(
            step=step,
            time_s=time_s + step_s,
            interval_s=step_s,
            knobs=knobs,
            limits=limits,
            trainer=trainer,
            batch=batch,
            samplers=SamplerReading(self.decode, rollouts if self.decode else 0, self.sync_s),
            slot_s={state: seconds * knobs.trainers for state, seconds in slot_s.items()},
            trainer_ranks=knobs.trainers,
            lent=bool(knobs.lending),
            moved=self.move_s is not None,
            move_s=self.move_s,
            outline=None if has_engines else Outline(loop.overlapped, self.sample_s, self.fixed_s),
            lacking=lacking,
            only_advises=loop.advise_only,
            held_out_reward=self.held_out_reward,
            held_out_error=self.held_out_error,
            held_out_step=held_out_step,
        )

    def _mean_token_lag(self) -> float:
        tokens = {lag: count for lag, (count, _) in self.kl_by_lag.items() if lag >= 0 and count > 0}
        return fmean(list(tokens), list(tokens.values())) if tokens else 0.0


def _plain(name: str, value: Any, group_size: int) -> Any:
    if name == "decode":
        return [DecodeReading(*map(float, each)) for each in value]  # type: ignore[arg-type]
    if name == "kl_by_lag":
        return {int(lag): (int(tokens), float(kl)) for lag, (tokens, kl) in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "rewards":
        rewards = np.array(value, dtype=float).ravel()
        return rewards[np.isfinite(rewards)].tolist()
    if name == "response_tokens":
        groups = value if not value or np.ndim(value[0]) else np.reshape(value, (-1, group_size))
        if len(set(map(len, groups))) > 1:
            raise ValueError("its groups differ in size")
        return np.array(groups, dtype=int).tolist()
    if (name.endswith("_s") or name in NEVER_NEGATIVE) and value < 0:
        raise ValueError("it is negative")
    return float(value) if math.isfinite(value) else None
