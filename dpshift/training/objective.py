"""What a step differentiates: the loss of one example, by the parameters that are not frozen."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.privacy import clipping
from dpshift.privacy.clipping import leaf_paths
from dpshift.privacy.plan import Plan
from dpshift.training.batches import WeightedRows
from dpshift.training.network import Network, as_inputs

PRECISIONS = ("float32", "bfloat16")
# (one example's output, its label) -> scalar. Inputs, outputs and labels may all be pytrees.
Loss = Callable[[Any, Any], jax.Array]
# (key, one input) -> input
Augment = Callable[[jax.Array, Any], Any]


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    """The default loss, of one example's logits and its class number."""
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), label)


def check_labels(y: Any, classes: int) -> None:
    """Refuses labels that are not class numbers of a model with so many outputs."""
    y = np.asarray(y) if getattr(y, "ndim", 0) == 1 else None
    if y is None or y.dtype.kind not in "iu" or not np.all((y >= 0) & (y < classes)):
        raise DpshiftError(
            f"the model has {classes} outputs, so each label must be one integer from 0 to "
            f"{classes - 1}; recode the labels, or pass your own loss"
        )


def squared_error(output: jax.Array, target: jax.Array) -> jax.Array:
    """The loss for regression: half the squared error of one example's single output."""
    return jnp.square(output.astype(jnp.float32).reshape(()) - target) / 2


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    """The loss of one `(input, label)` under a network, with its augmentation and precision.

    It is a dataclass, and no closure, so that equal parts compare equal and share a compiled step.
    """

    network: Network
    loss: Loss
    augment: Augment | None
    multiplicity: int = 1
    precision: str = "float32"

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        x, y = as_inputs(example[0]), example[1]
        augment_key, model_key = jax.random.split(key)
        if self.augment and self.multiplicity > 1:
            view_keys = jax.random.split(augment_key, self.multiplicity)
            views = jax.vmap(self.augment, (0, None))(view_keys, x)
            outputs = self._outputs(self.network.of_each, variables, views, model_key)
            return jax.vmap(self.loss, (0, None))(outputs, y).mean()
        if self.augment:
            x = self.augment(augment_key, x)
        return self.loss(self._outputs(self.network.of_one, variables, x, model_key), y)

    def _outputs(self, apply: Callable[..., Any], variables: Any, x: Any, key: jax.Array) -> Any:
        if self.precision == "float32":
            return apply(variables, x, key)
        # Flax layers compute in the type that their inputs and parameters share.
        variables, x = _cast((variables, x), self.precision)
        return _cast(apply(variables, x, key), "float32")


def _cast(tree: Any, dtype: str) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Which parameters stay fixed, as one flag for each leaf. They get no gradient or noise."""

    flags: tuple[bool, ...]

    @classmethod
    def resolve(cls, frozen: Any, params: Any) -> Self:
        """From booleans shaped like a prefix of `params`, or a function of a parameter's path."""
        if callable(frozen):
            paths = leaf_paths(params)
            flags = [bool(frozen(path)) for path in paths]
            if paths and not any(flags):
                raise DpshiftError(f"frozen matches no parameter; paths look like {paths[0]!r}")
        else:
            try:
                flags = jax.tree.leaves(
                    jax.tree.broadcast(False if frozen is None else frozen, params)
                )
            except ValueError:
                flags = [frozen]
            if not all(isinstance(flag, bool | np.bool_) for flag in flags):
                raise DpshiftError(
                    "frozen must be booleans shaped like params, or a function of a path"
                )
        if all(flags):
            raise DpshiftError("there is no parameter left to train; freeze fewer")
        return cls(tuple(map(bool, flags)))

    def trainable(self, params: Any) -> Any:
        """`params` with None in place of what is frozen."""
        leaves, structure = jax.tree.flatten(params)
        kept = [None if flag else p for p, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, kept)

    def merged(self, trainable: Any, params: Any) -> Any:
        """Undoes `trainable`: its leaves, and those of `params` that are frozen."""
        leaves, structure = jax.tree.flatten(params)
        new = iter(jax.tree.leaves(trainable))
        merged = [p if flag else next(new) for p, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, merged)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is differentiated, and how. Plans that differ in sigma or clip norm share it.

    Attributes:
      loss_fn: `loss_fn(params, example)`, with a key as third argument if `has_key`.
      has_aux: whether it returns `(loss, aux)`.
      method: of clipping, as in `clipped_grad_sum`; None for ordinary SGD, which clips nothing.
      is_for_cpu: keeps the compiled steps for the two kinds of device apart.
    """

    loss_fn: Callable[..., Any]
    frozen: Frozen
    has_aux: bool
    has_key: bool
    method: str | None
    is_for_cpu: bool = dataclasses.field(default_factory=hardware.is_cpu)

    @classmethod
    def of(
        cls, plan: Plan, loss_fn: Any, frozen: Frozen, has_aux: bool, has_key: bool, method: str
    ) -> Self:
        """Leaves clipping out where the plan's clip norm is infinite."""
        return cls(
            loss_fn, frozen, has_aux, has_key, None if math.isinf(plan.clip_norm) else method
        )

    def loss(self, params: Any, example: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """The loss and its aux output, whichever form `loss_fn` has."""
        checked = clipping.checked_loss(self.loss_fn, self.has_aux)
        example = example.example if isinstance(example, WeightedRows) else example
        return checked(params, example, key) if self.has_key else checked(params, example)
