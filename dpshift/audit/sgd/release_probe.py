"""An attack on the probe from which a release takes its defaults."""

import flax.linen as nn
import jax
import numpy as np

from dpshift.audit import transcript
from dpshift.audit.target import DELTA, EPSILON, AuditTarget, gaussian_target
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.plan import Plan
from dpshift.privacy.units import Units
from dpshift.release.probe import Probe
from dpshift.training.problem import Problem

_PERSONS, _CANARY_ROWS = 64, 16


def _loss(output: jax.Array, label: jax.Array) -> jax.Array:
    """It starts at 1, and its gradient stays 1, so the canary fills one bin of every histogram."""
    return output[0] + label


def target() -> AuditTarget:
    """The probe, given the whole budget, on persons of whom the canary has many rows."""
    probe = Probe(rate=1.0, mu=gaussian_mu(EPSILON, DELTA))
    model = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)

    def neighbour(has_canary: bool) -> tuple[Problem, Units]:
        persons = np.minimum(np.arange(_PERSONS - 1 + _CANARY_ROWS * has_canary), _PERSONS - 1)
        ones = np.ones(len(persons), np.float32)
        return Problem.of(model, (ones[:, None], ones), loss=_loss), Units(_PERSONS, persons)

    neighbours = {has_canary: neighbour(has_canary) for has_canary in (True, False)}

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        return np.array(probe.sizes(key, *neighbours[has_canary], None) or ())

    # The claim is that of a release whose steps, under so much noise, cost next to nothing.
    plan = Plan(
        num_examples=_PERSONS,
        batch_size=_PERSONS,
        steps=1,
        noise_multiplier=1e6,
        delta=DELTA,
        unit="person",
        spent_mu=probe.mu,
    )
    return gaussian_target(plan.guarantee(), transcript.game(fit))
