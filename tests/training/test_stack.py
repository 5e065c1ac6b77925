"""A run in a stack equals the same run alone."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError, Plan, StackedRun
from dpshift.models import CifarCNN, GreyCNN, LogisticRegression
from dpshift.training import dp_sgd, loop, optimizers, sizing
from dpshift.training.problem import Problem

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 5)).astype(np.float32)
Y = (X[:, 0] > X[:, 1] + RNG.normal(size=300)).astype(np.int32)
DATA, HELD = (X[:200], Y[:200]), (X[200:], Y[200:])
PLAN = Plan(num_examples=200, batch_size=30, steps=80, noise_multiplier=1.0)
SGD = functools.partial(optax.sgd, momentum=0.9)


def grid(count, plan=PLAN, **options):
    return [
        StackedRun(
            jax.random.key(number),
            dataclasses.replace(plan, noise_multiplier=number % 3, clip_norm=1 / (1 + number % 2)),
            {"learning_rate": 0.6 / 3 ** (number % 5)},
            **options,
        )
        for number in range(count)
    ]


def assert_equal_alone(runs, found, model, data, **options):
    for run, stacked in zip(runs, found, strict=True):
        alone = dpshift.train_stacked([run], model, data, optimizer=SGD, **options)[0]
        assert_same(stacked, alone)
        assert stacked.plan == run.plan


def assert_same(one, other):
    for a, b in zip(*map(numbers, (one, other)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5)


def numbers(trained):
    kept = [variables["params"] for variables in (trained.variables, *trained.checkpoints.values())]
    return jax.tree.leaves((kept, trained.history))


def test_each_run_stops_by_itself_and_frees_its_slot():
    runs, model, steps = grid(7, checkpoint_steps=(0, 3, 20)), nn.Dense(2), []
    options = {"validation": HELD, "patience": 2, "averaging": 0.5}
    found = dpshift.train_stacked(
        runs,
        model,
        DATA,
        optimizer=SGD,
        stack_size=3,
        on_step=lambda *s: steps.append(s),
        **options,
    )
    assert_equal_alone(runs, found, model, DATA, **options)
    taken = [trained.history[-1].step for trained in found]
    assert len(set(taken)) > 2
    for number, last in enumerate(taken):
        assert [done for run, done in steps if run == number] == list(range(1, last + 1))
    assert steps.index((3, 1)) < max(steps.index((number, taken[number])) for number in range(3))
    rate, first = runs[1].settings["learning_rate"], {"checkpoint_steps": (0, 3, 20)}
    plain = dpshift.train(
        runs[1].key, model, DATA, plan=runs[1].plan, optimizer=SGD(rate), **first, **options
    )
    assert_same(found[1], plain)


def test_a_stack_equals_the_public_step():
    runs = grid(2)
    found = dpshift.train_stacked(runs, LogisticRegression(2), DATA, optimizer=SGD)

    def loss(variables, example):
        logits = LogisticRegression(2).apply(variables, example[0][None])[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, example[1])

    step = dpshift.PrivateStep(loss, SGD(**runs[1].settings), runs[1].plan, donate=True)
    start = jax.tree.map(jnp.zeros_like, found[1].variables)
    state = first = step.init(start)
    for _ in range(PLAN.steps):
        state, _ = step(jax.random.split(runs[1].key)[1], state, DATA)
    with pytest.raises(DpshiftError, match="spent"):
        step(runs[1].key, state, DATA)
    assert first.params["params"]["Dense_0"]["kernel"].is_deleted()
    assert not start["params"]["Dense_0"]["kernel"].is_deleted()
    for a, b in zip(*map(jax.tree.leaves, (state.params, found[1].variables)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_an_accelerator_s_code_trains_the_same_model(monkeypatch):
    images = RNG.integers(256, size=(200, 16, 16, 1), dtype=np.uint8)
    runs, found = grid(2, dataclasses.replace(PLAN, steps=4)), []
    for kind in ("cpu", "accelerator"):
        monkeypatch.setenv("DPSHIFT_TUNE_FOR", kind)
        found.append(dpshift.train_stacked(runs, GreyCNN(2), (images, Y[:200]), optimizer=SGD))
    for one, other in zip(*found, strict=True):
        assert_same(one, other)
    monkeypatch.setenv("DPSHIFT_TUNE_FOR", "gpu")
    with pytest.raises(DpshiftError, match="unknown DPSHIFT_TUNE_FOR"):
        dpshift.train_stacked(runs, GreyCNN(2), (images, Y[:200]), optimizer=SGD)


def test_a_grid_compiles_once(monkeypatch):
    traces, update = [], dp_sgd.update
    monkeypatch.setattr(dp_sgd, "update", lambda *a: traces.append(1) or update(*a))
    options = {"validation": HELD, "patience": 1, "stack_size": 4}
    dpshift.train_stacked(grid(9), nn.Dense(2, name="new"), DATA, optimizer=SGD, **options)
    assert len(traces) == 1


def test_a_stack_narrows_when_most_have_finished(monkeypatch):
    monkeypatch.setattr(loop, "_CALLS_PER_COMPILATION", 0)
    widths, build = [], loop.build_kernel
    monkeypatch.setattr(loop, "build_kernel", lambda *a: widths.append(a[-1]) or build(*a))
    runs = [
        dataclasses.replace(run, plan=dataclasses.replace(run.plan, steps=steps))
        for run, steps in zip(grid(4), (5, 30, 5, 20), strict=True)
    ]
    options = {"validation": HELD, "patience": 9}
    found = dpshift.train_stacked(runs, nn.Dense(2), DATA, optimizer=SGD, **options)
    assert widths == [4, 2, 1]
    assert_equal_alone(runs, found, nn.Dense(2), DATA, **options)


def test_runs_have_their_own_noise_at_their_own_scale():
    plan = dataclasses.replace(PLAN, steps=1)
    scales = [(1, 1), (1, 1), (3, 0.5)]
    runs = [
        StackedRun(jax.random.key(n), dataclasses.replace(plan, noise_multiplier=s, clip_norm=c))
        for n, (s, c) in enumerate(scales)
    ]
    found = dpshift.train_stacked(
        runs, LogisticRegression(2000), DATA, optimizer=optax.sgd(30.0), loss=lambda *_: 0.0
    )
    noise = [trained.variables["params"]["Dense_0"]["kernel"].ravel() for trained in found]
    np.testing.assert_allclose(np.std(noise, axis=1), [1, 1, 1.5], rtol=0.03)
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.04


def test_keys_that_vmap_would_merge_train_one_by_one():
    runs = [
        dataclasses.replace(r, key=jax.random.key(n, impl="rbg")) for n, r in enumerate(grid(2))
    ]
    found = dpshift.train_stacked(runs, nn.Dense(2), DATA, optimizer=SGD)
    assert_equal_alone(runs, found, nn.Dense(2), DATA)


def test_an_optimiser_whose_state_widens_still_trains():
    runs, widening = grid(2), functools.partial(optax.sgd, momentum=np.float64(0.9))
    with jax.enable_x64(True):
        found = dpshift.train_stacked(runs, LogisticRegression(2), DATA, optimizer=widening)
    assert np.mean(found[1].predict(X) == Y) > 0.6
    assert found[1].variables["params"]["Dense_0"]["kernel"].dtype == np.float32


def test_kinds_are_grouped_and_a_diverged_run_harms_no_other():
    ordinary = dataclasses.replace(PLAN, noise_multiplier=0, clip_norm=math.inf)
    plans = (ordinary, PLAN, ordinary, dataclasses.replace(PLAN, batch_size=0.5))
    runs = [
        StackedRun(jax.random.key(number), plan, {"learning_rate": rate})
        for number, (plan, rate) in enumerate(zip(plans, (0.1, 0.1, math.nan, 0.1), strict=True))
    ]
    found = dpshift.train_stacked(runs, nn.Dense(2), DATA, optimizer=SGD)
    assert np.isnan(found.pop(2).outputs(X)).all()
    assert_equal_alone([*runs[:2], runs[3]], found, nn.Dense(2), DATA)


def test_streamed_images_and_convolutions_stack_too(tmp_path):
    np.save(tmp_path / "x.npy", RNG.integers(256, size=(200, 6, 6, 1), dtype=np.uint8))
    data = (np.load(tmp_path / "x.npy", mmap_mode="r"), DATA[1])
    model = nn.Sequential([nn.Conv(2, (3, 3)), nn.tanh, lambda x: x.mean((1, 2)), nn.Dense(2)])
    runs = grid(3, dataclasses.replace(PLAN, steps=9))
    found = dpshift.train_stacked(runs, model, data, optimizer=SGD, stack_size=2)
    assert_equal_alone(runs, found, model, (np.array(data[0]), data[1]))


def test_nnx_with_dropout_and_groups_stacks_too():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.2, rngs=rngs), nnx.Linear(5, 2, rngs=rngs))
    runs = grid(3, dataclasses.replace(PLAN, steps=9, group_sizes=(80, 120)))
    options = {"groups": DATA[1], "group_step_size": 0.1, "validation": HELD, "patience": 1}
    found = dpshift.train_stacked(runs, model, DATA, optimizer=SGD, stack_size=2, **options)
    assert_equal_alone(runs, found, model, DATA, **options)


def test_bfloat16_runs_the_model_in_it_and_keeps_float32_parameters():
    types = set()

    def watch(x):
        types.add(x.dtype.name)
        return x

    model = nn.Sequential([nn.Dense(8), watch, nn.Dense(2)])
    options = {"plan": PLAN, "optimizer": SGD(0.05)}
    exact = dpshift.train(jax.random.key(0), model, DATA, **options).outputs(X)
    assert types == {"float32"}
    rough = dpshift.train(jax.random.key(0), model, DATA, precision="bfloat16", **options)
    assert "bfloat16" in types
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rough.variables)} == {"float32"}
    assert 0 < np.abs(rough.outputs(X) - exact).max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": grid(1) * 2}, "same key"),
        ({"runs": []}, "StackedRun"),
        ({"runs": [PLAN]}, "StackedRun"),
        ({"optimizer": lambda rate: SGD(rate)}, "by name"),
        ({"optimizer": lambda learning_rate: SGD(float(learning_rate))}, "traced"),
        ({"stack_size": 0}, "stack_size"),
        ({"precision": "float16"}, "bfloat16"),
        ({"devices": 2}, "jax.devices"),
    ],
)
def test_bad_arguments_are_named(options, message):
    options = {"runs": grid(2), "optimizer": SGD} | options
    with pytest.raises(DpshiftError, match=message):
        dpshift.train_stacked(model=nn.Dense(2), data=DATA, **options)


@pytest.mark.parametrize("batch_size", [16, 64, 1024, 50_000])
@pytest.mark.parametrize("gibibytes", [8, 80])
def test_an_accelerator_s_stack_fits_its_memory_and_pads_little(batch_size, gibibytes, monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": gibibytes * 2**30}

    monkeypatch.setenv("DPSHIFT_TUNE_FOR", "accelerator")
    monkeypatch.setattr(jax, "local_devices", lambda: [Device()])
    cost = sizing.Footprint(example=6 * 10**6, params=2_200_000, has_convolution=True)
    width = sizing.stack_width(cost, batch_size, 315)
    chunk = sizing.chunk_size(cost, batch_size, 100_000, width=width)
    assert width * chunk * cost.example < gibibytes * 2**30 / 2
    assert width * batch_size > 200
    draws = np.random.default_rng(0).binomial(100_000, batch_size / 100_000, (500, width))
    computed = np.ceil(draws.max(axis=1) / chunk).mean() * chunk
    assert computed < batch_size + max(4.5 * math.sqrt(batch_size), batch_size / 100)


@pytest.mark.parametrize(
    ("model", "clip_norm", "has_python_loop"),
    [(GreyCNN(), 1, False), (GreyCNN(), math.inf, True), (CifarCNN(), 1, True)],
)
def test_a_cpu_keeps_xla_s_convolutions_out_of_compiled_loops(model, clip_norm, has_python_loop):
    plan = Plan(num_examples=4, batch_size=1, steps=1, noise_multiplier=0, clip_norm=clip_norm)
    problem = Problem.of(model, (np.zeros((4, 28, 28, 1), np.uint8), np.zeros(4, int)))
    run = StackedRun(jax.random.key(0), plan)
    kernel = loop.build_kernel(problem, optimizers.Constant(SGD(0.1)), run, 1)
    assert kernel.has_python_loop == has_python_loop
