"""The default method's hyperparameters, which public numbers alone decide before a row is read.

They follow the *strength* of a budget, the number of units times mu. That is the signal-to-noise
ratio which a count of all units would have.
"""

import math
from typing import NamedTuple

from dpshift.margin.budget import Purpose

_LEAST_SHARE = 0.002
# Beyond this many units the work for each stops growing, so that time is linear in the rows.
_MANY = 50_000


class DescentSettings(NamedTuple):
    """The settings of one descent.

    Attributes:
      noise: the standard deviation that noise would give a row's log-odds if no gradient opposed
        it. It sets the step size.
      clip_norm: of a unit's gradient. A small one makes the loss resemble the hinge loss.
    """

    noise: float
    clip_norm: float


_WEAK, _HINGE_LIKE, _LOGISTIC = (
    DescentSettings(4.0, 0.2),
    DescentSettings(2.2, 0.33),
    DescentSettings(5.0, 0.8),
)


class FitDesign(NamedTuple):
    """The hyperparameters of one fit.

    Attributes:
      shares: each purpose's share of mu squared. A purpose without one is skipped.
      sample_rate: the share of the units on which the preprocessing is fitted.
      held_out_rate: the share that is held out to calibrate and choose on; 0 for none.
      rows_per_person: how many of a person's rows count in full towards class counts and scores.
      descents: those that run side by side.
      max_steps: of each descent.
    """

    shares: dict[Purpose, float]
    sample_rate: float
    held_out_rate: float
    rows_per_person: float
    descents: tuple[DescentSettings, ...]
    max_steps: int


def design_fit(
    mu: float, units: int, features: int, columns: int, *, persons: bool, rescale_columns: bool
) -> FitDesign:
    """Chooses the hyperparameters for a budget and a size of data.

    `columns` is the number of scores that a row gets, and `persons` whether a unit can have
    several rows.
    """
    strength = units * mu
    # More rows than this would only take longer.
    sample_rate = min(max(20_000, 10_000 / mu) / units, 1)
    # With little noise and many weights, scores on training rows are overconfident.
    held_out_rate = 0.1 if mu > 0.5 and features * columns > units / 10 else 0
    held_out_rate /= 2 if features > units else 1  # where every row is needed to learn from
    scoring_strength = strength * (held_out_rate or 1)
    rows_per_person = min(max(scoring_strength / 1500, 1), 16) if persons else 1

    shares = _preprocessing_shares(strength * sample_rate, features, rescale_columns)
    shares[Purpose.CLASSES] = _share(strength / rows_per_person, 100, 0.02)
    shares[Purpose.CALIBRATION] = _share(scoring_strength / rows_per_person, 600, 0.04)
    can_choose = scoring_strength >= 2000 and units * (held_out_rate or 1) >= 2000
    if can_choose:
        shares[Purpose.SELECTION] = _share(scoring_strength / rows_per_person, 3000, 0.02)
    shares[Purpose.DESCENT] = 1 - sum(shares.values())

    # Rows that a weak budget can hardly centre or whiten need a longer descent.
    descents: tuple[DescentSettings, ...] = (_WEAK if strength < 150 else _HINGE_LIKE,)
    if can_choose and strength > 1000 * math.sqrt(min(features, 1000) * columns):
        descents = (_LOGISTIC,) if units > _MANY else (_HINGE_LIKE, _LOGISTIC)
    return FitDesign(
        shares, sample_rate, held_out_rate, rows_per_person, descents, 60 if units > _MANY else 120
    )


def _share(strength: float, ratio: float, most: float) -> float:
    """Returns the share, up to `most`, that makes a count of all units `ratio` times its noise."""
    return min(max((ratio / strength) ** 2, _LEAST_SHARE), most)


def _preprocessing_shares(
    strength: float, features: int, rescale_columns: bool
) -> dict[Purpose, float]:
    """Returns a share for each measurement that its noise would not drown."""
    root = math.sqrt(min(features, 1000))  # a row is spread over its columns
    shares = {Purpose.LENGTH: _share(strength, 16, 0.25)}
    if features > 64:
        shares[Purpose.FREQUENT] = _share(strength, 30 * root, 0.02)
    if rescale_columns and strength > (20 if features <= 100 else 40) * root:
        # Enough to see full columns at almost any price, and mostly-zero ones if that is cheap.
        shares[Purpose.COLUMNS] = max(
            _share(strength, 12 * root, 0.25), _share(strength, 100 * root, 0.04)
        )
    elif rescale_columns and strength > 15:
        shares[Purpose.OUTSIZED] = _share(strength, 36, 0.25)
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
