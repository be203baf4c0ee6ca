"""Divides sequences among the ranks, and cuts each rank's share into micro-batches under a token budget."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

MAX_PADDING_SHARE = 0.2
MIN_SPLIT_TOKENS = 256
"""A block is not split to save fewer padding tokens than this, because one more pass would cost more."""


def plan_micro_batches(groups: list[list[int]], ranks: int, budget_tokens: int, padded: bool) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as indices into the flattened `groups`, which lists sequence lengths.

    Every rank gets the same number of micro-batches, some perhaps empty, because FSDP hangs if one makes fewer passes.
    A micro-batch is over the budget only if it is no larger than the batch's longest sequence.
    """
    lengths = [length for group in groups for length in group]
    members = [range(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
    if ranks > 1 and not padded:
        passes_of_all = list(_matched_passes(members, lengths, ranks, budget_tokens))
        return [[each[rank] for each in passes_of_all] for rank in range(ranks)]
    plans = []
    for share in _share_out(members, lengths, ranks):
        cut = padded_blocks if padded else _packed
        batches = cut([lengths[index] for index in share], budget_tokens)
        plans.append([[share[index] for index in batch] for batch in batches])
    passes = max(map(len, plans))
    return [plan + [[]] * (passes - len(plan)) for plan in plans]


def plan_for_teams(
    groups: list[list[int]], ranks: int, team_size: int, budget_tokens: int, padded: bool
) -> list[list[list[int]]]:
    """Return each team's micro-batches, for a budget that is one rank's. Ranks that are left over get empty ones."""
    plans = plan_micro_batches(groups, ranks // team_size, team_size * budget_tokens, padded)
    return [*plans, [[]] * len(plans[0])] if ranks % team_size else plans


def padded_blocks(lengths: list[int], budget_tokens: float = math.inf) -> list[list[int]]:
    """Sort sequences into blocks of similar length, and return their indices. Each block starts with its longest."""
    blocks: list[list[int]] = []
    width = tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens += lengths[index]
        padded = (len(blocks[-1]) + 1) * width if blocks else 0
        wasteful = padded - tokens > max(MIN_SPLIT_TOKENS, MAX_PADDING_SHARE * padded)
        if not blocks or padded > budget_tokens or wasteful:
            blocks.append([])
            width = tokens = lengths[index]
        blocks[-1].append(index)
    return blocks


def _matched_passes(groups: list[range], lengths: list[int], ranks: int, budget: int) -> Iterator[list[list[int]]]:
    """Yield a micro-batch for every rank, pass after pass. FSDP's ranks meet at each layer, so they must be alike.

    The longest sequence left sets a pass's size, if it is over the budget. The last pass shares out the rest evenly.
    """
    length_of = lengths.__getitem__
    group_of = {index: group for group in groups for index in group}
    left = sorted(range(len(lengths)), key=length_of)
    unplaced = set(left)

    def filled(room: int) -> list[int]:
        """Take the longest sequence that fits, and then those of its group, which share its prompt. Repeat."""
        batch = []
        while fitting := bisect_right(left, room, key=length_of):
            for index in sorted(group_of[left[fitting - 1]], key=length_of, reverse=True):
                if index in unplaced and lengths[index] <= room:
                    batch.append(index)
                    left.remove(index)
                    unplaced.remove(index)
                    room -= lengths[index]
        return sorted(batch)

    while left:
        room = max(budget, lengths[left[-1]])
        if sum(map(length_of, left)) <= ranks * room:
            shares = _share_out([[index for index in group if index in unplaced] for group in groups], lengths, ranks)
            if all(sum(map(length_of, share)) <= room for share in shares):
                yield shares
                return
        yield [filled(room) for _ in range(ranks)]


def _share_out(groups: Sequence[Sequence[int]], lengths: list[int], ranks: int) -> list[list[int]]:
    """Divide the sequences among the ranks, longest first, each time to the rank with the fewest tokens.

    A group stays whole if it fits in an even share, because each rank that has a part of it must compute its prompt.
    The other groups are then dealt out one sequence at a time.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    rest = []

    def give(indices: Sequence[int]) -> None:
        rank = loads.index(min(loads))
        shares[rank] += indices
        loads[rank] += size(indices)

    def size(indices: Sequence[int]) -> int:
        return sum(lengths[index] for index in indices)

    even = sum(map(size, groups)) / ranks
    for group in sorted(groups, key=size, reverse=True):
        if min(loads) + size(group) <= even:
            give(group)
        else:
            rest += [[index] for index in group]
    for single in sorted(rest, key=size, reverse=True):
        give(single)
    return [sorted(share) for share in shares]


def _packed(lengths: list[int], budget_tokens: int) -> list[list[int]]:
    """Put each sequence in the first micro-batch with room. Going in order keeps most of a group together."""
    batches: list[list[int]] = []
    rooms: list[int] = []
    for index, length in enumerate(lengths):
        first = next((number for number, room in enumerate(rooms) if room >= length), len(rooms))
        if first == len(rooms):
            batches.append([])
            rooms.append(budget_tokens)
        batches[first].append(index)
        rooms[first] -= length
    return batches
