import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import dpshift
from dpshift import DpshiftError, Plan
from dpshift.models import GreyCNN, LogisticRegression
from dpshift.shifts import augmentation
from dpshift.training import group_dro, network, objective

KEY = jax.random.key(0)
ORDINARY = {"noise_multiplier": 0, "clip_norm": math.inf}
GROUPS = np.repeat([0, 1, 2], [900, 80, 20])
BALANCED = {"num_examples": 1000, "batch_size": 30, "steps": 50, "group_sizes": (900, 80, 20)}


def test_weighted_sampling_is_accounted_at_the_largest_rate():
    plan = Plan(**BALANCED, noise_multiplier=4)
    mechanism = {"noise_multiplier": 4, "sampling_rate": 0.5, "steps": 50}
    assert plan.guarantee().epsilon == dpshift.epsilon(**mechanism, delta=1e-5)
    assert plan.total_variation() == dpshift.total_variation(**mechanism)
    sigma = Plan.for_epsilon(8, **BALANCED).noise_multiplier
    assert 7.9 < dpshift.epsilon(**mechanism | {"noise_multiplier": sigma}, delta=1e-5) <= 8


def test_the_step_draws_each_group_equally_and_divides_by_the_expected_batch():
    plan = Plan(**BALANCED | {"steps": 600}, **ORDINARY)
    step = dpshift.PrivateStep(lambda counts, row: -counts @ row, optax.sgd(1.0), plan)
    state, rows = step.init(jnp.zeros(3)), jnp.eye(3)[GROUPS]
    for _ in range(plan.steps):
        state, _ = step(KEY, state, rows, groups=GROUPS)
    assert state.params / plan.steps == pytest.approx(np.full(3, 1 / 3), abs=0.015)


def test_no_group_number_gets_more_than_the_accounted_rate():
    plan, wild = Plan(**BALANCED, noise_multiplier=1), np.resize([-5, 7, 2**30, -1], 1000)
    sizes = jax.vmap(lambda key: plan.sample(key, wild).size)(jax.random.split(KEY, 100))
    assert sizes.mean() / 1000 < plan.sampling_rate


@pytest.mark.parametrize(
    ("plan", "options", "message"),
    [
        ({"batch_size": 61}, {"groups": GROUPS}, "at most 60"),
        ({}, {}, "give both or neither"),
        ({"group_sizes": ()}, {"groups": GROUPS}, "give both or neither"),
        ({}, {"groups": GROUPS + 1}, "number them from 0"),
        ({}, {"groups": GROUPS[1:]}, "1000 integers"),
        ({"group_sizes": ()}, {"group_step_size": 0.1}, "GroupDRO needs groups"),
        ({"group_sizes": ()}, {"multiplicity": 2}, "pass augment"),
    ],
)
def test_bad_options_are_named(plan, options, message):
    with pytest.raises(DpshiftError, match=message):
        dpshift.train(
            KEY,
            LogisticRegression(3),
            (np.ones((1000, 2)), GROUPS),
            plan=Plan(**BALANCED | plan, noise_multiplier=1),
            optimizer=optax.sgd(0.1),
            **options,
        )


def test_group_dro_weighs_the_gradient_and_raises_the_worse_group():
    loss = group_dro.WeightedLoss(lambda variables, example, key: variables["params"] * example[0])
    variables = {"params": 2.0, group_dro.WEIGHTS: jnp.log(jnp.array([1.0, 3.0]))}
    value, grads = jax.value_and_grad(loss)(variables, (5.0, 1), KEY)
    assert (value, grads["params"]) == pytest.approx((2 * 0.75 * 10, 2 * 0.75 * 5))
    optimizer = group_dro.WithWeightUpdates(optax.sgd, 0.01)(learning_rate=1.0)
    updates, _ = optimizer.update(grads, optimizer.init(variables))
    assert updates[group_dro.WEIGHTS].tolist() == pytest.approx([0, 0.01 * 2 * 10])


def test_group_dro_lifts_a_hard_group_that_reweighting_leaves_behind():
    groups = np.repeat([0, 1, 2], 100)  # two of three groups pull one constant their way
    data, found = (np.zeros((300, 1), np.float32), (groups == 2).astype(int)), []
    plan = Plan(num_examples=300, batch_size=300, steps=300, group_sizes=(100,) * 3, **ORDINARY)
    for size in (0, 0.05):
        options = {"optimizer": optax.sgd(0.5), "groups": groups, "group_step_size": size}
        trained = dpshift.train(KEY, LogisticRegression(2), data, plan=plan, **options)
        assert list(trained.variables) == ["params"]
        found.append(special.softmax(trained.outputs(data[0][:1]))[0, 1])
    assert found == pytest.approx([1 / 3, 1 / 2], abs=0.01)


