"""A plan's guarantee covers what was learnt from the same units before training."""

import dataclasses
import math

import dp_accounting
import pytest

from dpshift import DpshiftError, Plan
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.privacy.search import Search

FULL_BATCHES = {"num_examples": 100, "batch_size": 100, "steps": 16}


def test_it_composes_with_sampled_steps_as_dp_accounting_has_it():
    shape = {"num_examples": 50_000, "batch_size": 8192, "steps": 367, "noise_multiplier": 5.67}
    plan, gaussian = Plan(**shape, spent_mu=math.sqrt(2) / 8), dp_accounting.GaussianDpEvent
    accountant = dp_accounting.pld.PLDAccountant().compose(gaussian(8.0), 2)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(8192 / 50_000, gaussian(5.67)), 367)
    assert plan.guarantee().epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=2e-3)
    assert plan.total_variation() == pytest.approx(accountant.get_delta(0.0), rel=2e-3)


def test_calibration_leaves_room_for_it():
    plan = Plan.for_epsilon(2.0, **FULL_BATCHES, spent_mu=0.4)
    assert 1.99 < gaussian_epsilon(math.hypot(4 / plan.noise_multiplier, 0.4), 1e-5) <= 2
    search = Search.for_epsilon(4.0, [plan, dataclasses.replace(plan, clip_norm=2.0)])
    assert search.guarantee.epsilon <= 4
    with pytest.raises(DpshiftError, match="leaves too little"):
        Plan.for_epsilon(1.0, **FULL_BATCHES, spent_mu=0.4)


def test_only_a_plan_that_has_it_stores_it():
    plan = Plan(**FULL_BATCHES, noise_multiplier=1.0)
    assert "spent_mu" not in repr(plan)
    assert Plan(**dataclasses.replace(plan, spent_mu=0.5).as_record()).spent_mu == 0.5
