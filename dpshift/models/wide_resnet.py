"""The wide ResNet of De et al. (2022), with GroupNorm and standardised weights."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.checks import DpshiftError
from dpshift.models.cnn import require_images

_INIT = nn.initializers.lecun_normal()
_Norm = functools.partial(nn.GroupNorm, num_groups=16, epsilon=1e-5, use_fast_variance=False)


class StandardisedConv(nn.Module):
    """A convolution with weight standardisation, and a kernel of `side` x `side` pixels.

    Each filter is centred, and scaled so that its norm is a learned gain.
    """

    features: int
    side: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.side, self.side, x.shape[-1], self.features)
        kernel = self.param("kernel", _INIT, shape)
        gain = self.param("gain", nn.initializers.ones, shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, shape[-1:])
        kernel = kernel.reshape(math.prod(shape[:-1]), -1)
        kernel -= kernel.mean(axis=0)
        kernel *= gain * jax.lax.rsqrt(jnp.maximum(jnp.square(kernel).sum(axis=0), 1e-4))
        x, kernel = (part.astype(jnp.result_type(x, kernel)) for part in (x, kernel))
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        kernel = kernel.reshape(shape)
        return jax.lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout) + bias


class WideResNet(nn.Module):
    """The wide ResNet of De et al. (2022); the defaults give WRN-16-4.

    Args:
      num_classes: the number of logits for each image.
      blocks: the residual blocks in each of the three stages, so the depth is 6 * blocks + 4.
      width: the factor on the stages' 16, 32 and 64 channels.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.WideResNet(10, blocks=1, width=1), jnp.zeros((2, 32, 32, 3))
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
      >>> logits.shape
      (2, 10)
    """

    num_classes: int = 10
    blocks: int = 2
    width: int = 4

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns (n, num_classes) logits for (n, height, width, channels) images in [0, 1]."""

        def layer(x: jax.Array, channels: int, side: int = 3, stride: int = 1) -> jax.Array:
            return StandardisedConv(channels, side, stride)(_Norm()(nn.relu(x)))

        require_images("wrn16_4", x, 1)
        if min(self.blocks, self.width) < 1:
            raise DpshiftError("a wide ResNet needs blocks and a width of at least 1")
        x = StandardisedConv(16)((x - 0.47) / 0.25)  # CIFAR-10's published mean and deviation
        for stage, stride in enumerate((1, 2, 2)):
            channels = 16 * self.width * 2**stage
            x = layer(x, channels, 1, stride) + layer(layer(x, channels, 3, stride), channels)
            for _ in range(self.blocks - 1):
                x += layer(layer(x, channels), channels)
        return nn.Dense(self.num_classes)(_Norm()(nn.relu(x)).mean(axis=(1, 2)))
