"""Gaussian differential privacy: mu-GDP is the Gaussian mechanism with noise 1/mu."""

import math

import dp_accounting
import numpy as np

from dpshift import checks

# dp-accounting's root-finders land on either side of the root, by up to 1e-11.
_SAFETY = 1 + 1e-9


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of mu-GDP, rounded up."""
    if mu > 1e3:
        # The root-finder loses precision here, and the loss's tail bound is tight to 0.2%.
        return mu * mu / 2 + mu * math.sqrt(-2 * math.log(delta))
    with np.errstate(divide="ignore"):
        root = float(dp_accounting.get_epsilon_gaussian(1 / mu, delta))
    return root and root * _SAFETY + 2e-12


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The largest mu that is (epsilon, delta)-DP, rounded down."""
    checks.number("epsilon", epsilon, above=0, at_most=1e4)
    checks.number("delta", delta, above=0, below=1)
    return 1 / (float(dp_accounting.get_sigma_gaussian(epsilon, delta)) * _SAFETY)


def gaussian_total_variation(mu: float) -> float:
    return math.erf(mu / math.sqrt(8))
