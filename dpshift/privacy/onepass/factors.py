"""Arrays whose axes are labelled, so that they stay where they lie until a product reads them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Any other label is an axis of the weight whose gradient the factor is part of.
EXAMPLE, POSITION = -2, -1


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class Factor(NamedTuple):
    """It is constant along the weight's axes that it lacks, and lacks those of length 1."""

    array: jax.Array
    axes: tuple[int, ...]

    @classmethod
    def of(cls, array: jax.Array, axes: Iterable[int]) -> "Factor":
        kept = [(a, n) for a, n in zip(axes, array.shape, strict=True) if a < 0 or n != 1]
        return cls(array.reshape([n for _, n in kept]), tuple(a for a, _ in kept))

    @classmethod
    def over_positions(cls, array: jax.Array, axes: Sequence[int]) -> "Factor":
        """Makes one axis of all those that are labelled as positions, be they many or none."""
        factor = cls.of(array, axes)
        labels = list(dict.fromkeys([*factor.axes, POSITION]))
        return cls(factor.arranged(*([label] for label in labels)), tuple(labels))

    @property
    def spans(self) -> frozenset[int]:
        return frozenset(axis for axis in self.axes if axis >= 0)

    def length(self, axis: int) -> int:
        return self.array.shape[self.axes.index(axis)]

    def arranged(self, *groups: Iterable[int]) -> jax.Array:
        """The array with one axis for each group of labels, of length 1 if it has none of them."""
        places = [[i for b in group for i, a in enumerate(self.axes) if a == b] for group in groups]
        sizes = [math.prod(self.array.shape[i] for i in group) for group in places]
        return self.array.transpose([i for group in places for i in group]).reshape(sizes)

    def aligned(self, axes: Iterable[int]) -> jax.Array:
        """The array, ready to broadcast against one with these axes."""
        return self.arranged(*([axis] for axis in axes))

    def relabelled(self, labels: Mapping[int, int]) -> "Factor":
        return Factor(self.array, tuple(labels[a] if a >= 0 else a for a in self.axes))

    def times(self, other: "Factor") -> "Factor":
        axes = tuple(dict.fromkeys(self.axes + other.axes))
        return Factor(widen(self.aligned(axes)) * other.aligned(axes), axes)

    def spread(self, axes: Iterable[int], shape: Sequence[int]) -> "Factor":
        """Repeats it along those of the weight's `axes` that it lacks."""
        new = [axis for axis in axes if axis not in self.axes and shape[axis] != 1]
        sizes = (*self.array.shape, *(shape[axis] for axis in new))
        return Factor(jnp.broadcast_to(self.aligned([*self.axes, *new]), sizes), (*self.axes, *new))


def contract(factors: Sequence[Factor], keep: Collection[int], precision: Any) -> Factor:
    """The product of the factors, summed over all their axes but those to keep."""
    axes = tuple(sorted({axis for factor in factors for axis in factor.axes if axis in keep}))
    operands: list[Any] = []
    for factor in factors:
        operands += [widen(factor.array), [axis - EXAMPLE for axis in factor.axes]]
    return Factor(jnp.einsum(*operands, [a - EXAMPLE for a in axes], precision=precision), axes)
