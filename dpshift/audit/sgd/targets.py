"""Each way of running DP-SGD, with its plan and what the accountant claims for that."""

import dataclasses
import functools

import jax
import numpy as np

from dpshift.audit.sgd import attacks, programs
from dpshift.audit.sgd.programs import Program
from dpshift.audit.target import Claim, Target, gaussian_target
from dpshift.privacy.plan import Plan

# Several steps, or a key could not be reused. A rate below 1, or the drawn size would be the
# expected one. A clip norm above 1, or noise that ignored it would be enough.
PLAN = Plan(num_examples=96, batch_size=8, steps=4, noise_multiplier=1.0, clip_norm=3.0)
_CHUNK, _CANARY_ROWS = 4, 12
_LARGE_DELTA = 0.01
_stack = functools.partial(programs.stack, chunk_size=_CHUNK)


def gaussian() -> Target:
    plan = dataclasses.replace(PLAN, num_examples=2, batch_size=2, steps=1)
    games = attacks.games(programs.private_step(plan), plan, np.arange(2))
    return gaussian_target(plan.guarantee(), *games)


def one_pass() -> Target:
    return _sampled(PLAN, programs.private_step(PLAN))


def chunked() -> Target:
    return _sampled(PLAN, programs.private_step(PLAN, chunk_size=_CHUNK))


def stacked() -> Target:
    return _sampled(PLAN, _stack(PLAN))


def streamed() -> Target:
    return _sampled(PLAN, _stack(PLAN, is_streamed=True))


def sharded() -> Target:
    first, second, *_ = jax.local_devices()
    return _sampled(PLAN, programs.private_step(PLAN, chunk_size=_CHUNK, devices=[first, second]))


def bfloat16() -> Target:
    return _sampled(PLAN, _stack(PLAN, precision="bfloat16"))


def balanced() -> Target:
    """The small group, with the first row and the last, is drawn at twice the overall rate."""
    small, large = PLAN.num_examples // 2, 3 * PLAN.num_examples // 2
    plan = dataclasses.replace(PLAN, num_examples=small + large, group_sizes=(large, small))
    groups = np.repeat([1, 0, 1], [small // 2, large, small // 2])
    return _sampled(plan, _stack(plan, groups=groups))


def persons() -> Target:
    """The canary's rows are spread through the table, and fill three chunks or more."""
    plan, others = dataclasses.replace(PLAN, unit="person"), np.arange(1, PLAN.num_examples)
    owners = np.insert(others, np.linspace(0, len(others), _CANARY_ROWS).astype(int), 0)
    return _sampled(plan, _stack(plan), owners)


def _sampled(plan: Plan, program: Program, owners: np.ndarray | None = None) -> Target:
    owners = np.arange(plan.num_examples) if owners is None else owners
    second = dataclasses.replace(plan, delta=_LARGE_DELTA).guarantee()
    games = attacks.games(program, plan, owners)
    return Target(plan.guarantee(), Claim(second.epsilon, second.delta), games)
