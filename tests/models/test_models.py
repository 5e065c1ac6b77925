import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpshift import DpshiftError
from dpshift.models import CifarCNN, GreyCNN, cnn


@pytest.mark.parametrize(
    ("model", "shape", "count"),
    [(CifarCNN(), (2, 32, 32, 3), 550_570), (GreyCNN(), (2, 28, 28, 1), 26_010)],
)
def test_published_parameter_counts(model, shape, count):
    logits, params = jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.zeros(shape))
    assert logits.shape == (2, 10)
    assert sum(p.size for p in jax.tree.leaves(params)) == count


def test_pools_equal_flax_s():
    x = jax.random.normal(jax.random.key(0), (2, 7, 6, 3))
    np.testing.assert_array_equal(cnn._pool_by_two(x), nn.max_pool(x, (2, 2), (2, 2)))
    np.testing.assert_array_equal(cnn._pool_overlapping(x), nn.max_pool(x, (2, 2)))


def test_the_pool_s_gradient_equals_flax_s_even_with_ties():
    x = jnp.round(jax.random.normal(jax.random.key(0), (2, 7, 6, 3)))
    ours = jax.grad(lambda x: jnp.sin(cnn._pool_by_two(x)).sum())(x)
    flax_s = jax.grad(lambda x: jnp.sin(nn.max_pool(x, (2, 2), (2, 2))).sum())(x)
    np.testing.assert_array_equal(ours, flax_s)


@pytest.mark.parametrize(("model", "side"), [(CifarCNN(), 8), (GreyCNN(), 16)])
def test_the_smallest_images_fit_and_smaller_ones_are_refused(model, side):
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, side, side, 1)))
    assert all(p.size for p in jax.tree.leaves(params))
    with pytest.raises(DpshiftError, match=f"at least {side}x{side}"):
        model.init(jax.random.key(0), jnp.zeros((1, side - 1, side, 1)))
