"""Divides sequences among the ranks, and cuts each rank's share into micro-batches under a token budget."""

import math
from itertools import accumulate, pairwise

MAX_PADDING_SHARE = 0.2
MIN_SPLIT_TOKENS = 256
"""A block is not split to save fewer padding tokens than this, because one more pass would cost more."""


def plan_micro_batches(groups: list[list[int]], ranks: int, budget_tokens: int, padded: bool) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as indices into the flattened `groups`, which lists sequence lengths.

    Every rank gets the same number of micro-batches, some perhaps empty, because FSDP hangs if one makes fewer passes.
    A sequence longer than the budget gets a micro-batch of its own.
    """
    lengths = [length for group in groups for length in group]
    members = [range(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
    plans = []
    for share in _share_out(members, lengths, ranks):
        cut = (padded_blocks if padded else _packed)([lengths[index] for index in share], budget_tokens)
        plans.append([[share[index] for index in batch] for batch in cut])
    passes = max(map(len, plans))
    return [plan + [[]] * (passes - len(plan)) for plan in plans]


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


def _share_out(groups: list[range], lengths: list[int], ranks: int) -> list[list[int]]:
    """Divide the sequences among the ranks, longest first, each time to the rank with the fewest tokens.

    A group stays whole if it fits in an even share, because each rank that has a part of it must compute its prompt.
    The other groups are then dealt out one sequence at a time.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads, even, rest = [0] * ranks, sum(lengths) / ranks, []

    def give(indices: range) -> None:
        rank = loads.index(min(loads))
        shares[rank] += indices
        loads[rank] += size(indices)

    def size(indices: range) -> int:
        return sum(lengths[indices.start : indices.stop])

    for group in sorted(groups, key=size, reverse=True):
        if min(loads) + size(group) <= even:
            give(group)
        else:
            rest += [range(index, index + 1) for index in group]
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
