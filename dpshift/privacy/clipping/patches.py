"""A convolution as a matrix product of its kernel with patches of its input (im2col).

That makes its per-example gradient that of a dense layer. A *tap* is one position in the kernel.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift import hardware
from dpshift.privacy.clipping.graph import Op
from dpshift.privacy.clipping.terms import prefers_gram

# XLA's own derivative beats going back through the patches, unless the convolution has so few
# positions that turning its kernel round is most of the work.
_FEW_POSITIONS = 32
# A slice for each tap is the fastest way to the patches, but each takes time to compile.
_FEW_TAPS = 16


def channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    """Returns the axis order (batch, *space, channels), for a spec (batch, channels, *space)."""
    return (spec[0], *spec[2:], spec[1])


def kernel_order(spec: Sequence[int]) -> tuple[int, ...]:
    """Returns the axis order (*window, inputs, outputs), for a spec (outputs, inputs, *window)."""
    return (*spec[2:], spec[1], spec[0])


def taps(op: Op) -> list[range]:
    """Returns, for each axis of the window, the range of taps that ever meet the image.

    On a small image the others see only padding, and have no effect and no gradient.
    """
    params = op.params
    image_spec, kernel_spec, output_spec = params["dimension_numbers"]
    spans = []
    for axis, (low, _) in enumerate(params["padding"]):
        extent = (op.input_shape(0)[image_spec[axis + 2]] - 1) * params["lhs_dilation"][axis]
        starts = np.arange(op.output_shape[output_spec[axis + 2]]) * params["window_strides"][axis]
        offsets = np.arange(op.input_shape(1)[kernel_spec[axis + 2]]) * params["rhs_dilation"][axis]
        places = starts[:, None] + offsets - low
        live = np.flatnonzero(((places >= 0) & (places <= extent)).any(axis=0)).tolist() or [0]
        spans.append(range(live[0], live[-1] + 1))
    return spans


def shifts_cotangents(op: Op) -> bool:
    """Whether the window's first axis is handled by shifting the cotangents, and not the images.

    A 3 by 3 kernel then needs three copies of each, instead of nine of the images. That pays for
    layers with many positions on an accelerator. A CPU needs whole patches for its forward pass.
    """
    if hardware.is_cpu() or len(spans := taps(op)) < 2 or not 1 < len(spans[0]) <= _FEW_TAPS:
        return False
    if op.params["window_strides"][0] != 1 or op.params["lhs_dilation"][0] != 1:
        return False
    outputs, inputs = (op.input_shape(1)[axis] for axis in op.params["dimension_numbers"][1][:2])
    fan_in = inputs * math.prod(map(len, spans[1:]))
    fan_out = outputs // op.params["feature_group_count"]
    positions = math.prod(op.output_shape) // outputs
    return fan_out < fan_in and not prefers_gram(positions, fan_in, fan_out * len(spans[0]))


def extract(op: Op, images: jax.Array) -> jax.Array:
    """Returns the patch that the kernel sees at each position: (batch, *steps, taps * channels)."""
    params = op.params
    image_spec, _, output_spec = params["dimension_numbers"]
    spread = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, gap - 1) for (low, high), gap in spread]
    x = images.transpose(channels_last(image_spec))
    strides, steps = np.array(params["window_strides"]), np.take(op.output_shape, output_spec[2:])
    offsets = [np.multiply(*pair) for pair in zip(taps(op), params["rhs_dilation"], strict=True)]
    if shifts_cotangents(op):
        padding[0], steps[0], offsets[0] = (0, 0, 0), x.shape[1], np.zeros(1, int)
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    sweeps = [
        _Sweep(a + 1, *own) for a, own in enumerate(zip(offsets, strides, steps, strict=True))
    ]
    if math.prod(map(len, offsets)) <= _FEW_TAPS and not all(s.tiles(x) for s in sweeps):
        return _by_slices(x, sweeps)
    return functools.reduce(_along, reversed(sweeps), x)


class _Sweep(NamedTuple):
    """How the kernel moves along one axis of the padded images."""

    axis: int
    offsets: np.ndarray
    stride: int
    steps: int

    def tiles(self, x: jax.Array) -> bool:
        """Whether the patches cover the axis exactly once, so that a reshape gives them."""
        is_whole = x.shape[self.axis] == self.steps * self.stride
        return is_whole and np.array_equal(self.offsets, range(self.stride))


def _along(x: jax.Array, sweep: _Sweep) -> jax.Array:
    """Moves one axis's taps in front of the channels."""
    axis, offsets, stride, steps = sweep
    if sweep.tiles(x):
        x = x.reshape(*x.shape[:axis], steps, stride, *x.shape[axis + 1 :])
    elif len(offsets) > _FEW_TAPS:
        x = jnp.take(x, jnp.arange(steps)[:, None] * stride + offsets, axis, mode="clip")
    else:
        return _by_slices(x, [sweep])
    x = jnp.moveaxis(x, axis + 1, -2)
    return x.reshape(*x.shape[:-2], -1)


