import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpshift import DpshiftError, clipped_grad_sum, clipping_routes
from dpshift.models import CifarCNN, GreyCNN, ResNet18, WideResNet, cnn, resnet
from plain_loop import check_against_loop, normal


@pytest.mark.parametrize(
    ("model", "shape", "count"),
    [
        (CifarCNN(), (2, 32, 32, 3), 550_570),
        (GreyCNN(), (2, 28, 28, 1), 26_010),
        (WideResNet(), (2, 32, 32, 3), 2_753_818),
    ],
)
def test_published_parameter_counts(model, shape, count):
    logits, params = jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.zeros(shape))
    assert logits.shape == (2, 10)
    assert sum(p.size for p in jax.tree.leaves(params)) == count


def test_pools_equal_flax_s():
    x = normal(2, 7, 6, 3)
    np.testing.assert_array_equal(cnn._pool_by_two(x), nn.max_pool(x, (2, 2), (2, 2)))
    np.testing.assert_array_equal(cnn._pool_overlapping(x), nn.max_pool(x, (2, 2)))


def test_the_pool_s_gradient_equals_flax_s_even_with_ties():
    x = normal(2, 7, 6, 3).round()
    ours = jax.jit(jax.grad(lambda x: jnp.sin(cnn._pool_by_two(x)).sum()))(x)
    flax_s = jax.jit(jax.grad(lambda x: jnp.sin(nn.max_pool(x, (2, 2), (2, 2))).sum()))(x)
    np.testing.assert_array_equal(ours, flax_s)


@pytest.mark.parametrize(("model", "side"), [(CifarCNN(), 8), (GreyCNN(), 16)])
def test_the_smallest_images_fit_and_smaller_ones_are_refused(model, side):
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, side, side, 1)))
    assert all(p.size for p in jax.tree.leaves(params))
    with pytest.raises(DpshiftError, match=f"at least {side}x{side}"):
        model.init(jax.random.key(0), jnp.zeros((1, side - 1, side, 1)))


def test_resnet18_has_the_published_size_and_torch_s_pool():
    params = jax.eval_shape(ResNet18().init, jax.random.key(0), jnp.zeros((1, 224, 224, 3)))
    assert sum(p.size for p in jax.tree.leaves(params)) == 11_689_512
    x = np.abs(normal(2, 7, 6, 3))
    np.testing.assert_array_equal(resnet.stem_pool(x), nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2))


def random_params(model, x):
    """Drawn by NumPy, since a model's own initialisers take seconds to compile."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda p: rng.standard_normal(p.shape, np.float32) / 10, shapes)


def test_resnet18_clips_in_one_pass_as_its_own_gradient_would():
    model, x = ResNet18(3), normal(1, 40, 40, 2)
    params = random_params(model, x)

    @functools.partial(jax.jit, static_argnames="train")  # so that Flax traces each form once
    def loss(params, image, train=True):
        return jnp.sum(model.apply(params, image[None], train=train) ** 2)

    routes = clipping_routes(loss, params, x)
    kernels = [route for path, route in routes.items() if path.endswith("kernel")]
    assert sorted(kernels) == ["convolution"] * 20 + ["dense"]
    total, _ = jax.jit(lambda p: clipped_grad_sum(loss, p, x, clip_norm=1e-3))(params)
    grads = jax.jit(jax.grad(lambda p: loss(p, x[0], train=False)))(params)
    ours, plain = ([np.asarray(leaf) for leaf in jax.tree.leaves(tree)] for tree in (total, grads))
    length = math.hypot(*map(np.linalg.norm, plain))
    errors = (np.linalg.norm(a / 1e-3 - b / length) for a, b in zip(ours, plain, strict=True))
    assert math.hypot(*errors) < 1e-3


@pytest.fixture(scope="module")
def wide():
    model, x = WideResNet(3, blocks=1, width=1), normal(3, 16, 16, 2)
    return model, random_params(model, x), x


def test_the_wide_resnet_ignores_its_kernels_offset_and_scale(wide):
    model, params, x = wide
    moved = jax.tree.map(lambda p: 3 * p + 1 if p.ndim == 4 else p, params)
    apply = jax.jit(model.apply)
    np.testing.assert_allclose(apply(moved, x), apply(params, x), rtol=1e-4, atol=1e-5)


def test_the_wide_resnet_clips_in_one_pass(wide, tolerance):
    model, params, x = wide

    @jax.jit  # so that Flax traces the model once
    def loss(params, image):
        return jnp.sum(model.apply(params, image[None]) ** 2)

    routes = clipping_routes(loss, params, x)
    kernels = [route for path, route in routes.items() if path.endswith("kernel")]
    assert sorted(kernels) == ["convolution"] * 10 + ["dense"]
    check_against_loop(loss, params, x, tolerance)
