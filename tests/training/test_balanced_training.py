"""Balanced DP-SGD through `train`: what each group really adds, and what a run keeps."""

import dataclasses
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError, Plan, StackedRun
from dpshift.privacy import balancing
from dpshift.training import loop, optimizers
from dpshift.training.problem import Problem

GROUPS = np.repeat([0, 1, 2], [64, 16, 4])
ROWS = len(GROUPS)
PLAN = Plan(
    num_examples=ROWS, batch_size=42, steps=400, noise_multiplier=0.0, clip_norm=3.0, num_groups=3
)
# Its state is the last noisy mean gradient.
KEEP = optax.GradientTransformation(
    lambda p: p, lambda g, *_: (jax.tree.map(lambda x: 0 * x, g), g)
)


class OwnWeight(nn.Module):
    """With a one-hot input for each row, a gradient shows what each row added."""

    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", nn.initializers.ones, (ROWS, 1))


def steep(output, label):
    return label * output[0]


def steps_of(plan, units=None):
    """The noisy counts, and each step's (rows,) gradient and (2 * groups,) errors, as sums."""
    data = np.eye(ROWS, dtype=np.float32), np.full(ROWS, 1000.0, np.float32)
    problem = Problem.of(OwnWeight(), data, loss=steep, groups=GROUPS, units=units)
    run = StackedRun(jax.random.key(0), plan)
    kernel = loop.build_kernel(problem, optimizers.Constant(KEEP), run, 1, chunk_size=16)
    stack, data = loop.start(problem, kernel, run), loop.place_data(problem)
    counts, sums, totals = np.array(stack.hyper.groups.counts), [], [np.zeros(6)]
    for _ in range(plan.steps):
        stack = loop.advance(kernel, stack, data, 1)
        sums.append(np.array(jax.tree.leaves(stack.state.opt_state)[0])[:, 0] * plan.batch_size)
        totals.append(np.array(stack.state.totals)[3:])
    return counts, np.array(sums), np.diff(totals, axis=0)


def test_each_group_is_drawn_at_its_own_rate_and_adds_its_own_clip_norm():
    counts, sums, errors = steps_of(dataclasses.replace(PLAN, balance=1.0))
    assert counts.tolist() == [64, 16, 4]
    for group, factor in enumerate([0.25, 0.5, 1]):
        own = sums[:, group == GROUPS]
        assert np.mean(own > 0) == pytest.approx(0.5 * factor, rel=0.06)
        np.testing.assert_allclose(own[own > 0], 3 * factor, rtol=1e-4)
        each = 3 * np.sqrt(PLAN.error_share)  # every row is wholly wrong
        np.testing.assert_allclose(errors[:, group], each * np.sum(own > 0, axis=1), atol=0.01)
    assert not errors[:, 3:].any()


def test_the_noise_covers_a_row_s_gradient_and_error_together():
    plan = dataclasses.replace(PLAN, noise_multiplier=1000.0, error_share=1.0)
    _, sums, errors = steps_of(plan)
    assert sums.std() == pytest.approx(1000 * np.hypot(3, 3), rel=0.02)
    assert errors.std() == pytest.approx(1000 * np.hypot(3, 3), rel=0.05)


def test_a_person_in_all_groups_stays_within_the_plan_s_rate_and_clip_norm():
    units = np.arange(ROWS)
    units[[64, 80]] = 0
    plan = dataclasses.replace(PLAN, num_examples=82, batch_size=41, unit="person", balance=1.0)
    counts, sums, errors = steps_of(plan, units)
    assert counts == pytest.approx([63 + 1 / 3, 15 + 1 / 3, 3 + 1 / 3])
    own = sums[:, [0, 64, 80]]
    assert own.max(axis=0) == pytest.approx(np.sqrt(counts[2] / counts), rel=1e-4)  # of 3 / 3
    assert own.any(axis=1).mean() == pytest.approx(0.5, abs=0.06)
    assert np.all(own[own.any(axis=1), 2] > 0)  # so the groups' chances do not add up
    drawn = (sums > 0) @ np.where(units == 0, 1 / 3, 1)
    np.testing.assert_allclose(errors.sum(axis=1), plan.error_norm * drawn, atol=0.01)


