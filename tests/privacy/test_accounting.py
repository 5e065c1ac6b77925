import math

import numpy as np
import pytest
from scipy import stats

import dpshift
from dpshift.privacy import accounting, guarantee, pld


def epsilon(sigma, rate, steps, delta=1e-5):
    return dpshift.epsilon(noise_multiplier=sigma, sampling_rate=rate, steps=steps, delta=delta)


def tv(sigma, rate, steps, relation="add/remove"):
    return dpshift.total_variation(
        noise_multiplier=sigma, sampling_rate=rate, steps=steps, relation=relation
    )


@pytest.mark.parametrize(
    ("mechanism", "expected", "added", "replaced"),
    [
        ((1, 0.01, 100), 0.7180, 0.0507, 0.0845),
        ((1, 1, 1), 4.3772, 0.3829, 0.6827),
        ((1.54, 1024 / 50000, 1465), 2.3872, 0.2215, 0.3922),
    ],
)
def test_known_values(mechanism, expected, added, replaced):
    assert type(epsilon(*mechanism)) is float
    assert epsilon(*mechanism) == pytest.approx(expected, abs=1e-4)
    assert tv(*mechanism) == pytest.approx(added, abs=1e-4)
    assert tv(*mechanism, "replace-one") == pytest.approx(replaced, abs=1e-4)


def test_rdp_answers_where_no_pld_is_affordable(monkeypatch):
    monkeypatch.setattr(pld, "composed", lambda *arguments: None)
    bound = accounting.epsilon_bound(1, 0.01, 100, 1.00001e-5)
    assert bound == (pytest.approx(1.214, abs=1e-3), "RDP")
    assert 0.0507 < tv(1, 0.01, 100) < 0.35


@pytest.mark.parametrize(
    ("mechanism", "low", "high"),
    [
        ((1e-4, 1, 1), 5.004e7, 5.01e7),
        ((0.1, 64 / 50000, 78125), 1e3, 115_722),
        ((0.001, 16 / 50000, 312_500), 1e7, 1.72e11),
    ],
)
def test_tiny_noise_gets_a_bound_without_a_huge_grid(mechanism, low, high):
    assert low < epsilon(*mechanism) < high
    assert tv(*mechanism) == pytest.approx(1)


@pytest.mark.parametrize(("sigma", "rate"), [(0.05, 0.01), (0.3, 0.5), (1, 0.01), (20, 0.1)])
def test_one_step_is_never_below_its_closed_form(sigma, rate):
    eps = epsilon(sigma, rate, 1)
    cut = 0.5 + sigma**2 * (eps + math.log1p(-(1 - rate) * math.exp(-eps)) - math.log(rate))
    base, moved = stats.norm.logsf([cut / sigma, (cut - 1) / sigma])
    delta = (1 - rate) * math.exp(base) + rate * math.exp(moved) - math.exp(eps + base)
    assert 0.9e-5 < delta <= 1e-5 * (1 + 1e-6)


def test_a_tiny_delta_is_not_answered_with_zero_or_infinity():
    assert epsilon(1, 0.01, 100) < epsilon(1, 0.01, 100, delta=1e-20) < 10
    assert epsilon(1e4, 1e-6, 10, delta=1e-14) > 0


def test_limits():
    assert epsilon(0, 0.1, 1) == math.inf
    assert epsilon(1, 0.1, 0) == epsilon(1, 0, 10) == 0
    assert tv(0, 0.1, 2) == pytest.approx(0.19)


@pytest.mark.parametrize(
    ("mechanism", "name"),
    [
        ((1, 1.5, 1), "sampling_rate"),
        ((-1, 0.5, 1), "noise_multiplier"),
        ((math.nan, 0.5, 1), "noise_multiplier"),
        ((1, 0.5, -1), "steps"),
        ((1, 0.5, 2.5), "steps"),
        ((1, 0.5, 1, 0), "delta"),
        ((1, 0.5, 1, "1e-5"), "delta"),
    ],
)
def test_bad_arguments_are_named(mechanism, name):
    with pytest.raises(dpshift.DpshiftError, match=name):
        epsilon(*mechanism)


@pytest.mark.parametrize("target", [1, 8, 50])
def test_calibration_is_safe_and_tight(target):
    sigma = dpshift.calibrate_noise(epsilon=target, delta=1e-5, sampling_rate=0.01, steps=1000)
    assert 0.995 * target < epsilon(sigma, 0.01, 1000) <= target


def test_an_unreachable_target_is_refused():
    with pytest.raises(dpshift.DpshiftError, match="raise epsilon"):
        dpshift.calibrate_noise(epsilon=1e-9, delta=1e-12, sampling_rate=1, steps=10**6)


def test_total_variation_at_epsilon_one():
    mu = accounting.gaussian_mu(1, 1e-5)
    assert mu == pytest.approx(0.2681, abs=1e-4)
    assert 1 - 1e-6 < accounting.gaussian_epsilon(mu, 1e-5) < 1 + 1e-9
    assert dpshift.tv_stability(1, 1e-5) == pytest.approx(0.462, abs=5e-4)
    assert tv(1 / mu, 1, 1) == pytest.approx(0.107, abs=5e-4)
    assert tv(1 / mu, 1, 1, "replace-one") == pytest.approx(0.211, abs=5e-4)


def test_tv_stability_follows_its_formula_and_never_overflows():
    assert dpshift.tv_stability(0.5, 0.1) == pytest.approx((np.e**0.5 - 0.8) / (np.e**0.5 + 1))
    assert dpshift.tv_stability(1e5, 1e-5) == dpshift.tv_stability(math.inf, 0) == 1


@pytest.mark.parametrize(
    ("value", "text"),
    [(2.38711, "2.388"), (0.1, "0.1"), (8.0, "8"), (115_721, "115,800"), (5.0041e7, "5.005e+07")],
)
def test_printed_bounds_round_up(value, text):
    assert guarantee.rounded_up(value) == text
