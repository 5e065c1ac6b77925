import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError, Plan
from dpshift.models import LogisticRegression
from dpshift.training.objective import cross_entropy
from dpshift.training.trained import Keys

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
PRIVATE = Plan(num_examples=300, batch_size=64, steps=60, noise_multiplier=1.5)
ORDINARY = Plan(num_examples=300, batch_size=64, steps=60, noise_multiplier=0, clip_norm=math.inf)
NESTEROV = optax.sgd(0.1, 0.9, nesterov=True)


def train(model=None, data=(X, Y), plan=PRIVATE, **options):
    model = model or LogisticRegression(2)
    options = {"key": KEY, "optimizer": NESTEROV} | options
    return dpshift.train(model=model, data=data, plan=plan, **options)


class Linen(nn.Module):
    widths: list  # a list makes the module unhashable
    normalise: str = "no"

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.2, deterministic=not train)(nn.Dense(self.widths[0])(x))
        if self.normalise != "no":
            x = nn.BatchNorm(use_running_average=self.normalise == "frozen" or not train)(x)
        return nn.Dense(2)(x)


def nnx_model(normalise="no", rate=0.2):
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(5, 8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)]
    if normalise != "no":
        layers.append(nnx.BatchNorm(8, use_running_average=normalise == "frozen", rngs=rngs))
    return nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs))


MODELS = [lambda normalise: Linen([8], normalise), nnx_model]


@pytest.mark.parametrize("plan", [PRIVATE, ORDINARY])
@pytest.mark.parametrize("normalise", ["no", "frozen"])
@pytest.mark.parametrize("make", MODELS)
def test_linen_and_nnx_models_learn(make, normalise, plan):
    trained = train(make(normalise), plan=plan)
    assert np.mean(trained.predict(X) == Y) > 0.9
    same_row = trained.outputs(np.repeat(X[:1], 4, axis=0))
    np.testing.assert_allclose(same_row, same_row[::-1], rtol=1e-5)  # dropout is off


@pytest.mark.parametrize("plan", [PRIVATE, ORDINARY])
@pytest.mark.parametrize("make", MODELS)
def test_updating_batchnorm_is_refused_with_its_fix(make, plan):
    with pytest.raises(DpshiftError, match="GroupNorm"):
        train(make("updating"), plan=plan)


@pytest.mark.parametrize("make", MODELS)
def test_dropout_follows_the_key_while_training(make):
    trained = train(make("no"))
    a, b = (trained.network.apply(trained.variables, X, jax.random.key(i)) for i in (1, 2))
    assert np.abs(a - b).max() > 0.1


def test_an_nnx_model_in_evaluation_mode_trains_with_dropout_and_frozen_statistics():
    model = nnx_model("updating")
    model.eval()
    trained = train(model)
    assert np.abs(trained.network.apply(trained.variables, X, KEY) - trained.outputs(X)).max() > 0.1


def test_given_variables_are_the_start_and_one_logit_predicts():
    start = {"params": {"kernel": jnp.array([[9.0], [-9], [0], [0], [0]]), "bias": jnp.zeros(1)}}
    trained = train(
        nn.Dense(1),
        variables=start,
        frozen=lambda path: path == "kernel",
        loss=lambda logit, y: optax.sigmoid_binary_cross_entropy(logit[0], y),
    )
    np.testing.assert_array_equal(trained.variables["params"]["kernel"], start["params"]["kernel"])
    assert np.mean(trained.predict(X) == Y) > 0.95


def test_an_nnx_model_is_left_alone_and_frozen_paths_match():
    model = nnx_model()
    before = model.layers[0].kernel[...], model.layers[2].kernel[...]
    layers = train(model, frozen=lambda path: path == "layers/0/kernel").variables["params"].layers
    np.testing.assert_array_equal(model.layers[2].kernel[...], before[1])
    np.testing.assert_array_equal(layers[0].kernel[...], before[0])
    assert np.abs(layers[2].kernel[...] - before[1]).max() > 0.01


def test_early_stopping_keeps_the_best_epoch_and_is_charged_in_full():
    steps = []
    trained = train(validation=(X, 1 - Y), patience=2, on_step=steps.append)
    assert [epoch.step for epoch in trained.history] == [5, 10, 15]
    assert steps == list(range(1, 16))
    kept = optax.softmax_cross_entropy_with_integer_labels(trained.outputs(X), 1 - Y).mean()
    assert kept == pytest.approx(trained.history[0].validation_loss)
    assert dataclasses.replace(trained, keys=Keys.SECRET).guarantee == PRIVATE.guarantee(60)


def test_own_loss_and_augmentation_are_used():
    trained = train(
        LogisticRegression(1),
        (X, 2 * X[:, 0]),
        ORDINARY,
        loss=lambda output, y: jnp.square(output[0] - y),
        augment=lambda key, x: -x,
    )
    np.testing.assert_allclose(trained.outputs(X)[:, 0], -2 * X[:, 0], atol=0.05)


def squared(output, y):
    return jnp.square(output[0] - y)


def test_rows_that_the_loss_cannot_score_are_reported_by_a_noisy_count(recwarn):
    def loss(output, y):
        return squared(output, y) * jnp.where(y == 2, jnp.nan, 1)

    assert not train(data=(X, np.append(Y[1:], 2)), loss=loss).dropped  # one row decides nothing
    assert not recwarn
    with pytest.warns(UserWarning, match="% of the examples had NaN or infinite gradients"):
        trained = train(data=(X, np.where(np.arange(300) < 90, 2, Y)), loss=loss)
    assert trained.dropped == pytest.approx(0.3, abs=0.03)


