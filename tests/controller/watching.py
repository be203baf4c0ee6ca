"""Made-up observations for the watchdog."""

from controller.observation import BatchReading, Observation, TrainerReading

LAG = 2


def seen(step, rewards=(), batch=None, held_out=None, **trainer):
    """`batch` and `held_out` have further fields of the batch and of the observation."""
    readings = {"staleness_mean": LAG, "staleness_max": LAG, "rewards": rewards} | (batch or {})
    batch = BatchReading([()] * len(rewards), 0, 0, **readings)
    return Observation(step, 0, 0, None, None, TrainerReading(0, 0, 0, **trainer), batch, None, {}, 1, **held_out or {})


def first_collapse(history):
    return next((step for step, health in enumerate(history, 1) if health.collapse), None)
