"""Per-example gradient clipping, in one backward pass and for any loss.

A dense, convolution or embedding layer's per-example gradient follows from its input and from the
gradient of its output. Its norm can be found from those two without writing the gradient out. A
call of `clipped_grad_sum` goes through these modules:

1. `graph` traces the loss, and tells weights from activations.
2. `backward` differentiates with respect to each layer's output.
3. `layers` (with `patches`) states each weight's gradient as factored `terms`.
4. `pullbacks` takes the terms of computed weights back to the parameters.
5. `norms` (with `gram`) bounds each example's norm, and sums the scaled gradients.

`summation` bounds the rounding of long sums, and `batchnorm` refuses models that leak statistics.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import keys
from dpshift.privacy.clipping import backward, batchnorm, norms, summation, terms
from dpshift.privacy.clipping.summation import Total
from dpshift.privacy.clipping.terms import Term, widen

METHODS = ("auto", "vmap")
_SLOW_SIZE = 10_000  # a smaller gradient costs little to write out
_LISTED = 8  # the most parameters that a warning names


class ClipInfo(NamedTuple):
    """Diagnostics with one entry for each example. They carry no noise: no guarantee covers them.

    Attributes:
      losses: each example's loss; 0 where masked.
      norms: each gradient's norm before clipping; 0 where masked.
      weights: the factor each gradient was summed with; 0 where masked or not finite.
      aux: what the loss returned beside its value, masked rows included; None without `has_aux`.
    """

    losses: jax.Array
    norms: jax.Array
    weights: jax.Array
    aux: Any


def clipped_grad_sum(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    clip_norm: float | jax.Array = 1.0,
    mask: Any = None,
    method: str = "auto",
    key: jax.Array | None = None,
    has_aux: bool = False,
) -> tuple[Any, ClipInfo]:
    """Sums the gradients of a batch, after scaling each down to a norm of at most `clip_norm`.

    Adding or removing one example moves the sum by at most `clip_norm`, up to the rounding that
    `Plan.noise_stddev` pays for. An example whose gradient or squared norm is not finite
    contributes zero.

    Args:
      loss_fn: `loss_fn(params, example)`, the scalar loss of one example.
      params: a pytree of floating-point arrays.
      batch: a pytree of arrays with a common leading axis.
      clip_norm: the bound on each example's L2 norm over all parameters; `inf` for none.
      mask: one boolean an example; False marks padding.
      method: "auto" takes one backward pass; "vmap" writes out every gradient, as a reference.
      key: if given, the loss is called as `loss_fn(params, example, key)`, one key an example.
      has_aux: whether the loss returns `(loss, aux)`.

    Returns:
      The sum, shaped like `params` and in float32 or better, and a `ClipInfo`. Neither is private;
      pass the sum to `add_noise`.

    Raises:
      DpshiftError: if an argument is malformed, or the loss updates BatchNorm statistics.

    Examples:
      >>> import dpshift, jax.numpy as jnp
      >>> batch = jnp.array([[3.0, 4.0], [0.1, 0.0]])  # also the gradients of this loss
      >>> total, info = dpshift.clipped_grad_sum(lambda w, x: w @ x, jnp.zeros(2), batch)
      >>> [round(x, 3) for x in total.tolist()], [round(x, 3) for x in info.norms.tolist()]
      ([0.7, 0.8], [5.0, 0.1])
    """
    total, info = clipped_total(loss_fn, params, batch, clip_norm, mask, method, key, has_aux)
    return total.rounded(), info


def clipped_total(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    clip_norm: float | jax.Array,
    mask: Any,
    method: str,
    key: jax.Array | None,
    has_aux: bool,
) -> tuple[Total, ClipInfo]:
    """As `clipped_grad_sum`, but returns the sum as a `Total`, before its last rounding."""
    checks.one_of("method", method, METHODS)
    if not isinstance(clip_norm, jax.core.Tracer):
        checks.number("clip_norm", clip_norm, above=0, allow_inf=True)
    loss, leaves, examples, size = _prepare(loss_fn, params, batch, key, has_aux)
    mask = jnp.ones(size, bool) if mask is None else jnp.asarray(mask) != 0
    if mask.shape != (size,):
        raise DpshiftError(f"mask has shape {mask.shape}; give one entry for each of {size} rows")

    if size == 0:
        losses, aux = jax.vmap(loss, (None, 0))(leaves, examples)
        info = ClipInfo(losses, jnp.zeros(0), jnp.zeros(0), aux)
        return Total(jax.tree.map(_zeros, params)), info

    def clipped(examples: Any, mask: jax.Array, clip_norm: Any) -> tuple[Total, ClipInfo]:
        differentiate = backward.in_one_pass if method == "auto" else backward.by_vmap
        regions, losses, aux = differentiate(loss, leaves, examples)
        _report_slow(leaf_paths(params), leaves, regions)
        squared, weighted_sums = norms.measure([r for own in regions for r in own], len(mask))
        underflow = sum(leaf.size for leaf in leaves) * float(jnp.finfo(jnp.float32).tiny)
        bounds = jnp.sqrt(squared + underflow)
        weights = jnp.where(mask & jnp.isfinite(bounds), jnp.minimum(1, clip_norm / bounds), 0)
        parts = iter(weighted_sums(weights))
        sums = [
            functools.reduce(jnp.add, [next(parts) for _ in own] or [_zeros(leaf)])
            for own, leaf in zip(regions, leaves, strict=True)
        ]
        lengths = jnp.where(mask, jnp.sqrt(squared), 0)
        info = ClipInfo(jnp.where(mask, losses, 0), lengths, weights, aux)
        return Total(jax.tree.unflatten(jax.tree.structure(params), sums)), info

    if size <= summation.BLOCK_ROWS:
        return clipped(examples, mask, clip_norm)
    examples, mask, clips = summation.in_blocks(
        (examples, mask, jnp.broadcast_to(clip_norm, size)), size
    )
    is_row = (jnp.arange(mask.size) < size).reshape(mask.shape)
    sums, info = jax.vmap(clipped)(examples, mask & is_row, clips)
    info = jax.tree.map(lambda x: x.reshape(mask.size, *x.shape[2:])[:size], info)
    return sums.over_blocks(), info


def clipping_routes(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    key: jax.Array | None = None,
    has_aux: bool = False,
) -> dict[str, str]:
    """Tells how `clipped_grad_sum` finds each parameter's per-example norm, without computing any.

    Args:
      loss_fn: `loss_fn(params, example)`, the scalar loss of one example.
      params: a pytree of floating-point arrays.
      batch: a pytree of arrays with a common leading axis.
      key: if given, the loss is called as `loss_fn(params, example, key)`.
      has_aux: whether the loss returns `(loss, aux)`.

    Returns:
      A dictionary from each parameter's path to "dense", "convolution", "embedding" or "vmap". The
      last writes the gradient out for every example, which is cheap for biases and scales. Where it
      is slow, `clipped_grad_sum` warns once and gives the reason.

    Examples:
      >>> import dpshift, jax.numpy as jnp
      >>> params = {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
      >>> def loss(params, x):
      ...     return jnp.tanh(x @ params["kernel"] + params["bias"]).sum()
      >>> dpshift.clipping_routes(loss, params, jnp.ones((4, 3)))
      {'bias': 'vmap', 'kernel': 'dense'}
    """
    loss, leaves, examples, _ = _prepare(loss_fn, params, batch, key, has_aux)
    routes: list[str] = []

    def find(*arguments: Any) -> None:
        for origin in map(_origin, backward.in_one_pass(loss, *arguments).regions):
            routes.append("vmap" if origin["reason"] else origin["route"])

    jax.eval_shape(find, leaves, examples)
    return dict(zip(leaf_paths(params), routes, strict=True))


def _zeros(param: Any) -> jax.Array:
    return widen(jnp.zeros_like(param))


def _origin(regions: list[list[Term]]) -> dict[str, Any]:
    return terms.origin([term for region in regions for term in region])


def _report_slow(paths: list[str], leaves: list[jax.Array], regions: list[Any]) -> None:
    slow = [
        (leaf.size, f"{path or 'params'} ({leaf.size:,} values): {reason}")
        for path, leaf, own in zip(paths, leaves, regions, strict=True)
        if leaf.size >= _SLOW_SIZE and (reason := _origin(own)["reason"])
    ]
    lines = [line for _, line in sorted(slow, key=lambda pair: -pair[0])]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"and {len(lines) - _LISTED} more, which `clipping_routes` lists"]
    if lines:
        _warn_once(
            "these gradients are written out for every example, which is right but slow:\n  "
            + "\n  ".join(lines)
        )


@functools.cache
def _warn_once(message: str) -> None:
    """Warns once: a loss is traced many times, and JAX resets Python's own memory of warnings."""
    warnings.warn(message, stacklevel=4)


def leaf_paths(tree: Any) -> list[str]:
    """Returns a name for each leaf, such as "Dense_0/kernel", the same for linen and NNX."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    holder = (jax.tree_util.GetAttrKey("value"),)  # NNX wraps each array in a variable
    paths = [path[:-1] if path[-1:] == holder else path for path in paths]
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


def count_rows(batch: Any, name: str = "batch") -> int:
    """Returns the length of the leading axis that all arrays share. Errors call them `name`."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise DpshiftError(f"every array in {name} needs the same leading axis, not {shapes}")
    return shapes[0][0]


def checked_loss(loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., tuple[Any, Any]]:
    """Wraps a loss so that it always returns (scalar, aux), and explains the usual mistakes."""

    def loss(*arguments: Any) -> tuple[jax.Array, Any]:
        result = loss_fn(*arguments)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != has_aux:
            raise DpshiftError("set has_aux=True exactly when the loss returns (loss, aux)")
        value, aux = result if has_aux else (result, None)
        if jnp.shape(value) != ():
            raise DpshiftError(f"the loss must be one example's scalar, not {jnp.shape(value)}")
        return value, aux

    return loss


def _refuse_sums_across_devices(leaves: list[jax.Array], batch: Any) -> None:
    """Under `shard_map`, JAX adds up the devices' gradients of any parameter that they share."""

    def axes(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    if any(axes(x) - axes(leaf) for x in jax.tree.leaves(batch) for leaf in leaves):
        raise DpshiftError(
            "this shard_map would add up several examples' gradients before they are clipped; "
            "give it check_vma=False, or use PrivateStep's devices"
        )


def _prepare(
    loss_fn: Callable[..., Any], params: Any, batch: Any, key: jax.Array | None, has_aux: bool
) -> tuple[backward.LeafLoss, list[jax.Array], Any, int]:
    """Checks the arguments, and returns the loss as a `LeafLoss`, its inputs, and the row count."""
    size = count_rows(batch)
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, params))
    for leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise DpshiftError(
                f"params holds a {leaf.dtype} array; cast it to a float type, or let the loss "
                "close over what is not trained"
            )

    def loss(leaves: list[jax.Array], arguments: Any) -> tuple[jax.Array, Any]:
        return checked_loss(loss_fn, has_aux)(jax.tree.unflatten(structure, leaves), *arguments)

    batch = jax.tree.map(jnp.asarray, batch)
    _refuse_sums_across_devices(leaves, batch)
    examples = (batch,) if key is None else (batch, jax.random.split(keys.ordinary(key), size))
    batchnorm.refuse_updates(loss, leaves, backward.one_example(examples))
    return loss, leaves, examples, size
