"""One episode's tokens, turn by turn. Whoever plays it has each turn generated, and brings the runner's answer."""

from array import array

from controller.observation import EpisodeReading
from sampler.rollout import Rollout
from trimtab.config.job import Job
from trimtab.episodes.runner import Answer
from trimtab.live.group_store import Played, StoredGroup


class Episode:
    def __init__(self, rollout: Rollout, max_turn_tokens: int, opening_s: float) -> None:
        self.played: Played | None = None
        """It is set once the episode is over."""
        self._rollout = rollout
        self._max_turn_tokens = max_turn_tokens
        self._waits_s = [opening_s]
        self._tool_calls = 0
        self._tool_errors: list[str] = []

    def next_turn(self) -> Rollout:
        whole = self._rollout
        room = min(whole.max_tokens - len(whole.tokens), self._max_turn_tokens)
        context = array("i", whole.prompt) + whole.tokens
        return Rollout(whole.group_id, whole.index, context, room, is_turn=True, prefix_tag=whole.prefix_tag)

    def add(self, turn: Rollout, answer: Answer, wait_s: float) -> None:
        whole = self._rollout
        errors = self._tool_errors
        whole.add_turn(turn)
        self._waits_s.append(wait_s)
        self._tool_calls += answer.tool_calls
        errors += answer.tool_errors
        if answer.tokens is not None:
            whole.add_observation(answer.tokens)
            return
        whole.cut_off |= answer.out_of_tokens
        turns = len(self._waits_s) - 1
        reading = EpisodeReading(turns, whole.loss_mask.count(0), self._waits_s, self._tool_calls, len(errors))
        self.played = Played(reading, answer.messages or [], errors[-1] if errors else None)


def open_episodes(job: Job, group: StoredGroup, prompts: list[list[int]], opening_s: float) -> list[Episode]:
    """Give the group a rollout for each prompt, and return the episodes that fill them."""
    assert job.environment
    max_tokens = job.rollout.max_tokens
    group.finished = [Rollout(group.id, index, array("i", each), max_tokens) for index, each in enumerate(prompts)]
    return [Episode(each, job.environment.max_turn_tokens or max_tokens, opening_s) for each in group.finished]
