import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError, Plan, PrivateStep

KEY, SGD = jax.random.key(0), optax.sgd(1.0)
IDS = np.array(["ann"] * 9 + ["bo", "cy", "bo"])
PLAN = Plan(num_examples=3, batch_size=3, steps=1, noise_multiplier=0, unit="patient")


def pull(w, x):
    return -w @ x


def summed(plan, rows, **options):
    step = PrivateStep(pull, SGD, plan, chunk_size=4)
    state, info = step(KEY, step.init(jnp.zeros(rows.shape[1])), rows, **options)
    return np.asarray(state.params) * plan.batch_size, info


def test_a_person_s_gradient_is_the_mean_of_their_rows_clipped_gradients():
    rows = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    clipped = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    for plan, each in ((PLAN, clipped), (dataclasses.replace(PLAN, clip_norm=math.inf), rows)):
        total, info = summed(plan, rows, units=IDS)
        expected = sum(each[name == IDS].mean(axis=0) for name in set(IDS))
        np.testing.assert_allclose(total, expected, atol=1e-5)
        assert info.batch_size == 12


def test_a_person_with_rows_in_three_chunks_moves_the_sum_by_one_clip_norm():
    rows = np.where((IDS == "ann")[:, None], [3e4, 4e4, 0], 0).astype(np.float32)
    np.testing.assert_allclose(summed(PLAN, rows, units=IDS)[0], [0.6, 0.8, 0], atol=1e-6)


def joined(plan, units, groups=None):
    """For each of many steps, which rows it drew."""
    step = PrivateStep(pull, SGD, plan)

    def once(key, units):
        state = step.init(jnp.zeros(len(units)))
        return step(key, state, jnp.eye(len(units)), units=units, groups=groups)[0].params > 0

    return np.asarray(jax.jit(jax.vmap(once, (0, None)))(jax.random.split(KEY, 4000), units))


def test_persons_join_a_batch_whole_and_independently_at_the_plan_s_rate():
    rows = joined(dataclasses.replace(PLAN, batch_size=0.9), np.array([70, 70, 70, -5, 900, -5]))
    assert (rows[:, [0, 1, 3]] == rows[:, [2, 2, 5]]).all()
    np.testing.assert_allclose(rows.mean(axis=0), 0.3, atol=0.03)
    assert rows[:, [0, 3]].all(axis=1).mean() == pytest.approx(0.09, abs=0.02)


def test_a_person_in_two_groups_joins_no_more_often_than_the_accounted_rate():
    plan = dataclasses.replace(PLAN, batch_size=1, group_sizes=(1, 2))
    rows = joined(plan, np.array([0, 0, 1, 2]), groups=np.array([0, 1, 1, 1]))
    np.testing.assert_allclose(rows.mean(axis=0), [0.5, 0.25, 0.25, 0.25], atol=0.03)
    assert rows[:, :2].any(axis=1).mean() == pytest.approx(plan.sampling_rate, abs=0.03)


def test_training_with_each_row_repeated_is_training_on_one_row_a_person():
    rng = np.random.default_rng(0)
    x, y, copies = rng.normal(size=(30, 4)), rng.integers(2, size=30), rng.integers(1, 6, size=30)
    rows = rng.permutation(np.repeat(np.arange(30), copies))
    plan = Plan(num_examples=30, batch_size=8, steps=12, noise_multiplier=1.0, unit="patient")
    one, many = (
        dpshift.train(
            KEY,
            dpshift.models.LogisticRegression(2),
            (x[taken], y[taken]),
            plan=plan,
            optimizer=SGD,
            units=taken,
        )
        for taken in (np.arange(30), rows)
    )
    np.testing.assert_allclose(one.outputs(x), many.outputs(x), atol=1e-4)
    assert "unit: all rows of one patient" in str(many.guarantee)
    assert many.plan.guarantee().epsilon == dataclasses.replace(plan, unit=None).guarantee().epsilon


@pytest.mark.parametrize(
    ("changes", "units", "message"),
    [
        ({}, None, "go together"),
        ({"unit": None, "num_examples": 12}, IDS, "go together"),
        ({"num_examples": 12}, IDS, "for 12 persons but units names 3"),
        ({}, IDS[1:], "11 ids"),
        ({}, [1.0] * 10 + [2.0, math.nan], "id is missing at row 11"),
        ({}, [7] * 10 + ["7", 8], "mixes text and numbers"),
        ({}, ["P7"] * 10 + ["p7", "P8"], "row 0 of units and at row 10 .* only in case"),
        ({}, ["P7"] * 10 + [" ", "P8"], "id is missing at row 10"),
        ({}, "patient", "list with the id"),
        ({"unit": IDS}, IDS, "a name such as"),
    ],
)
def test_units_that_do_not_fit_the_plan_are_refused(changes, units, message):
    with pytest.raises(DpshiftError, match=message):
        summed(dataclasses.replace(PLAN, **changes), np.ones((12, 3)), units=units)


def test_padding_does_not_make_two_persons_of_one():
    ids = ["P7", "P7 ", " P7"] * 3 + ["bo", "cy", "bo"]
    rows = np.where((IDS == "ann")[:, None], [3e4, 4e4, 0], 0).astype(np.float32)
    np.testing.assert_allclose(summed(PLAN, rows, units=ids)[0], [0.6, 0.8, 0], atol=1e-6)
