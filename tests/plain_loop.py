"""The reference for clipping: a plain loop over examples, summed in float64."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift import hardware

SIZE = 4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def tokens(*shape, high=6):
    return np.random.default_rng(0).integers(high, size=shape).astype(np.int32)


def weights(shapes):
    return {name: normal(*shape, seed=i + 1) / 2 for i, (name, shape) in enumerate(shapes.items())}


def random_params(module, x):
    """A linen module's variables, of about the usual scale, without compiling its initialisers."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), x))
    drawn = [
        normal(*leaf.shape, seed=i + 1) / math.sqrt(math.prod(leaf.shape[:-1]) + 3)
        for i, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, drawn)


def bent(y):
    """A loss whose gradient differs at every output."""
    phases = np.arange(y.size, dtype=np.float32).reshape(y.shape)
    return jnp.sin(y.astype(jnp.float32) + phases).sum()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def looped(loss, params, batch):
    """Each example's flat gradient."""
    grad = jax.jit(jax.grad(loss))
    return np.array([flat(grad(params, x)) for x in np.asarray(batch)])


def check_against_loop(loss, params, batch, tolerance=1e-4, method="auto", grads=None):
    """Compares the clipped sum and the norms with the loop's, whose `grads` may be given."""
    grads = looped(loss, params, batch) if grads is None else grads
    lengths = np.linalg.norm(grads, axis=1)
    clip = float(np.median(lengths))  # clips some examples and not others
    expected = np.minimum(1, clip / lengths) @ grads
    clipped = functools.partial(dpshift.clipped_grad_sum, loss, method=method)
    total, info = jax.jit(clipped)(params, batch, clip_norm=clip)
    assert jax.tree.map(jnp.shape, total) == jax.tree.map(jnp.shape, params)
    assert np.linalg.norm(flat(total) - expected) < tolerance * np.linalg.norm(expected)
    np.testing.assert_allclose(info.norms, lengths, rtol=tolerance)


def check_each_device_kind(loss, params, batch, routes=None):
    """Checks a CPU's code and an accelerator's against one loop, and returns its gradients."""
    grads = looped(loss, params, batch)
    for kind, precision, tolerance in (("cpu", "highest", 1e-4), ("accelerator", "default", 5e-3)):
        with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision(precision):
            patch.setenv(hardware.VARIABLE, kind)
            if routes:
                assert list(dpshift.clipping_routes(loss, params, batch).values()) == routes, kind
            check_against_loop(loss, params, batch, tolerance, grads=grads)
    return grads


def contributions(loss, params, batch, clip=1e-3):
    """The norm of what each example really adds to the sum, over the clip norm."""
    alone = jax.jit(lambda p, x: dpshift.clipped_grad_sum(loss, p, x, clip_norm=clip)[0])
    batch = jax.device_get(batch)  # JAX would compile each slice
    count = len(jax.tree.leaves(batch)[0])
    examples = [jax.tree.map(lambda x, i=i: x[i : i + 1], batch) for i in range(count)]
    return np.array([np.linalg.norm(flat(alone(params, x))) for x in examples]) / clip
