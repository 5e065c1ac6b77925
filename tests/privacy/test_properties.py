"""What must hold for any input: the clipping bound, and the accountant's order and safety."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dpshift
from dpshift.privacy import accounting

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
HOSTILE = st.floats(width=32) | st.sampled_from([1.0, -1.0, 255.0, 65504.0, 2.0**63, 2.0**-75])
# Each grid and each root is pessimistic by a little, and not by the same little.
SLACK = 2e-3

pytestmark = pytest.mark.default_compiler


def between(low, high):
    return st.floats(math.log(low), math.log(high)).map(lambda x: min(math.exp(x), high))


def every_layer(w, x):
    """The example sets both the inputs and the output gradients of each kind of layer."""
    inputs, pulls = x[:, :4], x[:, 4:]
    dense = inputs @ w["kernel"] + w["bias"]
    convolved = jax.lax.conv(inputs.T[None], w["filter"], (1,), "SAME")[0].T
    return jnp.sum((dense + convolved + w["table"][jnp.array([0, 2, 0])]) * pulls)


@functools.partial(jax.jit, static_argnames="method")
def contribution(x, clip_norm, method):
    shapes = {"kernel": (4, 4), "bias": (4,), "filter": (4, 4, 2), "table": (3, 4)}
    params = {name: jnp.ones(shape, x.dtype) for name, shape in shapes.items()}
    return dpshift.clipped_grad_sum(every_layer, params, x, clip_norm=clip_norm, method=method)[0]


@pytest.mark.parametrize("method", ["auto", "vmap"])
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=150)
@given(
    x=arrays.arrays(np.float32, (1, 3, 8), elements=HOSTILE | st.floats(-8, 8, width=32)),
    clip_norm=between(1e-6, 1e6),
)
def test_no_example_exceeds_the_clip_norm(dtype, method, x, clip_norm):
    with np.errstate(over="ignore"):
        total = contribution(x.astype(dtype), clip_norm, method)
    norm = math.hypot(*np.concatenate([np.ravel(leaf) for leaf in total.values()]).tolist())
    assert norm <= clip_norm * (1 + 1e-5)


def epsilon(sigma, rate, steps, delta):
    return dpshift.epsilon(noise_multiplier=sigma, sampling_rate=rate, steps=steps, delta=delta)


@settings(max_examples=12)
@given(
    between(1e-4, 1e3),
    between(1e-5, 1),
    between(1, 10**6).map(int),
    between(1e-10, 1e-3),
    between(1.1, 10),
)
def test_epsilon_rises_with_all_that_costs_privacy(sigma, rate, steps, delta, factor):
    least = epsilon(sigma, rate, steps, delta) * (1 - SLACK)
    assert 0 <= least <= accounting.gaussian_epsilon(math.sqrt(steps) / sigma, delta)
    assert least <= epsilon(sigma / factor, rate, steps, delta)
    assert least <= epsilon(sigma, min(rate * factor, 1), steps, delta)
    assert least <= epsilon(sigma, rate, math.ceil(steps * factor), delta)
    assert least <= epsilon(sigma, rate, steps, delta / factor)


@settings(max_examples=6)
@given(between(0.01, 1000), between(1e-4, 1), between(1, 10**5).map(int), between(1e-10, 1e-4))
def test_calibrated_noise_meets_its_target(target, rate, steps, delta):
    sigma = dpshift.calibrate_noise(epsilon=target, delta=delta, sampling_rate=rate, steps=steps)
    assert epsilon(sigma, rate, steps, delta) <= target


@given(between(1e-3, 1e4), between(1e-12, 0.1))
def test_a_gaussian_budget_meets_its_target(target, delta):
    mu = accounting.gaussian_mu(target, delta)
    assert accounting.gaussian_epsilon(mu, delta) == pytest.approx(target, rel=1e-6)
    tails = [math.erfc((target / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1)]
    if target < 300:  # beyond that the second tail underflows
        assert tails[0] - math.exp(target) * tails[1] <= delta
