"""One episode's segments, turn by turn. Whoever plays it has each turn generated, and brings the runner's events."""

from array import array

from controller.observation import EpisodeReading
from sampler.rollout import Rollout
from trimtab.episodes.turns import Ask, End
from trimtab.live.group_store import Played, StoredGroup


class Episode:
    def __init__(self, group_id: int, index: int) -> None:
        self.ending: End | None = None
        self._ids = group_id, index
        self._segments: list[Rollout] = []
        self._last_turn: Rollout | None = None
        self._turns = 0
        self._waits_s: list[float] = []

    def turn_for(self, ask: Ask, key: int, waited_s: float) -> Rollout:
        """`key` tells the turn from its group's others that are under way."""
        self._waits_s.append(waited_s)
        if ask.segment == len(self._segments):
            self._segments.append(Rollout(*self._ids, array("i", ask.tokens), max_tokens=0))
        else:
            self._segments[ask.segment].add_observation(ask.tokens)
        segment = self._segments[ask.segment]
        context = array("i", segment.prompt) + segment.tokens
        turn = Rollout(segment.group_id, key, context, ask.max_tokens, is_turn=True, prefix_tag=segment.prefix_tag)
        turn.stop = ask.stop
        return turn

    def add(self, segment: int, turn: Rollout) -> None:
        self._segments[segment].add_turn(turn)
        self._last_turn = turn
        self._turns += 1

    def end(self, ending: End, waited_s: float) -> None:
        self._waits_s.append(waited_s)
        self.ending = ending

    def whole(self) -> tuple[Rollout, Played]:
        """Put the segments end to end, the oldest first. A later one's prompt is left out of the loss."""
        ending = self.ending
        assert ending and self._last_turn
        longest = max(len(segment.tokens) for segment in self._segments)
        whole, *later = sorted(self._segments, key=lambda segment: segment.versions[0])
        breaks = []
        for segment in later:
            breaks.append(len(whole.tokens))
            whole.add_observation(segment.prompt)
            whole.add_turn(segment)
        whole.text = self._last_turn.text
        whole.cut_off = self._last_turn.cut_off or ending.out_of_tokens
        errors = ending.tool_errors
        reading = EpisodeReading(self._turns, whole.loss_mask.count(0), self._waits_s, ending.tool_calls, len(errors))
        last_error = errors[-1] if errors else None
        return whole, Played(reading, ending.messages, last_error, tuple(breaks), longest, ending.overridden)


def finish_group(group: StoredGroup, episodes: list[Episode]) -> None:
    wholes = [episode.whole() for episode in episodes]
    group.finished = [rollout for rollout, _ in wholes]
    group.played = [played for _, played in wholes]
