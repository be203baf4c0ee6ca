"""Sequences as a tree of their prefixes, so that what they have in common is computed once.

A causal model's state at a token depends only on the tokens up to it. So a group's prompt, a system prompt, or the
opening words of two responses need one pass however many sequences begin with them, and the gradient is the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class PrefixTree(NamedTuple):
    tokens: Indices
    """The token at each node."""
    positions: Indices
    paths: list[Indices]
    """For each sequence, the node of each of its tokens."""
    shared: list[int]
    """For each sequence, how many of its leading tokens reuse another sequence's nodes."""


def prefix_tree(sequences: Sequence[NDArray[np.integer]]) -> PrefixTree:
    count = len(sequences)
    previous = sequences[0][:0]
    path = np.zeros(0, np.int64)
    tokens = []
    positions = []
    paths = [path] * count
    shared = [0] * count
    nodes = 0
    # In sorted order, no earlier sequence shares more with this one than its neighbour does.
    for index in sorted(range(count), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        shared[index] = start = _shared_length(previous, sequence)
        paths[index] = path = np.concatenate([path[:start], nodes + np.arange(len(sequence) - start)])
        tokens.append(sequence[start:])
        positions.append(np.arange(start, len(sequence)))
        nodes += len(sequence) - start
        previous = sequence
    return PrefixTree(np.concatenate(tokens, dtype=np.int64), np.concatenate(positions), paths, shared)


def _shared_length(one: NDArray[np.integer], other: NDArray[np.integer]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
