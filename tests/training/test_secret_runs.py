"""What a run under a secret key keeps to itself, and what a seeded one may not claim."""

import dataclasses
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError, Plan, PrivateStep, StackedRun

X = np.random.default_rng(0).normal(size=(200, 20)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)
PLAN = Plan(num_examples=150, batch_size=50, steps=3, noise_multiplier=4.0)
MODEL, SGD = dpshift.models.LogisticRegression(2), optax.sgd(1.0)
KEY, START = dpshift.secret_key(), jnp.zeros(2000)
STEP = PrivateStep(lambda w, x: 0 * w.sum() * x, SGD, PLAN)
ROWS = jnp.ones(150)


def train(key=KEY, data=(X[:150], Y[:150]), **options):
    return dpshift.train(key, MODEL, data, plan=PLAN, optimizer=SGD, **options)


def assert_unrelated(noises):
    for one, other in itertools.combinations(np.reshape(noises, (-1, len(START))), 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.15


def test_runs_of_train_that_are_given_one_secret_key_share_no_noise():
    blank, first = (np.zeros((150, 1000), np.float32), Y[:150]), jax.random.key(0)
    runs = [StackedRun(KEY, PLAN, init_key=first, checkpoint_steps=[0])] * 2
    models = dpshift.train_stacked(runs, MODEL, blank, optimizer=SGD)
    models += [train(data=blank, init_key=first, checkpoint_steps=[0]) for _ in range(2)]
    kernels = [[m.variables["params"]["Dense_0"]["kernel"] for m in (t.at(0), t)] for t in models]
    assert_unrelated([end - start for start, end in kernels])
    assert all(model.guarantee == PLAN.guarantee() for model in models)


def test_an_nnx_model_that_was_built_from_a_secret_key_trains_and_resumes(tmp_path):
    rngs = nnx.Rngs(KEY)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(20, 2, rngs=rngs))
    options = {"plan": PLAN, "optimizer": SGD, "checkpoint": tmp_path / "run.npz"}
    first, again = (dpshift.train(KEY, model, (X[:150], Y[:150]), **options) for _ in range(2))
    np.testing.assert_array_equal(first.outputs(X), again.outputs(X))
    assert again.guarantee == PLAN.guarantee()


def first_step(params, rows):
    return STEP(KEY, STEP.init(params), rows)[0].params


def test_each_init_starts_new_noise_directly_and_under_jit():
    compiled = jax.jit(first_step)
    assert_unrelated([f(START, ROWS) for f in (first_step, first_step, compiled, compiled)])


def test_runs_side_by_side_under_vmap_share_no_noise():
    starts, datasets = jnp.stack([START] * 2), jnp.stack([ROWS] * 2)
    over_both = jax.vmap(jax.vmap(first_step, (0, None)), (None, 0))
    assert_unrelated(jax.jit(over_both)(starts, datasets))
    assert len(np.unique(jax.vmap(STEP.init)(starts).nonce, axis=0)) == 2


def test_a_state_serves_one_direct_step():
    first = STEP.init(START)
    second, _ = STEP(KEY, first, ROWS)
    for step, old in (
        (STEP, first),
        (dataclasses.replace(STEP), pickle.loads(pickle.dumps(first))),
    ):
        with pytest.raises(DpshiftError, match="already taken from this state"):
            step(KEY, old, 2 * ROWS)
    assert STEP(KEY, jax.device_get(second), ROWS)[0].step == 2


def test_a_seeded_step_repeats_from_any_state():
    state, key = STEP.init(START), jax.random.key(0)
    ends = [STEP(key, start, ROWS)[0].params for start in (state, state, STEP.init(START))]
    assert (np.array(ends) == ends[0]).all()


@pytest.mark.parametrize("key", [jax.random.key(42), jax.random.PRNGKey(42)])
def test_a_seeded_model_repeats_and_claims_no_epsilon(key):
    one, other = train(key), train(key)
    np.testing.assert_array_equal(one.outputs(X), other.outputs(X))
    assert one.guarantee.epsilon == np.inf > one.plan.guarantee().epsilon
    assert "seeded key" in str(one.guarantee)


def test_a_pickle_holds_no_exact_loss():
    trained = train(validation=(X[150:], Y[150:]))
    stored = pickle.dumps(trained)
    for loss in trained.history[0][1:3]:
        assert pickle.dumps(loss)[-9:-1] not in stored
        assert repr(loss) not in repr(trained)
    again = pickle.loads(stored)
    assert (again.history, again.guarantee) == ((), PLAN.guarantee())
    np.testing.assert_array_equal(again.outputs(X), trained.outputs(X))


@pytest.mark.parametrize("rows", [slice(40), [3], np.arange(140, 200), np.arange(0, 150, 7)])
def test_early_stopping_on_training_rows_is_refused(rows):
    with pytest.raises(DpshiftError, match="validation holds rows of the training data"):
        train(validation=(X[rows], Y[rows]), patience=1)


@pytest.mark.parametrize("x", [X, np.sign(X) * (np.arange(20) < 3)], ids=["distinct", "repeating"])
def test_held_out_rows_pass_and_the_guarantee_says_that_it_leaves_them_out(x):
    guarantee = train(data=(x[:150], Y[:150]), validation=(x[150:], Y[150:]), patience=1).guarantee
    assert guarantee == PLAN.guarantee()
    assert str(guarantee).endswith("the validation rows are not covered")
