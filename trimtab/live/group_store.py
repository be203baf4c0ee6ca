"""Keeps the rollouts of the groups that are being sampled or wait for a step. The scheduler has only their tickets."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from controller.observation import EpisodeReading
from sampler.rollout import Rollout
from trainer.batch import Sample


class Played(NamedTuple):
    """What is kept of an episode beside its tokens."""

    reading: EpisodeReading
    messages: list[dict[str, Any]]
    last_tool_error: str | None
    breaks: tuple[int, ...]
    """Where in its rollout's tokens each segment after the first begins."""
    longest_tokens: int
    """The most that one segment has after its prompt."""
    overridden: tuple[str, ...]


@dataclass
class StoredGroup:
    id: int
    row: int
    unfinished: dict[int, Rollout]
    """The rollouts or turns by index, as they were last sent out. If their sampler dies, they continue from there."""
    slots: dict[int, int] = field(default_factory=dict)
    """Where each of those is. One that isn't listed waits for a sampler."""
    finished: list[Rollout] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """The finished rollouts with their rewards, in the form that the trainer takes."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The group's mean of each named reward and logged metric."""
    replaced: bool = False
    """Whether its rewards are equal and the recipe leaves such groups out of the loss."""
    playing: asyncio.Task[None] | None = None
    """With an environment, the task that plays the group. It is cancelled if the group is removed meanwhile."""
    awaited: dict[int, asyncio.Future[Rollout]] = field(default_factory=dict)
    number: int | None = None
    """Its runner's name for it."""
    played: list[Played] = field(default_factory=list)

    def set_rewards(self, rewards: Iterable[float], advantages: Sequence[float] = (), needs_pass: bool = False) -> None:
        self.samples = [
            Sample(
                tokens=np.concatenate([rollout.prompt, rollout.tokens], dtype=np.int32),
                logprobs=np.frombuffer(rollout.logprobs, np.float32),
                versions=np.frombuffer(rollout.versions, np.int32),
                loss_mask=np.frombuffer(rollout.loss_mask, np.bool_),
                reward=reward,
                advantage=advantages[index] if advantages else None,
                needs_pass=needs_pass,
                breaks=self.played[index].breaks if self.played else (),
            )
            for index, (rollout, reward) in enumerate(zip(self.finished, rewards, strict=True))
        ]

    @property
    def is_equal(self) -> bool:
        return len({sample.reward for sample in self.samples}) == 1


class GroupStore:
    """Training has one store and evaluation another. Each ignores the rollouts of groups that it doesn't have."""

    def __init__(
        self,
        group_size: int,
        max_tokens: int,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> None:
        self.group_size = group_size
        self._max_tokens = max_tokens
        self._sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        self._groups: dict[int, StoredGroup] = {}

    def __contains__(self, group_id: int) -> bool:
        return group_id in self._groups

    def __iter__(self) -> Iterator[StoredGroup]:
        return iter(self._groups.values())

    def add(self, group_id: int, row: int, prompt: list[int]) -> None:
        tokens = array("i", prompt)
        rollouts = {
            index: Rollout(group_id, index, tokens, self._max_tokens, **self._sampling)
            for index in range(self.group_size)
        }
        self._groups[group_id] = StoredGroup(group_id, row, rollouts)

    def add_episodes(self, group_id: int, row: int) -> StoredGroup:
        """Add a group that has no turn ready yet."""
        group = self._groups[group_id] = StoredGroup(group_id, row, {})
        return group

    def add_turn(self, turn: Rollout) -> asyncio.Future[Rollout]:
        """Have a turn wait for a sampler. The future gives it back once it is finished."""
        future = asyncio.get_running_loop().create_future()
        if group := self._groups.get(turn.group_id):
            turn = replace(turn, **self._sampling)
            group.unfinished[turn.index] = turn
            group.awaited[turn.index] = future
        return future

    def place(self, group_id: int, slot: int) -> list[Rollout]:
        """Return the group's rollouts that wait for a sampler, and note that they go to this slot."""
        group = self._groups[group_id]
        waiting = [rollout for index, rollout in group.unfinished.items() if index not in group.slots]
        group.slots |= {rollout.index: slot for rollout in waiting}
        return waiting

    def finish(self, rollouts: Iterable[Rollout]) -> list[StoredGroup]:
        """Take finished rollouts, and return the groups that they complete. A turn goes back to its episode."""
        complete = []
        for rollout in rollouts:
            if not (group := self._groups.get(rollout.group_id)):
                continue
            del group.unfinished[rollout.index], group.slots[rollout.index]
            if not rollout.is_turn:
                group.finished.append(rollout)
                if not group.unfinished:
                    complete.append(group)
            else:
                group.awaited.pop(rollout.index).set_result(rollout)
        return complete

    def hand_back(self, rollouts: Iterable[Rollout]) -> Counter[int]:
        """Take unfinished rollouts that need another sampler, and count them by group."""
        rollouts = [rollout for rollout in rollouts if rollout.group_id in self._groups]
        for rollout in rollouts:
            group = self._groups[rollout.group_id]
            group.unfinished[rollout.index] = rollout
            del group.slots[rollout.index]
        return Counter(sorted(rollout.group_id for rollout in rollouts))

    def on(self, slot: int) -> list[StoredGroup]:
        """Return the groups that a slot is sampling."""
        return [group for group in self if slot in group.slots.values()]

    def lost_with(self, slot: int) -> Counter[int]:
        """Hand back every rollout that was on a slot that has died."""
        return self.hand_back(group.unfinished[i] for group in self for i, at in group.slots.items() if at == slot)

    def remove(self, group_id: int) -> StoredGroup:
        group = self._groups.pop(group_id)
        if group.playing:
            group.playing.cancel()
        return group
