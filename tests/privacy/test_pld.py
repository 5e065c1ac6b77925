"""dpshift's quicker privacy-loss distribution, beside dp-accounting's own."""

import functools

import pytest
from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution as reference

from dpshift.privacy import pld

INTERVAL = 2e-3
RELATIONS = {
    "add/remove": NeighboringRelation.ADD_OR_REMOVE_ONE,
    "replace-one": NeighboringRelation.REPLACE_ONE,
}


def composed_by_reference(runs, relation):
    each = (
        reference.from_gaussian_mechanism(
            sigma,
            sampling_prob=rate,
            value_discretization_interval=INTERVAL,
            neighboring_relation=RELATIONS[relation],
        ).self_compose(steps)
        for sigma, rate, steps in runs
    )
    return functools.reduce(lambda total, one: total.compose(one), each)


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize(
    "runs",
    [
        [(1.0, 0.01, 1)],
        [(0.6, 0.9, 3)],
        [(1.54, 0.02, 1465)],
        [(8.0, 0.004, 100_000)],
        [(1.0, 0.01, 200), (3.0, 0.2, 50), (20.0, 1.0, 4)],
    ],
)
def test_it_equals_dp_accounting_s_on_the_same_grid(monkeypatch, runs, relation):
    monkeypatch.setattr(pld, "_grid_interval", lambda *run: INTERVAL)
    ours, theirs = pld.of_several(runs, relation), composed_by_reference(runs, relation)
    for delta in (1e-2, 1e-5):
        expected = theirs.get_epsilon_for_delta(delta)
        assert ours.get_epsilon_for_delta(delta) == pytest.approx(expected, rel=1e-4, abs=1e-9)
    assert ours.get_delta_for_epsilon(0) == pytest.approx(theirs.get_delta_for_epsilon(0), rel=1e-6)


class SizedError(Exception):
    """Carries the length of the transform, and ends the work before it."""


def grid_size(monkeypatch, sigma, rate, steps):
    """The number of points that the composition would use, or None if it is refused."""

    def stop(size, real):
        raise SizedError(size)

    monkeypatch.setattr(pld.fft, "next_fast_len", stop)
    try:
        assert pld.of_several([(sigma, rate, steps)]) is None, "composed without `next_fast_len`"
    except SizedError as error:
        return error.args[0]
    return None


TOO_COARSE = (0.04, 0.01, 10**4)
AFFORDABLE = [
    (sigma, rate, steps)
    for sigma in (0.04, 0.3, 1, 30, 1e3)
    for rate, steps in ((1e-6, 10**6), (0.01, 10**4), (0.999, 1))
    if (sigma, rate, steps) != TOO_COARSE
]


@pytest.mark.parametrize("run", AFFORDABLE, ids=str)
def test_a_grid_is_of_bounded_size(monkeypatch, run):
    assert 1 < grid_size(monkeypatch, *run) < 2 * pld._MAX_COMPOSED_POINTS


@pytest.mark.parametrize(
    "run",
    [(0.039, 0.01, 1), (1, 0.01, 10**6 + 1), TOO_COARSE],
    ids=["too little noise", "too many steps", "too coarse a grid"],
)
def test_no_grid_is_made_where_none_is_affordable(monkeypatch, run):
    assert grid_size(monkeypatch, *run) is None
