"""ResNet-18 with GroupNorm, which keeps examples apart where BatchNorm would mix them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.models.cnn import Dense, require_images

_Conv = functools.partial(
    nn.Conv,
    padding="VALID",
    use_bias=False,
    kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"),
)
_Norm = functools.partial(nn.GroupNorm, num_groups=32, epsilon=1e-5, use_fast_variance=False)


def bordered(x: jax.Array, width: int = 1) -> jax.Array:
    """Zeros around each image."""
    padded = jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)))
    # XLA moves padding into a convolution, which is slow on a CPU if the kernel exceeds the image.
    is_small = min(x.shape[1:3]) <= 2 * width
    return jax.lax.optimization_barrier(padded) if is_small else padded


def stem_pool(x: jax.Array) -> jax.Array:
    """3x3 maxima at stride 2, of values that are not negative."""
    x = bordered(x)
    for axis in (1, 2):
        end = x.shape[axis] - 2
        windows = [jax.lax.slice_in_dim(x, start, end + start, 2, axis) for start in range(3)]
        x = functools.reduce(jnp.maximum, windows)
    return x


class Block(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(_Norm()(_Conv(self.channels, (3, 3), self.stride)(bordered(x))))
        y = _Norm()(_Conv(self.channels, (3, 3))(bordered(y)))
        if self.stride > 1:
            x = _Norm()(_Conv(self.channels, (1, 1))(x[:, :: self.stride, :: self.stride]))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """The ImageNet layout, for images of any size and any number of channels."""

    num_classes: int = 1000

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        require_images("resnet18", x, 1)
        x = stem_pool(nn.relu(_Norm()(_Conv(64, (7, 7), 2)(bordered(x, 3)))))
        for channels in (64, 128, 256, 512):
            x = Block(channels, 1)(Block(channels, 1 if channels == 64 else 2)(x))
        return Dense(self.num_classes)(x.mean(axis=(1, 2)))
