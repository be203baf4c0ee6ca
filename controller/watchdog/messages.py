"""Puts the watchdog's verdicts into words."""

from controller.watchdog.health import Health


def announcement(step: int, before: Health, health: Health) -> str | None:
    """The gravest of the things that this step has newly shown, if there is one."""
    if health.collapse:
        advice = "The usual cause is too high a learning rate; docs/watchdog.md says how to go back"
        news = f"{_collapse(step, health)}. It was last healthy at step {health.healthy_step}. {advice}"
        return None if before.collapse else news
    if causes := [each.cause for signal, each in health.concerns.items() if signal not in before.concerns]:
        return f"training may be going wrong at step {step}: {'; '.join(causes)}"
    if health.plateau == before.plateau:
        return None
    if health.plateau == "solved":
        highest = health.extremes.highest
        return f"the task looks solved at step {step}: nearly every group earns the highest reward seen, {highest:.3g}"
    if health.plateau == "stalled":
        return f"learning has stalled by step {step}: the last third of the run has not raised the reward"
    return None


def rollback_warning(step: int, health: Health, rate_cap: float) -> str:
    return (
        f"{_collapse(step, health)}. The run goes back to a state from step {health.healthy_step} or before, and keeps "
        f"the learning rate below {rate_cap:.2g} times the job's"
    )


def _collapse(step: int, health: Health) -> str:
    return f"training has collapsed by step {step}: {health.collapse}"
