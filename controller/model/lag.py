"""Closed forms for staleness, from Applied Compute (Garg and Li, 2025; Dong, Goel and Yu, 2026)."""


def queue_mean_lag(in_flight: float, per_batch: float, queue_batches: float, rho: float, tail_factor: float) -> float:
    """The mean lag when samplers never stop, and feed a queue that drops its oldest entry when it is full.

    `in_flight` and `per_batch` count rollouts. `rho` is sampling throughput divided by training throughput.
    `tail_factor` is the mean length of a group's longest response divided by the mean length of all responses.
    """
    generating = in_flight * tail_factor / per_batch
    return generating + rho if rho < 1 else generating / rho + (2 * queue_batches + rho - 1) / (2 * rho)


def worst_lag(max_tokens: int, token_s: float, step_s: float) -> float:
    """The steps that the longest possible response spans. If that exceeds the limit, the trainer sometimes waits."""
    return max_tokens * token_s / step_s
