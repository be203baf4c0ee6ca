"""The contents of the outstanding groups. The scheduler holds only their tickets."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sampler.rollout import Rollout
from trainer.batch import Group, Sample, teaches
from trimtab.inputs.prompt_order import Position, PromptOrder
from trimtab.scheduling.ledger import Outcome
from trimtab.worker.messages import Finished


@dataclass
class LiveGroup:
    id: int
    row: int
    prompt: list[int]
    unfinished: dict[int, Rollout]
    """By index, as they were last sent out. If their sampler dies, they go on from there."""
    slot: int | None = None
    finished: list[Finished] = field(default_factory=list)
    samples: Group = field(default_factory=list)

    def score(self, rewards: list[float], reward_s: float) -> Outcome:
        prompt = np.array(self.prompt, dtype=np.int32)
        self.samples = [_sample(prompt, *scored) for scored in zip(self.finished, rewards, strict=True)]
        return Outcome(
            oldest_version=min(rollout.versions[0] for rollout in self.finished),
            prompt_tokens=len(self.prompt),
            response_tokens=[len(rollout.tokens) for rollout in self.finished],
            skipped=not teaches(self.samples),
            reward_s=reward_s,
        )


class Groups:
    def __init__(self, order: PromptOrder, group_size: int, max_tokens: int) -> None:
        self.order, self._group_size, self._max_tokens = order, group_size, max_tokens
        self._groups: dict[int, LiveGroup] = {}

    def __contains__(self, group_id: int) -> bool:
        return group_id in self._groups

    def place(self, group_id: int, slot: int) -> list[Rollout]:
        """The rollouts of a new group, or those of an old one that were handed back."""
        if group_id not in self._groups:
            row, prompt = self.order.take()
            rollouts = {index: Rollout(group_id, index, prompt, self._max_tokens) for index in range(self._group_size)}
            self._groups[group_id] = LiveGroup(group_id, row, prompt, rollouts)
        self._groups[group_id].slot = slot
        return list(self._groups[group_id].unfinished.values())

    def finish(self, rollout: Finished) -> LiveGroup | None:
        """Returns the rollout's group if this completes it."""
        if (group := self._groups.get(rollout.group_id)) is None:  # it was restarted
            return None
        del group.unfinished[rollout.number]
        group.finished.append(rollout)
        return None if group.unfinished else group

    def hand_back(self, rollouts: list[Rollout]) -> Counter[int]:
        rollouts = [rollout for rollout in rollouts if rollout.group_id in self._groups]
        for rollout in rollouts:
            group = self._groups[rollout.group_id]
            group.unfinished[rollout.index], group.slot = rollout, None
        return Counter(sorted(rollout.group_id for rollout in rollouts))

    def lost_with(self, slot: int) -> Counter[int]:
        there = [group for group in self._groups.values() if group.slot == slot]
        return self.hand_back([rollout for group in there for rollout in group.unfinished.values()])

    def remove(self, group_id: int) -> LiveGroup:
        return self._groups.pop(group_id)

    def position(self) -> Position:
        """Only between steps: the groups in training have left already."""
        return self.order.position(group.row for group in self._groups.values())


def _sample(prompt: NDArray[np.int32], rollout: Finished, reward: float) -> Sample:
    return Sample(
        tokens=np.concatenate([prompt, np.frombuffer(rollout.tokens, np.int32)]),
        logprobs=np.frombuffer(rollout.logprobs, np.float32),
        versions=np.frombuffer(rollout.versions, np.int32),
        loss_mask=np.frombuffer(rollout.loss_mask, np.bool_),
        reward=reward,
    )
