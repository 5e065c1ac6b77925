"""The end-to-end CNNs of Tramer and Boneh (2021), with tanh activations for DP-SGD."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.checks import DpshiftError

# PyTorch's default, which the published learning rates assume.
_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_Conv = functools.partial(nn.Conv, kernel_init=_INIT)
Dense = functools.partial(nn.Dense, kernel_init=_INIT)


class CifarCNN(nn.Module):
    """Tramer and Boneh's CNN for CIFAR-10: six 3x3 convolutions and two dense layers.

    It has 550,570 parameters on CIFAR-10, and takes any images of at least 8x8 pixels.

    Args:
      num_classes: the number of logits for each image.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.CifarCNN(10), jnp.zeros((2, 32, 32, 3))
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
      >>> logits.shape
      (2, 10)
    """

    num_classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns (n, num_classes) logits for (n, height, width, channels) images in [0, 1]."""
        require_images("cifar_cnn", x, 8)
        x = (x - 0.45) / 0.225  # typical of photographs; not read from the data
        for channels in (32, 64, 128):
            x = jnp.tanh(_Conv(channels, (3, 3))(x))
            # tanh is increasing, so pooling first gives the same result for a quarter of the work.
            x = jnp.tanh(_pool_by_two(_Conv(channels, (3, 3))(x)))
        x = jnp.tanh(Dense(128)(x.reshape(len(x), -1)))
        return Dense(self.num_classes)(x)


class GreyCNN(nn.Module):
    """Tramer and Boneh's CNN for MNIST: two strided convolutions and two dense layers.

    It has 26,010 parameters on MNIST, and takes any images of at least 16x16 pixels.

    Args:
      num_classes: the number of logits for each image.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.GreyCNN(10), jnp.zeros((2, 28, 28, 1))
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
      >>> logits.shape
      (2, 10)
    """

    num_classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns (n, num_classes) logits for (n, height, width, channels) images in [0, 1]."""
        require_images("grey_cnn", x, 16)
        x = _pool_overlapping(jnp.tanh(_Conv(16, (8, 8), strides=2, padding=2)(x)))
        x = _pool_overlapping(jnp.tanh(_Conv(32, (4, 4), strides=2, padding="VALID")(x)))
        x = jnp.tanh(Dense(32)(x.reshape(len(x), -1)))
        return Dense(self.num_classes)(x)


def require_images(name: str, x: jax.Array, side: int) -> None:
    """Raises an error for the model `name` unless `x` is NHWC and at least `side` pixels a side."""
    if x.ndim != 4 or min(x.shape[1:3]) < side:
        raise DpshiftError(
            f"{name} needs images of at least {side}x{side} pixels, not inputs of shape "
            f"{x.shape[1:]}; use the logistic model"
        )


# Both pools avoid `nn.max_pool`, whose backward pass is a slow scatter on a CPU.
def _pool_by_two(x: jax.Array) -> jax.Array:
    """Max pooling over 2x2 windows at stride 2."""
    n, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _window_max(x.reshape(n, height // 2, 2, width // 2, 2, channels))


def _pool_overlapping(x: jax.Array) -> jax.Array:
    """Max pooling over 2x2 windows at stride 1."""
    x = jnp.maximum(x[:, 1:], x[:, :-1])
    return jnp.maximum(x[:, :, 1:], x[:, :, :-1])


def _corners(windows: jax.Array) -> list[jax.Array]:
    return [windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]


@jax.custom_jvp
def _window_max(windows: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _corners(windows))


@_window_max.defjvp
def _first_max_gets_the_gradient(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    largest = _window_max(*primals)
    a, b, c, _ = (corner == largest for corner in _corners(*primals))
    first = jnp.where(a, 0, jnp.where(b, 1, jnp.where(c, 2, 3)))
    is_first = first[:, :, None, :, None] == jnp.arange(4).reshape(2, 1, 2, 1)
    return largest, jnp.where(is_first, tangents[0], 0).sum(axis=(2, 4))
