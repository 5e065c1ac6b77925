"""Every kind of model, with pytrees in and out: in `train`, a stack, a release and a study."""

import collections
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError
from plain_loop import flat, normal, tokens

os.environ["KERAS_BACKEND"] = "jax"
pytestmark = pytest.mark.filterwarnings("ignore:12 rows are too few")
ROWS, LENGTH, WORDS, WIDTH = 12, 5, 6, 4
X = {
    "ids": tokens(ROWS, LENGTH),
    "mask": (np.arange(LENGTH) <= np.arange(ROWS)[:, None] % LENGTH).astype(np.float32),
}
Y = {"topic": np.arange(ROWS) % 3, "stars": normal(ROWS, 1)}
KEY, SGD = jax.random.key(0), optax.sgd(1.0)


def loss(outputs, label):
    topic = optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], label["topic"])
    return topic + jnp.square(outputs["stars"] - label["stars"]).sum()


def heads(out):
    return {"logits": out[..., :3], "stars": out[..., 3:]}


def pooled(vectors, mask):
    return jnp.tanh((vectors * mask[..., None]).sum(-2))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        return heads(nn.Dense(4)(pooled(nn.Embed(WORDS, WIDTH)(ids), mask)))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table, self.head = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 4, rngs=rngs)

    def __call__(self, x):
        return heads(self.head(pooled(self.table(x["ids"]), x["mask"])))


def function(params, x):
    table, (kernel, bias) = params["table"], params["head"]
    return heads(pooled(jnp.asarray(table)[x["ids"]], x["mask"]) @ kernel + bias)


def equinox_model():
    eqx = pytest.importorskip("equinox")

    class Equinox(eqx.Module):
        table: eqx.nn.Embedding
        head: eqx.nn.Linear

        def __call__(self, ids, mask):
            return heads(self.head(pooled(jax.vmap(self.table)(ids), mask)))

    return Equinox(eqx.nn.Embedding(WORDS, WIDTH, key=KEY), eqx.nn.Linear(WIDTH, 4, key=KEY))


def keras_model():
    keras = pytest.importorskip("keras")
    x = {name: keras.Input((LENGTH,), dtype=a.dtype.name, name=name) for name, a in X.items()}
    vectors = keras.layers.Embedding(WORDS, WIDTH)(x["ids"])
    hidden = keras.ops.tanh(keras.ops.sum(vectors * x["mask"][..., None], axis=1))
    layers = {"logits": keras.layers.Dense(3), "stars": keras.layers.Dense(1)}
    return keras.Model(x, {name: layer(hidden) for name, layer in layers.items()})


KINDS = {
    "linen": lambda: (Linen(), Linen().init(KEY, **X)),
    "nnx": Nnx,
    "equinox": equinox_model,
    "keras": keras_model,
    "function": lambda: (
        function,
        {"table": normal(WORDS, WIDTH), "head": [normal(4, 4), normal(4)]},
    ),
}


def by_its_own_library(kind, model):
    """The model's parameters, and its outputs for one example as a function of them."""

    def first(outputs):
        return jax.tree.map(lambda output: output[0], outputs)

    def batch(x):
        return jax.tree.map(lambda array: array[None], x)

    if kind == "linen":
        return model[1], lambda p, x: model[0].apply(p, **x)
    if kind == "nnx":
        graphdef, state = nnx.split(model)
        return state, lambda p, x: nnx.merge(graphdef, p)(x)
    if kind == "keras":
        values = [variable.value for variable in model.trainable_variables]
        return values, lambda p, x: first(model.stateless_call(p, [], batch(x))[0])
    return (model, lambda p, x: p(**x)) if kind == "equinox" else model[::-1]


def whole_batch(clip_norm=1.0, steps=1, rows=ROWS):
    return dpshift.Plan(
        num_examples=rows, batch_size=rows, steps=steps, noise_multiplier=0, clip_norm=clip_norm
    )


