"""A convolution of one example as a matrix product with its patches."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift.privacy.onepass import graph as graphs
from dpshift.privacy.onepass.graph import Op

# XLA's own derivative beats going back through the patches, unless the convolution has so few
# positions that turning its kernel round is most of the work.
_FEW_POSITIONS = 32


def channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    """The axis order (batch, *space, channels), from a spec of (batch, channels, *space)."""
    return (spec[0], *spec[2:], spec[1])


def kernel_order(spec: Sequence[int]) -> tuple[int, ...]:
    """The axis order (*window, inputs, outputs), from a spec of (outputs, inputs, *window)."""
    return (*spec[2:], spec[1], spec[0])


def taps(op: Op) -> list[range]:
    """Along each axis of the window, the span of the kernel that ever meets the image.

    On a small image the rest sees only padding, and has no effect and no gradient.
    """
    params = op.eqn.params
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


def extract(op: Op, images: jax.Array) -> jax.Array:
    """What the kernel sees at each step: (batch, *steps, taps * channels)."""
    params = op.eqn.params
    image_spec, _, output_spec = params["dimension_numbers"]
    spread = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in spread), (0, 0, 0)]
    x = lax.pad(images.transpose(channels_last(image_spec)), jnp.zeros((), images.dtype), padding)
    strides = np.array(params["window_strides"])
    steps = np.take(op.output_shape, output_spec[2:])

    # Each phase of the stride is cut out once, so that the way back spreads out each only once.
    @functools.cache
    def phase(*first: int) -> jax.Array:
        return lax.slice(x, (0, *first, 0), x.shape, (1, *strides, 1))

    slices = []
    for offset in np.array(list(itertools.product(*taps(op)))) * params["rhs_dilation"]:
        start, first = np.divmod(offset, strides)
        slices.append(
            lax.slice(phase(*first), (0, *start, 0), (len(x), *(start + steps), x.shape[-1]))
        )
    return jnp.concatenate(slices, axis=-1)


def is_product(op: Op, *, backward: bool) -> bool:
    """Whether a pass is a product with the patches, and no convolution of XLA's.

    On a CPU, patches that are needed anyway make a product the faster way forward.
    """
    if jax.default_backend() != "cpu" or op.eqn.params["feature_group_count"] > 1:
        return False
    space = op.eqn.params["dimension_numbers"][2][2:]
    return not backward or math.prod(op.output_shape[axis] for axis in space) <= _FEW_POSITIONS


def convolve(op: Op, images: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The op's output, and the patches that its per-example gradient needs."""
    patches = extract(op, images)
    if is_product(op, backward=True):
        return _product(op, kernel, patches), patches
    if is_product(op, backward=False):
        return _with_native_derivative(op, images, kernel, patches), patches
    return _native(op, images, kernel), patches


def _native(op: Op, images: jax.Array, kernel: jax.Array) -> jax.Array:
    return graphs.apply(op, images, kernel)[0]


def _product(op: Op, kernel: jax.Array, patches: jax.Array) -> jax.Array:
    _, kernel_spec, output_spec = op.eqn.params["dimension_numbers"]
    live = tuple(slice(span.start, span.stop) for span in taps(op))
    matrix = kernel.transpose(kernel_order(kernel_spec))[live].reshape(patches.shape[-1], -1)
    options = {name: op.eqn.params[name] for name in ("precision", "preferred_element_type")}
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