X = np.random.default_rng(0).normal(size=(ROWS, 2)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int) ^ (GROUPS == 1)  # the second group contradicts the others
NOISY = dataclasses.replace(PLAN, steps=12, noise_multiplier=0.3)
MODEL, SGD, KEY = dpshift.models.LogisticRegression(2), optax.sgd(1.0), jax.random.key(3)

# It suits every group but the second.
START = {"params": {"Dense_0": {"kernel": np.float32([[-1, 1], [0, 0]]), "bias": np.zeros(2, "f")}}}


class CrashError(Exception):
    pass


def train(key=KEY, plan=NOISY, groups=GROUPS, **options):
    return dpshift.train(
        key, MODEL, (X, Y), plan=plan, optimizer=SGD, groups=groups, variables=START, **options
    )


def crash(done):
    if done == 8:
        raise CrashError


def test_the_counts_have_the_noise_that_is_accounted_and_no_two_runs_share_it():
    plan = dataclasses.replace(NOISY, num_groups=1000)
    problem, run = Problem.of(MODEL, (X, Y), groups=GROUPS), StackedRun(dpshift.secret_key(), plan)
    kernel = loop.build_kernel(problem, optimizers.Constant(SGD), run, 1)
    one, other = (np.array(loop.start(problem, kernel, run).hyper.groups.counts) for _ in range(2))
    assert one[3:].std() == pytest.approx(0.3 / (0.5 * np.sqrt(12 * 0.05)), rel=0.12)
    assert one[:3] == pytest.approx([64, 16, 4], abs=5)
    assert abs(np.corrcoef(one[3:], other[3:])[0, 1]) < 0.2


def test_the_hard_group_gains_weight_alone_and_in_a_stack():
    fixed = dataclasses.replace(NOISY, error_share=0.0)
    runs = [StackedRun(jax.random.key(4), fixed), StackedRun(KEY, NOISY)]
    still, moved = dpshift.train_stacked(
        runs, MODEL, (X, Y), optimizer=SGD, groups=GROUPS, variables=START
    )
    for group in still.groups:
        assert group.clip_norm / 3 == pytest.approx(group.sampling_rate / 0.5)
    easy, hard, _ = (group.clip_norm / group.sampling_rate for group in moved.groups)
    assert hard > 1.5 * easy
    assert moved.guarantee.epsilon == np.inf  # seeded
    alone = train()
    np.testing.assert_allclose(alone.groups, moved.groups, rtol=1e-3)
    np.testing.assert_allclose(alone.outputs(X), moved.outputs(X), atol=1e-3)


def test_a_stored_run_goes_on_with_its_counts_and_weights(tmp_path, monkeypatch):
    whole, real = train(), balancing.noisy_counts
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")
    with pytest.raises(CrashError):
        train(checkpoint=tmp_path / "run.npz", on_step=crash)
    shutil.copy(Path(__file__).with_name("checkpoint-v3.npz"), tmp_path)
    monkeypatch.setattr(balancing, "noisy_counts", lambda *given: real(*given)[::-1])
    for name in ("run.npz", "checkpoint-v3.npz"):
        steps = []
        resumed = train(checkpoint=tmp_path / name, on_step=steps.append)
        assert steps == list(range(7, 13))
        np.testing.assert_allclose(resumed.groups, whole.groups, rtol=1e-3)
        np.testing.assert_allclose(resumed.outputs(X), whole.outputs(X), atol=1e-3)


def test_what_cannot_run_a_balanced_plan_says_so():
    for call, message in (
        (lambda: train(groups=None), "go together"),
        (lambda: train(groups=GROUPS + 1), "the plan has 3 groups"),
        (lambda: train(group_step_size=0.1), "GroupDRO needs group_sizes"),
        (lambda: dpshift.PrivateStep(steep, SGD, NOISY), "PrivateStep keeps no counts"),
        (lambda: NOISY.sample(KEY, GROUPS), "sample keeps no counts"),
    ):
        with pytest.raises(DpshiftError, match=message):
            call()