@pytest.mark.parametrize("kind", KINDS)
def test_one_step_equals_a_plain_loop_over_examples(kind):
    model = KINDS[kind]()
    params, apply = by_its_own_library(kind, model)
    before, grad = flat(params), jax.jit(jax.grad(lambda p, x, y: loss(apply(p, x), y)))
    rows = [jax.tree.map(lambda a, row=row: a[row], (X, Y)) for row in range(ROWS)]
    grads = np.array([flat(grad(params, *row)) for row in rows])
    norms = np.linalg.norm(grads, axis=1)
    clip = float(np.median(norms))

    trained = dpshift.train(KEY, model, (X, Y), plan=whole_batch(clip), optimizer=SGD, loss=loss)

    step = np.minimum(1, clip / norms) @ grads / ROWS
    np.testing.assert_allclose(before - flat(trained.variables["params"]), step, atol=2e-5)
    np.testing.assert_array_equal(flat(by_its_own_library(kind, model)[0]), before)
    own = trained.load_into(model)
    calls = {"linen": lambda: own(**X), "equinox": lambda: jax.vmap(own)(**X)}
    outputs = calls.get(kind, lambda: own(X))()
    np.testing.assert_allclose(flat(outputs), flat(trained.outputs(X)), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_release_predicts_the_same(kind, tmp_path):
    settings = {"epsilon": 4, "epochs": 2, "learning_rate": 0.1, "clip_norm": 1, "loss": loss}
    released = dpshift.release_model(KINDS[kind](), (X, Y), **settings)
    released.save(tmp_path / "model.npz")
    again = {"function": lambda: function, "linen": Linen}.get(kind, KINDS[kind])()

    loaded = dpshift.load_model(tmp_path / "model.npz", model=again)

    np.testing.assert_array_equal(flat(loaded.outputs(X)), flat(released.outputs(X)))
    np.savez(tmp_path / "new.npz", **X)
    np.testing.assert_array_equal(
        flat(loaded.outputs(tmp_path / "new.npz")), flat(loaded.outputs(X))
    )
    with pytest.raises(DpshiftError, match="takes ids, mask, not one array"):
        loaded.outputs(X["ids"])


def test_a_stack_of_functions_equals_its_runs_and_scores_validation_rows():
    function, params = KINDS["function"]()
    options = {"loss": loss, "validation": (X, Y), "frozen": lambda path: path == "table"}
    rates, plan = (0.1, 0.5), whole_batch(steps=2)
    runs = [
        dpshift.StackedRun(jax.random.key(n), plan, {"learning_rate": rates[n]}) for n in (0, 1)
    ]

    _, fast = dpshift.train_stacked(
        runs, (function, params), (X, Y), optimizer=optax.sgd, **options
    )

    alone = dpshift.train(
        KEY, function, (X, Y), variables=params, plan=plan, optimizer=optax.sgd(0.5), **options
    )
    np.testing.assert_allclose(flat(fast.variables), flat(alone.variables), atol=1e-5)
    np.testing.assert_array_equal(fast.variables["params"]["table"], params["table"])
    expected = jax.vmap(loss)(function(alone.variables["params"], X), Y).mean()
    assert fast.history[-1].validation_loss == pytest.approx(float(expected), rel=1e-4)


def test_named_tuples_and_constants_survive_a_model_file(tmp_path):
    Row = collections.namedtuple("Row", "left right")

    def model(variables, x):
        return (x.left - x.right)[:, variables["order"]] @ variables["params"]

    variables = {"params": normal(2, 3), "order": np.array([1, 0])}
    x = Row(normal(ROWS, 2), normal(ROWS, 2, seed=1))
    released = dpshift.release_model(model, (x, Y["topic"]), variables=variables, epsilon=4)
    released.save(tmp_path / "model.npz")
    loaded = dpshift.load_model(tmp_path / "model.npz", model=model)
    np.testing.assert_array_equal(loaded.predict_proba(x), released.predict_proba(x))


@pytest.mark.parametrize("kind", ["equinox", "keras", "function"])
def test_dropout_is_on_in_training_with_a_key_for_each_example_and_off_after(kind):
    if kind == "equinox":
        eqx = pytest.importorskip("equinox")
        model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Linear(32, 1, False, key=KEY)])
    elif kind == "keras":
        layers = pytest.importorskip("keras").layers
        model = pytest.importorskip("keras").Sequential(  # not built yet
            [layers.Dropout(0.5), layers.Dense(1, use_bias=False)]
        )
    else:

        def dropping(kernel, x, key):
            return (x if key is None else 2 * x * jax.random.bernoulli(key, 0.5, x.shape)) @ kernel

        model = dropping, normal(32, 1)
    x, options = np.ones((ROWS, 32), np.float32), {"loss": lambda out, y: out.sum()}
    trained = dpshift.train(
        KEY,
        model,
        (x, x[:, 0]),
        plan=whole_batch(100),
        optimizer=SGD,
        checkpoint_steps=[0],
        **options,
    )
    kernel = flat(trained.variables["params"])
    kept = (flat(trained.at(0).variables["params"]) - kernel) * ROWS / 2  # by how many examples
    assert len(set(kept.round())) > 3
    assert kept.mean() == pytest.approx(ROWS / 2, abs=1)
    np.testing.assert_allclose(trained.outputs(x), kernel.sum(), rtol=1e-4)


def test_keras_state_and_softmax_are_refused_and_a_frozen_batchnorm_trains():
    keras = pytest.importorskip("keras")

    def train(*layers):
        model = keras.Sequential([keras.Input((LENGTH,)), *layers])
        return dpshift.train(KEY, model, (X["mask"], Y["topic"]), plan=whole_batch(), optimizer=SGD)

    with pytest.raises(DpshiftError, match="set trainable=False"):
        train(keras.layers.BatchNormalization(), keras.layers.Dense(3))
    with pytest.raises(DpshiftError, match="ends in a softmax"):
        train(keras.layers.Dense(3, "softmax"))
    model = keras.Sequential([keras.Input((LENGTH,)), keras.layers.Dense(1, "sigmoid")])
    data, loss = (X["mask"], Y["topic"] % 2), lambda chance, y: (chance[0] - y) ** 2
    with pytest.raises(DpshiftError, match="ends in a sigmoid"):
        dpshift.release_model(model, data, classes=[0, 1], loss=loss, epsilon=8)
    with pytest.warns(UserWarning, match="regularisers"):
        trained = train(
            keras.layers.BatchNormalization(trainable=False),
            keras.layers.Dense(3, kernel_regularizer="l2"),
        )
    assert [name.split("/")[-1] for name in trained.variables["params"]] == ["kernel", "bias"]


