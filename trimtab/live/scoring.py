"""Scores whole groups in the reward processes, and watches for a reward that keeps failing or never varies."""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from controller.observation import EpisodeReading
from trainer.batch import has_gradient
from trimtab.config.job import Job
from trimtab.config.user_code.errors import EnvironmentFailed, RewardError
from trimtab.data.prompts import Prompts
from trimtab.episodes.environments.replies import completions_of
from trimtab.episodes.rewards.pool import Scorer
from trimtab.episodes.rewards.scoring import Scores
from trimtab.episodes.turns import overrides_in_words
from trimtab.errors import RunError
from trimtab.live.credit import Credit
from trimtab.live.group_store import StoredGroup
from trimtab.scheduling.ledger import Outcome

WINDOW_GROUPS = 100
UNIFORM_SHARE = 0.95
FAILING_TOOLS_SHARE = 0.8


class Scoring:
    def __init__(self, pool: Scorer, prompts: Prompts, job: Job, say: Callable[[str], None]) -> None:
        self.gave_up: RunError | None = None
        """The error to end the run with, once too many rewards have failed. The model is saved first."""
        self.pool = pool
        self._prompts = prompts
        self._say = say
        self._credit = Credit(job, pool)
        self._max_failed_share = job.reward.max_failed_share
        self._failures: deque[bool] = deque(maxlen=WINDOW_GROUPS)
        self._uniform: deque[float | None] = deque(maxlen=WINDOW_GROUPS)
        self._warned_of_uniform = False
        self._parts = prompts.dataset.parts
        self._tool_uses: deque[EpisodeReading] = deque(maxlen=WINDOW_GROUPS)
        self._overridden: set[str] = set()
        self._told_of_loss = self._warned_of_tools = False

    async def rewards(self, prompts: Prompts, group: StoredGroup) -> Scores:
        texts = [each.text for each in group.finished]
        tokens = [each.tokens for each in group.finished]
        prompt = group.finished[0].prompt
        prompt_text = prompts.text(prompt) if "prompt_text" in self.pool.arguments else ""
        parses = "completions" in self.pool.arguments and not group.played
        conversations = completions_of(prompts, group.row, prompt, tokens) if parses else None
        return await self.pool.score_in_parts(
            prompts.dataset, group.row, texts, tokens, prompt_text, group.number, conversations
        )

    async def score(self, group: StoredGroup) -> Outcome:
        """Give a training group its rewards, and return what the scheduler needs to know. Raise `RewardError`."""
        started = time.monotonic()
        rewards, group.metrics = await self.rewards(self._prompts, group)
        await self._credit.give(group, rewards)
        for name, (_, rows) in self._parts.items():
            if name and group.row in rows:
                group.metrics[f"source/{name}"] = fmean(rewards)
        self._failures.append(False)
        self._watch_for_uniform(rewards[0] if group.is_equal else None)
        self._watch_tools(group)
        self._tell_of_overrides(group)
        observed = [each.reading.observation_tokens for each in group.played] or [0] * len(rewards)
        return Outcome(
            oldest_version=min(rollout.versions[0] for rollout in group.finished),
            prompt_tokens=round(fmean(len(rollout.prompt) for rollout in group.finished)),
            response_tokens=[len(each.tokens) - added for each, added in zip(group.finished, observed, strict=True)],
            skipped=group.replaced or not has_gradient(group.samples),
            replaced=group.replaced,
            reward_s=time.monotonic() - started,
            scoring_s=self.pool.group_s,
            reward=fmean(rewards),
            episodes=[each.reading for each in group.played],
        )

    def count_failure(self, row: int, error: RewardError) -> None:
        self._failures.append(True)
        failed = sum(self._failures)
        what = "environment" if isinstance(error, EnvironmentFailed) else "reward"
        if failed > self._max_failed_share * WINDOW_GROUPS:
            self.gave_up = RunError(
                f"the {what} failed on {failed} of the last {len(self._failures)} prompts, "
                f"which is over reward.max_failed_share. On row {row}: {error}"
            )
        elif failed == 1:
            self._say(f"warning: the {what} failed on row {row}, so its group is left out and sampled again: {error}")

    def note_loss(self, error: RewardError) -> None:
        if not self._told_of_loss:
            self._told_of_loss = True
            self._say(f"warning: some groups are played afresh, because {error}; see logs/runner-*.log")

    def _tell_of_overrides(self, group: StoredGroup) -> None:
        if new := {name for each in group.played for name in each.overridden} - self._overridden:
            self._overridden |= new
            self._say(f"warning: {overrides_in_words(new)}")

    def _watch_tools(self, group: StoredGroup) -> None:
        """A tool's error is a message for the model, so a tool that is simply broken would show only in the reward."""
        if self._warned_of_tools or not group.played:
            return
        self._tool_uses.extend(each.reading for each in group.played if each.reading.tool_calls)
        last = next((each.last_tool_error for each in group.played if each.last_tool_error), None)
        if last and len(self._tool_uses) == WINDOW_GROUPS:
            calls = sum(each.tool_calls for each in self._tool_uses)
            errors = sum(each.tool_errors for each in self._tool_uses)
            if errors >= FAILING_TOOLS_SHARE * calls:
                self._warned_of_tools = True
                self._say(f"warning: {errors} of the last {calls} tool calls failed, and one gave the model {last}")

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
