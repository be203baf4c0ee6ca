"""Picks a few of many, so that a page's size doesn't grow with the length of a run."""

import numpy as np


def spaced(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