def test_a_keras_model_that_is_built_again_takes_the_same_values(tmp_path):
    keras = pytest.importorskip("keras")
    x = np.random.default_rng(0).normal(100, 10, (60, 3)).astype(np.float32)

    def build(is_adapted=False, is_frozen=True):
        keras.utils.set_random_seed(0)
        layers = keras.layers.Normalization(), keras.layers.Dense(3, "tanh"), keras.layers.Dense(3)
        model = keras.Sequential([keras.Input((3,)), *layers])
        layers[1].trainable = not is_frozen
        if is_adapted:
            layers[0].adapt(x + 1)
        return model

    def release(model, **options):
        data = x, (x[:, 0] > 100).astype(int)
        return dpshift.release_model(model, data, epsilon=8, epochs=2, learning_rate=0.1, **options)

    released = release(build(True), checkpoint=tmp_path / "run")
    released.save(tmp_path / "model.npz")
    for outputs in (
        dpshift.load_model(tmp_path / "model.npz", model=build()).outputs(x),
        released.load_into(build(is_frozen=False))(x),
        release(build(True), checkpoint=tmp_path / "run").outputs(x),
    ):
        np.testing.assert_allclose(outputs, released.outputs(x), atol=1e-5)
    started = release(build(), variables=released.variables).variables["constants"]
    for own, given in zip(started.values(), released.variables["constants"].values(), strict=True):
        np.testing.assert_array_equal(own, given)


def test_a_dict_s_keys_must_be_the_model_s_arguments():
    def train(f, **x):
        model = (f, np.zeros((LENGTH, 3), np.float32))
        return dpshift.train(KEY, model, (x, Y["topic"]), plan=whole_batch(), optimizer=SGD)

    assert train(lambda w, a, b=None: a @ w, a=X["mask"]).variables["params"].any()
    with pytest.raises(DpshiftError, match=r"keys \['a', 'b', 'idx'\], and the model takes"):
        train(lambda w, a, b: (a + b) @ w, a=X["mask"], b=X["mask"], idx=Y["topic"])


def test_equinox_state_and_a_function_without_parameters_are_refused():
    eqx, options = pytest.importorskip("equinox"), {"plan": whole_batch(), "optimizer": SGD}
    stateful = eqx.nn.BatchNorm(LENGTH, "batch", mode="batch")
    with pytest.raises(DpshiftError, match="updates its state"):
        dpshift.train(KEY, stateful, (X["mask"], Y["topic"]), **options)
    with pytest.raises(DpshiftError, match=r"pair \(function, parameters\)"):
        dpshift.train(KEY, function, (X, Y), **options)


@pytest.mark.parametrize("kind", ["function", "equinox", "keras"])
def test_a_study_takes_pretrained_variables_frozen_parameters_and_pytrees(kind, tmp_path):
    rows = dpshift.Split(X, Y["topic"])
    dataset = dpshift.Dataset("own", rows, rows, "abc", shifted={"few": rows.take(np.arange(6))})
    model = KINDS[kind]()
    params, apply = by_its_own_library(kind, model)
    logits = jax.vmap(apply, (None, 0))(params, X)["logits"]
    parts = {"model": function, "variables": params} if kind == "function" else {"model": model}
    parts |= {
        "loss": lambda outputs, y: loss(outputs, {"topic": y, "stars": 0}),
        # A bias alone cannot change which of two rows has the higher logit.
        "frozen": lambda path: not path.endswith(("bias", "head/1")),
    }

    def spread(outputs, labels):
        return float(outputs[:, 0].std())

    config = {"study": "covariate", "methods": "sl", "seeds": 0, "metrics": ["accuracy", spread]}
    config |= {"train.epochs": 2, "train.patience": 0, "train.validation_fraction": 0}
    config |= {"sl.batch_size": ROWS, "sl.noise_multipliers": 1, "sl.learning_rate": 1}
    config |= {"sl.clip_norm": 1}
    table = dpshift.run_study(config, tmp_path, dataset=dataset, **parts).table

    (found,) = table.query("metric == 'spread' and split == 'train'").value
    assert found == pytest.approx(float(logits[:, 0].std()), rel=1e-3)
    changes = [{"frozen": lambda path: "table" in path or "embed" in path}]
    changes += [{"variables": jax.tree.map(lambda p: p + 1, params)}] if kind == "function" else []
    for change in changes:
        with pytest.raises(DpshiftError, match=f"the ({min(change)}|model) given from Python"):
            dpshift.run_study(config, tmp_path, dataset=dataset, **parts | change)
