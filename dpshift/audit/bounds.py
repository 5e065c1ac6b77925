"""Lower confidence bounds on epsilon and mu, from how often an event happens on two neighbours.

They assume only that the trials on each neighbour are independent and alike.
"""

from typing import Any

import numpy as np
from scipy import special

_TINY = 1e-300


def least_rate(hits: Any, trials: int, risk: float) -> np.ndarray:
    """Clopper and Pearson's bound: the true rate is lower with probability at most `risk`."""
    rate = special.betaincinv(np.maximum(hits, 1), trials - np.asarray(hits) + 1, risk)
    return np.where(hits, rate, 0)


def lower_bound(often: Any, seldom: Any, trials: int, risk: float, delta: float | None) -> Any:
    """Of epsilon at `delta`, or of mu without one. It is too high with probability at most `risk`.

    The event happened `often` times on one neighbour and `seldom` times on the other, in `trials`
    on each. The result is negative where the counts show nothing.
    """
    high = least_rate(often, trials, risk / 2)
    low = 1 - least_rate(trials - np.asarray(seldom), trials, risk / 2)
    if delta is None:
        return special.ndtri(high) - special.ndtri(low)
    return np.log(np.maximum(high - delta, _TINY) / low)
