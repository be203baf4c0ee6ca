"""The checks of a learning rate that a job and a user's own loop share."""

from trimtab.errors import InputError


def check_rate_ceiling(learning_rate: float, max_learning_rate: float | None) -> None:
    """Raises ValueError, since it is called by a schema's validator."""
    if max_learning_rate and learning_rate > max_learning_rate:
        raise ValueError(
            f"learning_rate is {learning_rate:g}, above max_learning_rate ({max_learning_rate:g}); "
            "lower the one or raise the other"
        )


def check_resumed_rate(key: str, before: float | None, now: float, found_scale: float) -> str | None:
    """Refuse a raised rate that a stored state would raise again. Return the effect of any other change of the rate.

    A state keeps the rate as a multiple of the user's, `found_scale`, so a tuned rate that was copied into the
    settings would be multiplied twice. `key` is the user's name for the rate.
    """
    if found_scale == 1 or before is None or before == now:
        return None
    effect = (
        f"the run's policy multiplies {key} by {found_scale:.3g}, so {now:g} would train at {found_scale * now:.3g}"
    )
    if now > before > 0 and found_scale > 1:
        raise InputError(f"{effect}; set it back to {before:g} to resume")
    return effect
