"""The margin that is left once a number of outliers is removed. Nothing here is private."""

from collections.abc import Sequence

import numpy as np

_STEPS = 400
_MOMENTUM = 0.9
# The penalty on the weights' squared length, for each row, at the first step and the last.
_PENALTIES = (1e-1, 1e-9)


def attained_margins(z: np.ndarray, separators: np.ndarray, removed: Sequence[int]) -> np.ndarray:
    """(separators, counts) margins, each after the removal of that many of its worst rows.

    `z` is rows times their labels. A margin is 0 where a kept row is still on the wrong side.
    """
    lengths = np.linalg.norm(separators, axis=1, keepdims=True)
    margins = separators @ z.T / np.maximum(lengths, np.finfo(separators.dtype).tiny)
    return np.partition(margins, removed, axis=1)[:, removed].clip(0)


def trimmed_separators(z: np.ndarray, removed: Sequence[int]) -> np.ndarray:
    """For each count, a separator with a wide margin on all but that many rows.

    Finding the best rows to remove is NP-hard, so this is a local search. It descends the squared
    hinge loss of the kept rows, chosen anew at every step, while the penalty on the weights fades
    and the problem tends to the hard-margin one. The widest margin met on the way is returned.
    """
    # In the rows' eigenbasis the loss's curvature has a diagonal bound, which sets each step.
    curvatures, basis = np.linalg.eigh(z.T @ z)
    curvatures = curvatures.clip(0) + 1e-7 * curvatures.max()  # rounding may have lowered them
    rotated, columns = z @ basis, np.arange(len(removed))
    w = previous = best = np.zeros((len(removed), z.shape[1]), z.dtype)
    widest = np.full(len(removed), -np.inf)
    for penalty in (len(z) * np.geomspace(*_PENALTIES, _STEPS)).tolist():
        ahead = w + _MOMENTUM * (w - previous)
        scores = ahead @ rotated.T
        lowest_kept = np.sort(scores, axis=1)[columns, removed]
        if ahead.any():
            margins = lowest_kept / np.linalg.norm(ahead, axis=1)
            best = np.where((margins > widest)[:, None], ahead, best)
            widest = np.maximum(margins, widest)
        slack = (1 - scores).clip(0) * (scores >= lowest_kept[:, None])
        w, previous = ahead + (slack @ rotated - penalty * ahead) / (curvatures + penalty), w
    found = best @ basis.T
    # One count's separator may serve another better, and then margins never fall as rows go.
    return found[attained_margins(z, found, removed).argmax(axis=0)]
