"""Least squares with no negative coefficient, for a handful of features."""

from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ROBUST_PASSES = 4


def solve_nonnegative(gram: Array, moment: Array) -> Array:
    """Minimise `x' gram x - 2 moment' x` over `x >= 0`, exactly, by trying every set of non-zero coefficients."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = 1
    gram = gram / np.outer(scale, scale)
    moment = moment / scale
    subsets = _subsets(len(moment))
    systems = gram * subsets[:, :, None] * subsets[:, None, :] + 1e-10 * np.eye(len(moment))
    solutions = np.linalg.solve(systems, (moment * subsets)[:, :, None])[:, :, 0]
    gains = np.where((solutions >= 0).all(axis=1), solutions @ moment, -np.inf)
    # Among equally good fits, take the one with the fewest and earliest terms.
    best: Array = solutions[np.argmax(gains >= gains.max() * (1 - 1e-9))] / scale
    return best


def fit_relative(features: Array, targets: Array, weights: Array | None = None) -> Array:
    """Fit by relative error. Outliers get less weight, because about one step in a hundred hits a pause."""
    rows = features / targets[:, None]
    weights = np.ones(len(rows)) if weights is None else weights
    robust_weights = weights
    for _ in range(ROBUST_PASSES):
        coefficients = solve_nonnegative((rows.T * robust_weights) @ rows, robust_weights @ rows)
        errors = np.abs(rows @ coefficients - 1)
        usual = max(2 * float(np.median(errors)), 1e-9)
        robust_weights = weights * usual / np.maximum(errors, usual)
    return coefficients


@cache
def _subsets(size: int) -> Array:
    return np.array(sorted(product((1.0, 0.0), repeat=size), key=sum))
