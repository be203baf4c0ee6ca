"""Scores whole groups, and keeps the budget of failures."""

import time
from collections import deque
from collections.abc import Callable

from trimtab.errors import RunError
from trimtab.live.group_store import Groups, LiveGroup
from trimtab.preflight.checks import Checked, PromptSet
from trimtab.rewards.pool import RewardError, RewardPool
from trimtab.scheduling.ledger import Outcome
from trimtab.worker.messages import Finished

WINDOW_GROUPS = 100
UNIFORM_SHARE = 0.95


class Scoring:
    def __init__(self, checked: Checked, pool: RewardPool, say: Callable[[str], None]) -> None:
        self.gave_up: RunError | None = None
        """Why the run has to stop. The trainers are still well, and can save the model."""
        self._checked, self.pool, self._say = checked, pool, say
        self._failures: deque[bool] = deque(maxlen=WINDOW_GROUPS)
        self._uniform: deque[float | None] = deque(maxlen=WINDOW_GROUPS)
        self._warned_of_uniform = False

    async def rewards(self, source: PromptSet, row: int, rollouts: list[Finished]) -> list[float]:
        texts, tokens = [each.text for each in rollouts], [each.tokens for each in rollouts]
        return await self.pool.score(source.dataset, row, texts, tokens)

    async def score(self, group: LiveGroup, groups: Groups) -> Outcome | None:
        """None if it failed."""
        started = time.monotonic()
        try:
            rewards = await self.rewards(self._checked.train, group.row, group.finished)
        except RewardError as error:
            if group.id in groups and groups.order.failed(group.row) == 1:
                self._count_failure(group.row, error)
            return None
        groups.order.scored(group.row)
        self._failures.append(False)
        outcome = group.score(rewards, time.monotonic() - started)
        self._watch_for_uniform(rewards[0] if outcome.skipped else None)
        return outcome

    def _count_failure(self, row: int, error: RewardError) -> None:
        self._failures.append(True)
        failed = sum(self._failures)
        if failed > self._checked.job.reward.max_failed_share * WINDOW_GROUPS:
            self.gave_up = RunError(
                f"the reward failed on {failed} of the last {len(self._failures)} prompts, "
                f"which is over reward.max_failed_share. On row {row}: {error}"
            )
        elif failed == 1:
            self._say(f"warning: the reward failed on row {row}, so its group is left out and sampled again: {error}")

    def _watch_for_uniform(self, reward: float | None) -> None:
        self._uniform.append(reward)
        equal = [each for each in self._uniform if each is not None]
        if len(equal) < len(self._uniform) / 2:
            self._warned_of_uniform = False
        elif len(equal) >= max(UNIFORM_SHARE * len(self._uniform), WINDOW_GROUPS / 4) and not self._warned_of_uniform:
            self._warned_of_uniform = True
            self._say(
                f"warning: {len(equal)} of the last {len(self._uniform)} groups had equal rewards (on average "
                f"{sum(equal) / len(equal):.3g}), so almost nothing is being learnt. The task may be too hard or too "
                "easy, or the reward broken; see samples.jsonl"
            )