def test_an_example_s_views_are_clipped_as_one():
    images, labels = jax.random.uniform(KEY, (3, 16, 16, 1)), jnp.arange(3)
    net, variables = network.split(KEY, GreyCNN(3), images)
    loss = objective.ExampleLoss(
        net, objective.cross_entropy, augmentation.random_translation_and_flip, 4
    )

    @functools.partial(jax.jit, static_argnums=0)
    def total(method, rows):
        batch, mask = (images, labels), jnp.arange(3) < rows
        return dpshift.clipped_grad_sum(
            loss, variables, batch, clip_norm=0.01, mask=mask, key=KEY, method=method
        )[0]

    assert optax.tree.norm(total("auto", 1)) == pytest.approx(0.01, rel=1e-3)
    assert optax.tree.norm(optax.tree.sub(total("auto", 3), total("vmap", 3))) < 1e-5


def test_multiplicity_averages_different_views():
    net, variables = network.split(KEY, LogisticRegression(1), jnp.zeros((1, 1)))

    def spread(views):
        noise = lambda key, x: x + jax.random.normal(key)  # noqa: E731
        loss = objective.ExampleLoss(net, lambda output, _: output[0], noise, views)
        grads = jax.vmap(jax.grad(loss), (None, None, 0))(
            variables, (jnp.zeros(1), 0), jax.random.split(KEY, 2000)
        )
        return grads["params"]["Dense_0"]["kernel"].std()

    assert [spread(1), spread(16)] == pytest.approx([1, 1 / 4], rel=0.05)


def test_the_result_is_the_moving_average_of_the_same_iterates():
    data = (np.eye(4, dtype=np.float32), np.arange(4))
    plan = Plan(num_examples=4, batch_size=2, steps=30, noise_multiplier=1)

    def run(**options):
        return dpshift.train(
            KEY, LogisticRegression(4), data, plan=plan, optimizer=optax.sgd(1.0), **options
        )

    plain = run(checkpoint_steps=range(31))
    expected = plain.at(0).outputs(data[0])
    for step in range(1, 31):
        decay = min(0.6, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * plain.at(step).outputs(data[0])
    np.testing.assert_allclose(run(averaging=0.6).outputs(data[0]), expected, atol=1e-5)
    np.testing.assert_array_equal(plain.at(30).outputs(data[0]), plain.outputs(data[0]))


def test_label_shift_correction_finds_the_best_rule_despite_bad_calibration():
    rng = np.random.default_rng(0)

    def rows(shares):
        y = rng.choice(3, 20_000, p=shares)
        likelihoods = rng.normal(np.eye(3)[y], 1)
        return 5 * likelihoods + [2, 0, -1], likelihoods + np.log(shares), y

    source, _, labels = rows([0.3, 0.3, 0.4])
    logits, best, y = rows([0.05, 0.8, 0.15])
    corrected = dpshift.label_shift_correction(source, labels)(logits)
    assert np.exp(corrected).mean(axis=0) == pytest.approx([0.05, 0.8, 0.15], abs=0.025)
    before, after, ideal = (
        (scores.argmax(axis=1) == y).mean() for scores in (logits, corrected, best)
    )
    assert before + 0.15 < after > ideal - 0.005
    with pytest.raises(DpshiftError, match=r"\(rows, 3\)"):
        dpshift.label_shift_correction(source, labels)(logits[:, :2])


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(2, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)

    def __call__(self, x):
        return nnx.log_softmax(self.head(self.body(x)))


def shortcut_rows(rng, agreement):
    y = rng.integers(2, size=3000)
    shortcut = np.where(rng.random(3000) < agreement, y, 1 - y)
    x = np.column_stack([rng.normal(2 * y - 1, 1), 4 * shortcut - 2]).astype(np.float32)
    return (x, y), 2 * y + shortcut


@pytest.mark.parametrize("model", [nn.Sequential([nn.Dense(6), nn.Dense(2)]), Nnx(nnx.Rngs(0))])
def test_a_retrained_last_layer_drops_the_shortcut(model):
    rng = np.random.default_rng(0)
    (train, _), (held, groups), ((x, y), _) = (shortcut_rows(rng, a) for a in (0.95, 0.95, 0))
    plan = Plan(num_examples=3000, batch_size=100, steps=100, **ORDINARY)
    trained = dpshift.train(KEY, model, train, plan=plan, optimizer=optax.sgd(0.1))
    retrained = dpshift.retrain_last_layer(KEY, trained, held, groups)
    assert (trained.predict(x) == y).mean() < 0.5
    assert (retrained(x).argmax(axis=1) == y).mean() > 0.8  # the best is 0.841


def test_an_unclear_last_layer_is_asked_for():
    (data, groups), model = (
        shortcut_rows(np.random.default_rng(0), 0.5),
        nn.Sequential([nn.Dense(2), nn.Dense(2)]),
    )
    plan = Plan(num_examples=3000, batch_size=100, steps=1, **ORDINARY)
    trained = dpshift.train(KEY, model, data, plan=plan, optimizer=optax.sgd(0.1))
    with pytest.raises(DpshiftError, match="layers_0/kernel, layers_1/kernel"):
        dpshift.retrain_last_layer(KEY, trained, data, groups)
    assert dpshift.retrain_last_layer(KEY, trained, data, groups, kernel="layers_1/kernel")(
        data[0]
    ).shape == (3000, 2)