def test_a_value_that_the_loss_or_the_optimiser_reads_may_change_between_runs():
    values = {"target": np.ones(2, np.float32), "rate": 0.3}
    optimizer = optax.sgd(lambda _: values["rate"])

    def loss(output, y):
        return jnp.sum(jnp.square(output - values["target"]))

    def outputs():
        trained = train(plan=ORDINARY, loss=loss, optimizer=optimizer, validation=(X, Y))
        return trained.outputs(X).mean(), trained.history[-1].validation_loss

    assert outputs() == pytest.approx((1, 0), abs=0.05)
    values["target"] = np.full(2, -3, np.float32)
    assert outputs() == pytest.approx((-3, 0), abs=0.05)
    values["rate"] = 0.0
    assert abs(outputs()[0]) < 0.5


class TwoHeads(nn.Module):
    @nn.compact
    def __call__(self, x):
        first, second = nn.Dense(2, name="first")(x), nn.Dense(2, name="second")(x)
        return first, {"second": second, "penalty": jnp.mean(second**2)}


@pytest.mark.parametrize(
    "options", [{}, {"multiplicity": 2, "augment": lambda key, x: x, "precision": "bfloat16"}]
)
def test_any_pytree_of_outputs_trains(options):
    def loss(outputs, y):
        first, rest = outputs
        return cross_entropy(first, y) + cross_entropy(rest["second"], 1 - y) + rest["penalty"] / 99

    trained = train(TwoHeads(), loss=loss, validation=(X[:50], Y[:50]), **options)
    first, rest = trained.predict(X)
    assert np.mean(first == Y) > 0.9 < np.mean(rest["second"] == 1 - Y)
    _, rest = trained.outputs(X)
    np.testing.assert_allclose(rest["penalty"], np.mean(rest["second"] ** 2, axis=1), rtol=1e-5)


def by_layer(params):
    return jax.tree.map_with_path(
        lambda path, _: "fixed" if path[0].key == "Dense_0" else "moved", params
    )


@pytest.mark.parametrize("labels", [by_layer, {"Dense_0": "fixed", "Dense_1": "moved"}])
def test_the_optimiser_sees_the_paths_that_frozen_sees(labels):
    optimizer = optax.partition({"fixed": optax.set_to_zero(), "moved": NESTEROV}, labels)
    trained = train(Linen([8]), optimizer=optimizer, checkpoint_steps=[0])
    start, end = (model.variables["params"] for model in (trained.at(0), trained))
    np.testing.assert_array_equal(end["Dense_0"]["kernel"], start["Dense_0"]["kernel"])
    assert np.abs(end["Dense_1"]["kernel"] - start["Dense_1"]["kernel"]).max() > 0.1


class Sampling(nn.Module):
    @nn.compact
    def __call__(self, x):
        draws = [jax.random.normal(self.make_rng(name), x.shape) for name in ("latent", "jitter")]
        return nn.Dense(2)(x + draws[0] / 20), draws


def test_every_random_stream_gets_keys_of_its_own():
    trained = train(Sampling(), loss=lambda outputs, y: cross_entropy(outputs[0], y))
    assert np.mean(trained.predict(X)[0] == Y) > 0.9
    draws = [trained.network.apply(trained.variables, X, jax.random.key(n))[1] for n in (1, 2)]
    assert len(np.unique(np.array(draws)[..., 0, 0])) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y + 1)}, "from 0 to 1"),
        ({"data": (X, Y[:-1])}, "same leading axis"),
        ({"data": (np.where(Y[:, None], np.nan, X), Y)}, "inputs of data hold NaN"),
        ({"data": (np.float64(X) * 1e300, Y)}, "too large for float32, first in row 0"),
        ({"data": (X, np.append(Y[1:], np.inf)), "loss": squared}, "labels of data .* row 299"),
        ({"validation": (X * np.inf, Y)}, "inputs of validation"),
        ({"loss": lambda output, y: jnp.log(-1 - output[0] ** 2)}, "every made-up row"),
        ({"loss": lambda output, y: jnp.sqrt(0 * output[0])}, "every made-up row"),
        ({"optimizer": optax.contrib.reduce_on_plateau()}, "the loss is not private"),
        ({"optimizer": optax.lbfgs()}, "the loss is not private"),
        ({"optimizer": optax.masked(NESTEROV, {"params": True})}, "look like 'Dense_0/bias'"),
        ({"model": TwoHeads()}, "several outputs"),
        ({"model": nn.Sequential([nn.Dense(2), jnp.transpose]), "loss": squared}, "first axis"),
        ({"checkpoint_steps": [61]}, "from 0 to 60"),
        ({"patience": 3}, "needs validation"),
        ({"validation": (X[:0], Y[:0])}, "no rows"),
        ({"model": "cnn"}, "Flax"),
        ({"model": nn.Sequential([nn.Dense(2), nn.Dropout(0.5, deterministic=False)])}, "`train`"),
        ({"key": 0}, "secret_key"),
        ({"data": (X, Y.astype(str))}, "labels of data hold text"),
        ({"optimizer": optax.adam}, "optax optimiser"),
        ({"frozen": ["kernel"]}, "function of a path"),
        ({"frozen": lambda path: path == "params/Dense_0/bias"}, "look like 'Dense_0/bias'"),
        ({"variables": {"params": {}}}, "model.init"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(DpshiftError, match=message):
        train(**options)
