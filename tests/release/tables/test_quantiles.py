import jax
import numpy as np
import pytest

from dpshift.privacy.units import Units
from dpshift.release.tables import quantiles

RANKS = (np.arange(quantiles.KNOTS) + 0.5) / quantiles.KNOTS


def test_knots_find_narrow_wide_and_negative_ranges():
    random, rows = np.random.default_rng(0), 20_000
    columns = [
        random.uniform(2009, 2016, rows),
        random.normal(-73.9, 0.1, rows),
        random.lognormal(5, 2, rows),
        np.where(random.random(rows) < 0.5, np.nan, random.normal(0, 1, rows)),
    ]
    nothing = np.full(rows, np.nan)
    *knots, none = quantiles.private_knots(jax.random.key(0), [*columns, nothing], Units(rows), 0.3)
    for column, found in zip(columns, knots, strict=True):
        known = np.sort(column[~np.isnan(column)])
        assert np.searchsorted(known, found) / len(known) == pytest.approx(RANKS, abs=0.05)
    assert not none.any()


def test_the_share_shrinks_with_more_units_and_is_zero_when_hopeless():
    shares = [quantiles.budget_share(0.25, units, 16) for units in (100, 5_000, 100_000)]
    assert shares == pytest.approx([0, 0.1, (8 / 25_000 / 0.02) ** 2])
    assert quantiles.budget_share(0.25, 5_000, 0) == 0
