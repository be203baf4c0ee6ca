"""The controller in a training loop of your own, with neither torch nor Ray: `python examples/own_loop.py`.

`take_step` stands in for your framework. Its numbers are made up; yours would be measured.
"""

from trimtab.control import (
    BatchReading,
    DecodeReading,
    Knobs,
    Limits,
    Observation,
    SamplerReading,
    TrainerReading,
    decide,
    initial_state,
    load_policy,
)

LIMITS = Limits(slots=16, min_trainers=2, staleness_ceiling=8, max_concurrency=128, group_size=8, max_tokens=4096)


def take_step(step: int, knobs: Knobs, now: float) -> Observation:
    length = 500 if step < 30 else 3000
    rollouts = knobs.batch_groups * LIMITS.group_size
    tokens = rollouts * length
    engine_steps = tokens // knobs.concurrency
    decode_s = engine_steps * (0.008 + 0.0002 * knobs.concurrency)
    train_s = 2 + tokens / (7000 * knobs.trainers)
    step_s = max(train_s, decode_s / (LIMITS.slots - knobs.trainers))
    return Observation(
        step=step,
        time_s=now + step_s,
        interval_s=step_s,
        knobs=knobs,
        limits=LIMITS,
        trainer_ranks=knobs.trainers,
        trainer=TrainerReading(train_s, publish_s=0, computed_tokens=tokens, noise_signal=1.0, noise_variance=40.0),
        batch=BatchReading(
            [[length] * LIMITS.group_size] * knobs.batch_groups, 0, 0, staleness_mean=1, staleness_max=1
        ),
        samplers=SamplerReading([DecodeReading(engine_steps, tokens, 0, 0, decode_s)], finished_rollouts=rollouts),
        slot_s={"starved": (step_s - train_s) * knobs.trainers},
    )


def main() -> None:
    policy = load_policy("default")
    policy = policy.model_copy(update={"lending": policy.lending.model_copy(update={"mode": "pinned"})})
    knobs = Knobs(trainers=4, batch_groups=16, max_staleness=4, concurrency=32)
    state, now = initial_state(policy, knobs.batch_groups, knobs), 0.0
    for step in range(1, 61):
        seen = take_step(step, knobs, now)
        decision, state = decide(policy, seen, state)
        if decision.after != knobs:
            print(f"step {step}: {knobs.differences(decision.after)}, because {decision.message}")
        knobs, now = decision.after, seen.time_s


if __name__ == "__main__":
    main()