def _by_slices(x: jax.Array, sweeps: Sequence[_Sweep]) -> jax.Array:
    axes = [sweep.axis for sweep in sweeps]
    start, strides, sizes = np.zeros(x.ndim, int), np.ones(x.ndim, int), np.array(x.shape)
    strides[axes], sizes[axes] = [s.stride for s in sweeps], [s.steps for s in sweeps]
    # Each phase of the stride is sliced once, so that the backward pass pads each only once.
    phase = functools.cache(lambda *first: lax.slice(x, first, x.shape, strides.tolist()))
    slices = []
    for offsets in itertools.product(*(sweep.offsets for sweep in sweeps)):
        start[axes] = offsets
        within, first = np.divmod(start, strides)
        slices.append(lax.slice(phase(*first), within.tolist(), (within + sizes).tolist()))
    return jnp.concatenate(slices, axis=-1)


def beside_patches(op: Op, cotangents: jax.Array) -> jax.Array:
    """Arranges the output's gradients to match `extract`'s patches. Leading axes are kept."""
    image_spec, _, output_spec = op.params["dimension_numbers"]
    leading = cotangents.ndim - len(output_spec)
    g = cotangents.transpose([*range(leading), *(leading + a for a in channels_last(output_spec))])
    if not shifts_cotangents(op):
        return g
    rows, shifts = op.input_shape(0)[image_spec[2]], []
    for tap in taps(op)[0]:
        padding = [(0, 0, 0)] * g.ndim
        low = tap * op.params["rhs_dilation"][0] - op.params["padding"][0][0]
        padding[leading + 1] = (low, rows - low - g.shape[leading + 1], 0)
        shifts.append(lax.pad(g, jnp.zeros((), g.dtype), padding))
    return jnp.concatenate(shifts, axis=-1)


def is_product(op: Op, *, backward: bool) -> bool:
    """Whether the forward or `backward` pass multiplies by patches, instead of convolving in XLA.

    On a CPU, a product is the faster forward pass, since the patches are needed anyway.
    """
    if not hardware.is_cpu() or op.params["feature_group_count"] > 1:
        return False
    space = op.params["dimension_numbers"][2][2:]
    return not backward or math.prod(op.output_shape[axis] for axis in space) <= _FEW_POSITIONS


def convolve(op: Op, images: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the op's output, and the patches that its per-example gradient needs."""
    patches = extract(op, images)
    if is_product(op, backward=True):
        return _product(op, kernel, patches), patches
    if is_product(op, backward=False):
        return _with_native_derivative(op, images, kernel, patches), patches
    return _native(op, images, kernel), patches


def _native(op: Op, images: jax.Array, kernel: jax.Array) -> jax.Array:
    return op(images, kernel)[0]


def _product(op: Op, kernel: jax.Array, patches: jax.Array) -> jax.Array:
    _, kernel_spec, output_spec = op.params["dimension_numbers"]
    live = tuple(slice(span.start, span.stop) for span in taps(op))
    matrix = kernel.transpose(kernel_order(kernel_spec))[live].reshape(patches.shape[-1], -1)
    options = {name: op.params[name] for name in ("precision", "preferred_element_type")}
    output = lax.dot_general(patches, matrix, (((patches.ndim - 1,), (0,)), ((), ())), **options)
    return output.transpose(np.argsort(channels_last(output_spec)).tolist())


def _with_native_derivative(
    op: Op, images: jax.Array, kernel: jax.Array, patches: jax.Array
) -> jax.Array:
    @jax.custom_jvp
    def product(images: jax.Array, kernel: jax.Array, patches: jax.Array) -> jax.Array:
        return _product(op, kernel, patches)

    @product.defjvp
    def derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        _, tangent = jax.jvp(functools.partial(_native, op), primals[:2], tangents[:2])
        return product(*primals), tangent

    return product(images, kernel, lax.stop_gradient(patches))
