"""ResNet-18 with GroupNorm, which keeps examples apart where BatchNorm would mix them."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.models.cnn import Dense, require_images

_INIT = nn.initializers.variance_scaling(2, "fan_out", "normal")
_Norm = functools.partial(nn.GroupNorm, num_groups=32, epsilon=1e-5, use_fast_variance=False)


def _bordered(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)))


def padding_for(x: jax.Array, side: int, *, is_forward_only: bool) -> tuple[jax.Array, Any]:
    """The input and padding of a convolution that keeps the size of its images."""
    if is_forward_only and min(x.shape[1:3]) < side:
        # XLA's CPU convolution is several times slower where the kernel exceeds the image.
        return jax.lax.optimization_barrier(_bordered(x, side // 2)), "VALID"
    return x, [(side // 2, side // 2)] * 2


def stem_pool(x: jax.Array) -> jax.Array:
    """3x3 maxima at stride 2, of values that are not negative."""
    x = _bordered(x, 1)
    for axis in (1, 2):
        end = x.shape[axis] - 2
        windows = [jax.lax.slice_in_dim(x, start, end + start, 2, axis) for start in range(3)]
        x = functools.reduce(jnp.maximum, windows)
    return x


class ResNet18(nn.Module):
    """The ImageNet layout, for any size and channels. `train` changes its speed, not its output."""

    num_classes: int = 1000

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = True) -> jax.Array:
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
