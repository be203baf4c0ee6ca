from itertools import pairwise

LETTERS = 26
LONGEST_WALK = 240


def score(prompt: str, response: str) -> float:
    """The right steps, as a share of the longest walk. A right step goes one stride on from the last letter."""
    stride, start = prompt
    steps = pairwise(start + response)
    right = sum(after.islower() and (ord(after) - ord(before)) % LETTERS == int(stride) for before, after in steps)
    return right / LONGEST_WALK
