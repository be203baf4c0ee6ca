"""Gives responses their rewards, and plays episodes with the user's tools and environments.

All such code runs in a host (`hosts/`), which serves a `RewardService`, or an `EnvironmentService` that extends it.

Every reward takes one route. `Scorer.score_in_parts` (`rewards/pool.py`) makes a `Request`, and a host gives that to
`score_group` (`rewards/scoring.py`). Scorers differ only in which host they ask: any idle one, or the one that has the
group's environments, which they reach through its `Runner` (`runner.py`).
"""
