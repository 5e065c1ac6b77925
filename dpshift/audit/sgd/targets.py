"""Each way of running DP-SGD, with its plan and what the accountant claims for that."""

import dataclasses
import functools

import jax
import numpy as np

from dpshift.audit.sgd import attacks, programs
from dpshift.audit.sgd.programs import Program
from dpshift.audit.target import AuditTarget, Claim, gaussian_target
from dpshift.privacy.plan import Plan

# Several steps, or a key could not be reused. A rate below 1, or the drawn size would be the
# expected one. A clip norm above 1, or noise that ignored it would be enough.
PLAN = Plan(num_examples=96, batch_size=8, steps=4, noise_multiplier=1.0, clip_norm=3.0)
_CHUNK, _CANARY_ROWS = 4, 12
_LARGE_DELTA = 0.01
# Added one by one, each share would be just over half the last digit of the others' sum.
_MANY_PERSONS, _MANY_ROWS, _MANY_RUNS, _MANY_CHUNK = 2048, 12_000, 32, 1
_stack = functools.partial(programs.stack, chunk_size=_CHUNK)


def _one_step(units: int = 2, unit: str | None = None) -> Plan:
    return dataclasses.replace(PLAN, num_examples=units, batch_size=units, steps=1, unit=unit)


def gaussian() -> AuditTarget:
    plan = _one_step()
    games = attacks.games(programs.private_step(plan), plan, np.arange(2))
    return gaussian_target(plan.guarantee(), *games)


def reused_key() -> AuditTarget:
    plan = _one_step()
    return gaussian_target(
        plan.guarantee(),
        attacks.two_runs("two runs of PrivateStep", programs.private_step(plan), plan),
        attacks.two_runs("two runs of train", _stack(plan), plan),
    )


def low_bits() -> AuditTarget:
    """The divisor is a power of two, which moves bits and changes none."""
    plan = _one_step()
    games = [
        attacks.low_bits(programs.private_step(plan), plan, is_double=is_double)
        for is_double in (False, True)
    ]
    return gaussian_target(plan.guarantee(), *games)


def many_rows() -> AuditTarget:
    plan = _one_step(_MANY_PERSONS, "person")
    owners = np.append(np.arange(_MANY_PERSONS - 1), np.full(_MANY_ROWS, _MANY_PERSONS - 1))
    program = programs.private_step(plan, block=_MANY_RUNS, chunk_size=_MANY_CHUNK)
    return gaussian_target(plan.guarantee(), attacks.many_rows(program, plan, owners))


def one_pass() -> AuditTarget:
    return _sampled(PLAN, programs.private_step(PLAN))


def chunked() -> AuditTarget:
    return _sampled(PLAN, programs.private_step(PLAN, chunk_size=_CHUNK))


def stacked() -> AuditTarget:
    return _sampled(PLAN, _stack(PLAN))


def streamed() -> AuditTarget:
    return _sampled(PLAN, _stack(PLAN, is_streamed=True))


def sharded() -> AuditTarget:
    first, second, *_ = jax.local_devices()
    return _sampled(PLAN, programs.private_step(PLAN, chunk_size=_CHUNK, devices=[first, second]))


def bfloat16() -> AuditTarget:
    return _sampled(PLAN, _stack(PLAN, precision="bfloat16"))


def balanced() -> AuditTarget:
    """The small group, with the first row and the last, is drawn at twice the overall rate."""
    small, large = PLAN.num_examples // 2, 3 * PLAN.num_examples // 2
    plan = dataclasses.replace(PLAN, num_examples=small + large, group_sizes=(large, small))
    groups = np.repeat([1, 0, 1], [small // 2, large, small // 2])
    return _sampled(plan, _stack(plan, groups=groups))


def counted() -> AuditTarget:
    """Balanced DP-SGD. The first row and the last are in the small group, which gets the most."""
    small, large = PLAN.num_examples // 4, 3 * PLAN.num_examples // 4
    # Counts at the usual price would be too noisy to tell groups of this size apart.
    plan = dataclasses.replace(PLAN, num_groups=2, balance=1.0, count_share=1.0)
    groups = np.repeat([1, 0, 1], [small // 2, large, small // 2])
    return _sampled(plan, _stack(plan, groups=groups))


def persons() -> AuditTarget:
    """The canary's rows are spread through the table, and fill three chunks or more."""
    plan, others = dataclasses.replace(PLAN, unit="person"), np.arange(1, PLAN.num_examples)
    owners = np.insert(others, np.linspace(0, len(others), _CANARY_ROWS).astype(int), 0)
    return _sampled(plan, _stack(plan), owners)


def _sampled(plan: Plan, program: Program, owners: np.ndarray | None = None) -> AuditTarget:
    owners = np.arange(plan.num_examples) if owners is None else owners
    second = dataclasses.replace(plan, delta=_LARGE_DELTA).guarantee()
    games = attacks.games(program, plan, owners)
    return AuditTarget(plan.guarantee(), Claim(second.epsilon, second.delta), games)
