"""The reference for clipping: a plain loop over examples, summed in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import dpshift

SIZE = 4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def tokens(*shape, high=6):
    return np.random.default_rng(0).integers(high, size=shape).astype(np.int32)


def weights(shapes):
    return {name: normal(*shape, seed=i + 1) / 2 for i, (name, shape) in enumerate(shapes.items())}


def bent(y):
    """A loss whose gradient differs at every output."""
    return jnp.sin(y.astype(jnp.float32) + jnp.arange(y.size).reshape(y.shape)).sum()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def looped(loss, params, batch):
    """Each example's flat gradient."""
    grad = jax.jit(lambda x: ravel_pytree(jax.grad(loss)(params, x))[0])
    return np.array([grad(x) for x in batch], np.float64)


def check_against_loop(loss, params, batch, tolerance=1e-4, methods=("auto",)):
    grads = looped(loss, params, batch)
    lengths = np.linalg.norm(grads, axis=1)
    clip = float(np.median(lengths))  # clips some examples and not others
    expected = np.minimum(1, clip / lengths) @ grads
    for method in methods:
        clipped = functools.partial(dpshift.clipped_grad_sum, loss, clip_norm=clip, method=method)
        total, info = jax.jit(clipped)(params, batch)
        assert jax.tree.map(jnp.shape, total) == jax.tree.map(jnp.shape, params)
        assert np.linalg.norm(flat(total) - expected) < tolerance * np.linalg.norm(expected)
        np.testing.assert_allclose(info.norms, lengths, rtol=tolerance)


def contributions(loss, params, batch, clip=1e-3):
    """The norm of what each example really adds to the sum, over the clip norm."""
    alone = jax.jit(lambda p, x: dpshift.clipped_grad_sum(loss, p, x, clip_norm=clip)[0])
    count = len(jax.tree.leaves(batch)[0])
    examples = [jax.tree.map(lambda x, i=i: x[i : i + 1], batch) for i in range(count)]
    return np.array([np.linalg.norm(flat(alone(params, x))) for x in examples]) / clip
