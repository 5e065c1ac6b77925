"""ResNet-18 with GroupNorm, which keeps examples apart where BatchNorm would mix them."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.models.cnn import Dense, require_images

_INIT = nn.initializers.variance_scaling(2, "fan_out", "normal")
_Norm = functools.partial(nn.GroupNorm, num_groups=32, epsilon=1e-5, use_fast_variance=False)


class ResNet18(nn.Module):
    """ResNet-18 in its ImageNet layout, with GroupNorm, for images of any size and channels.

    Args:
      num_classes: the number of logits for each image.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.ResNet18(5), jnp.zeros((2, 32, 32, 3))
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
      >>> logits.shape
      (2, 5)
    """

    num_classes: int = 1000

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
        """Returns (n, num_classes) logits for (n, height, width, channels) images.

        `train=False` picks convolutions that are faster without a backward pass. The logits are the
        same either way.
        """

        def layer(x: jax.Array, channels: int, side: int, stride: int = 1) -> jax.Array:
            x, padding = padding_for(x, side, is_forward_only=not train)
            conv = nn.Conv(
                channels, (side, side), stride, padding, use_bias=False, kernel_init=_INIT
            )
            return _Norm()(conv(x))

        require_images("resnet18", x, 1)
        x = stem_pool(nn.relu(layer(x, 64, 7, 2)))
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = channels // x.shape[-1]
            y = layer(nn.relu(layer(x, channels, 3, stride)), channels, 3)
            x = nn.relu(y + (x if stride == 1 else layer(x[:, ::2, ::2], channels, 1)))
        return Dense(self.num_classes)(x.mean(axis=(1, 2)))


def padding_for(x: jax.Array, side: int, *, is_forward_only: bool) -> tuple[jax.Array, Any]:
    """Returns the input and the padding for a "same" convolution with a kernel of this `side`.

    If `is_forward_only`, images smaller than the kernel come back already padded.
    """
    if is_forward_only and min(x.shape[1:3]) < side:
        # XLA's CPU convolution is several times slower where the kernel exceeds the image.
        return jax.lax.optimization_barrier(_zero_padded(x, side // 2)), "VALID"
    return x, [(side // 2, side // 2)] * 2


def stem_pool(x: jax.Array) -> jax.Array:
    """Max pooling over 3x3 windows at stride 2. It pads with zeros, so `x` must not be negative."""
    x = _zero_padded(x, 1)
    for axis in (1, 2):
        end = x.shape[axis] - 2
        windows = [jax.lax.slice_in_dim(x, start, end + start, 2, axis) for start in range(3)]
        x = functools.reduce(jnp.maximum, windows)
    return x


def _zero_padded(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)))
