"""Everything that is settled before the data is read. Only public numbers decide it.

The guide is *strength*, units times mu: a count of everyone, in deviations of its noise.
"""

import math
from typing import NamedTuple

from dpshift.margin.budget import Purpose

_LEAST_SHARE = 0.002
# Beyond this many units the work for each stops growing, so that time is linear in the rows.
_MANY = 50_000


class DescentSettings(NamedTuple):
    """`noise` is the deviation that a row's log-odds would get if nothing opposed the noise."""

    noise: float
    clip_norm: float


_WEAK, _HINGE_LIKE, _LOGISTIC = (
    DescentSettings(4.0, 0.2),
    DescentSettings(2.2, 0.33),
    DescentSettings(5.0, 0.8),
)


class FitDesign(NamedTuple):
    """The settings of one fit.

    Attributes:
      shares: of mu squared, for each use.
      prepared: the share of the units that scales and directions are measured on.
      held_out: the share that is kept from the descent, to calibrate and choose on; 0 for none.
      rows_counted: how many of a person's rows count in full towards class counts and scores.
      paths: the descents that run side by side.
      most_steps: of each.
    """

    shares: dict[Purpose, float]
    prepared: float
    held_out: float
    rows_counted: float
    paths: tuple[DescentSettings, ...]
    most_steps: int


def design_fit(
    mu: float, units: int, features: int, columns: int, *, persons: bool, rescale_columns: bool
) -> FitDesign:
    """`columns` is the number of scores that a row gets."""
    strength = units * mu
    # More rows than this would only take longer.
    prepared = min(max(20_000, 10_000 / mu) / units, 1)
    # With little noise and many weights, scores on training rows are overconfident.
    held_out = 0.1 if mu > 0.5 and features * columns > units / 10 else 0
    judged = strength * (held_out or 1)
    rows_counted = min(max(judged / 1500, 1), 16) if persons else 1

    shares = _preparation_shares(strength * prepared, features, rescale_columns)
    shares[Purpose.CLASSES] = _share(strength / rows_counted, 100, 0.02)
    shares[Purpose.CALIBRATION] = _share(judged / rows_counted, 600, 0.04)
    can_choose = judged >= 2000 and units * (held_out or 1) >= 2000
    if can_choose:
        shares[Purpose.SELECTION] = _share(judged / rows_counted, 3000, 0.02)
    shares[Purpose.DESCENT] = 1 - sum(shares.values())

    # Rows that a weak budget can hardly centre or whiten need a longer descent.
    paths: tuple[DescentSettings, ...] = (_WEAK if strength < 150 else _HINGE_LIKE,)
    if can_choose and strength > 1000 * math.sqrt(min(features, 1000) * columns):
        paths = (_LOGISTIC,) if units > _MANY else (_HINGE_LIKE, _LOGISTIC)
    return FitDesign(shares, prepared, held_out, rows_counted, paths, 60 if units > _MANY else 120)


def _share(strength: float, deviations: float, most: float) -> float:
    """Enough to lift a count of everyone to `deviations`, if `most` allows."""
    return min(max((deviations / strength) ** 2, _LEAST_SHARE), most)


def _preparation_shares(
    strength: float, features: int, rescale_columns: bool
) -> dict[Purpose, float]:
    """A measurement that noise would drown is left out."""
    root = math.sqrt(min(features, 1000))  # a row is spread over its columns
    shares = {Purpose.LENGTH: _share(strength, 16, 0.25)}
    if features > 64:
        shares[Purpose.FREQUENT] = _share(strength, 30 * root, 0.02)
    if rescale_columns and strength > (14 if features <= 100 else 40) * root:
        # Enough to see full columns at almost any price, and mostly-zero ones if that is cheap.
        shares[Purpose.COLUMNS] = max(
            _share(strength, 12 * root, 0.25), _share(strength, 100 * root, 0.04)
        )
    if strength > 50:
        shares[Purpose.MEAN] = _share(strength, 100 * root, 0.04)
        shares[Purpose.CENTRED_LENGTH] = _share(strength, 16, 0.04)
    if rescale_columns and strength > 120 * root:
        shares[Purpose.NARROW] = _share(strength, 200 * root, 0.04)
        shares[Purpose.SECOND_MEAN] = _share(strength, 50 * root, 0.02)
    if strength > 30 * root:
        shares[Purpose.WHITENING] = _share(strength, 2000 * root, 0.1)
        shares[Purpose.WHITENED_LENGTH] = _share(strength, 16, 0.02)
    return shares
