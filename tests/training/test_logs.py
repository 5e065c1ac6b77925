"""A plan by epochs, and the numbers that a logger gets."""

import math

import jax
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError
from plain_loop import normal

X, Y = normal(40, 3), np.arange(40) % 2
SIZES = {"num_examples": 40, "batch_size": 10}
PLAN = dpshift.Plan(**SIZES, epochs=2, noise_multiplier=2.0)
MODEL = dpshift.models.LogisticRegression(2)


def logged(key, **options):
    calls = []
    options |= {"optimizer": optax.sgd(1.0), "on_metrics": lambda *call: calls.append(call)}
    return dpshift.train(key, MODEL, (X, Y), plan=PLAN, **options), calls


def test_a_plan_by_epochs_is_the_plan_of_that_many_steps():
    assert dpshift.Plan(**SIZES, steps=8, noise_multiplier=2.0) == PLAN
    by_steps = dpshift.Plan.for_epsilon(2, **SIZES, steps=7)
    assert dpshift.Plan.for_epsilon(2, **SIZES, epochs=1.6) == by_steps


@pytest.mark.parametrize("length", [{}, {"steps": 3, "epochs": 1}, {"epochs": 0}])
def test_a_plan_needs_one_length(length):
    with pytest.raises(DpshiftError, match="epochs"):
        dpshift.Plan.for_epsilon(2, **SIZES, **length)


def test_each_epoch_logs_its_losses_as_not_private_and_the_epsilon_so_far():
    trained, calls = logged(dpshift.secret_key(), validation=(X[:9] + 1, Y[:9]))
    assert calls == [
        (
            epoch.step,
            {
                "not_private/train_loss": epoch.train_loss,
                "not_private/validation_loss": epoch.validation_loss,
                "privacy/epsilon": PLAN.guarantee(epoch.step).epsilon,
            },
        )
        for epoch in trained.history
    ]


def test_early_stopping_logs_the_whole_plans_epsilon_and_a_seed_logs_none():
    _, calls = logged(dpshift.secret_key(), validation=(X[:9] + 1, Y[:9]), patience=1)
    assert calls[0][1]["privacy/epsilon"] == PLAN.guarantee().epsilon
    assert logged(jax.random.key(0))[1][0][1]["privacy/epsilon"] == math.inf


def test_steps_log_the_loss_of_their_own_rows():
    plan = dpshift.Plan(num_examples=40, batch_size=20, steps=4, noise_multiplier=0)
    # The loss is the one parameter, which falls at every step, and is the same for all rows.
    model, calls = ((lambda level, x: level + 0 * x[:, 0]), np.float32(0)), []
    runs = [dpshift.StackedRun(jax.random.key(n), plan, checkpoint_steps=range(4)) for n in (0, 1)]
    options = {"loss": lambda out, y: out, "on_metrics": lambda *call: calls.append(call)}

    _, second = dpshift.train_stacked(
        runs, model, (X, Y), optimizer=optax.sgd(1.0), log_every=1, **options
    )

    name = "not_private/step_loss"
    found = {step: metrics[name] for run, step, metrics in calls if run == 1 and name in metrics}
    before = {step + 1: float(second.at(step).variables["params"]) for step in range(4)}
    assert found == pytest.approx(before, abs=1e-5)
    with pytest.raises(DpshiftError, match="log_every"):
        dpshift.train_stacked(runs, model, (X, Y), optimizer=optax.sgd(1.0), log_every=1)
