"""The training data as a step reads it: its rows, and the group and person of each.

An array is either resident on the device, or streams: its rows stay on disk until they are drawn.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import LazyRows
from dpshift.data.persons import person_numbers
from dpshift.privacy.plan import Plan
from dpshift.privacy.sampling import Members

_RESIDENT_BYTES = 4 * 2**30


def placed(x: Any) -> jax.Array | LazyRows:
    """`x` on the device, unless it is lazy or memory-mapped and so streams."""
    if isinstance(x, jax.Array):
        return x
    x = lazy.as_rows(x) if isinstance(x, np.memmap) else x
    if isinstance(x, LazyRows):
        return jax.device_put(x[:]) if x.is_kept else x  # on a CPU, without a copy if aligned
    return jnp.asarray(x)


def placed_for_a_run(x: Any) -> jax.Array | LazyRows:
    """As `placed`, but single values never stream, nor a file that an accelerator has room for."""
    x = placed(x if isinstance(x, jax.Array) else lazy.as_rows(x))
    if not isinstance(x, LazyRows) or x.is_indexed:
        return x
    fits = math.prod(x.shape) * x.dtype.itemsize <= _RESIDENT_BYTES
    return jnp.asarray(x[:]) if x.ndim == 1 or (fits and not hardware.is_cpu()) else x


def split(data: Any) -> tuple[Any, Any]:
    """The arrays that are on the device, and those that stream; each has None for the others."""
    resident = jax.tree.map(lambda x: None if isinstance(x, LazyRows) else x, data)
    return resident, jax.tree.map(lambda x: x if isinstance(x, LazyRows) else None, data)


def is_streamed(data: Any) -> bool:
    """Whether any of the arrays stays on disk."""
    return any(isinstance(x, LazyRows) for x in jax.tree.leaves(data))


def gather(resident: Any, fetched: Any, rows: jax.Array) -> Any:
    """Those rows of the resident arrays, with the fetched ones in their places."""

    def either(whole: Any, part: Any) -> Any:
        return part if whole is None else whole[rows]

    return jax.tree.map(either, resident, fetched, is_leaf=lambda x: x is None)


def example(data: Any) -> Any:
    """The shapes and types of one row, to trace with."""

    def row(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape[1:], dtype)

    return jax.tree.map(row, data)


def sample(x: jax.Array | LazyRows) -> np.ndarray:
    """Enough of an array to tell it from another, without reading a whole stream."""
    if isinstance(x, LazyRows):
        return x[:: max(len(x) // 64, 1)]
    return np.asarray(x)


class Membership(NamedTuple):
    """What the sampler needs beside the plan. Any field may be None.

    Attributes:
      groups: each row's group, numbered from 0.
      owners: each row's person, numbered from 0.
      members: the rows sorted by person, from `indexed`.
    """

    groups: Any = None
    owners: Any = None
    members: Members | None = None

    def check(self, plan: Plan, rows: int) -> None:
        """Refuses a plan that is for other numbers of rows, persons or groups."""
        if (self.owners is None) != (plan.unit is None):
            raise DpshiftError(
                "units and the plan's unit go together; give both, with the number of persons as "
                "num_examples, or neither"
            )
        if self.owners is None:
            plan.check_rows(rows)
        elif len(self.owners) != rows:
            raise DpshiftError(
                f"units has {len(self.owners)} ids; give one for each of {rows} rows"
            )
        elif isinstance(self.owners, np.ndarray) and self.owners.max() + 1 != plan.num_examples:
            raise DpshiftError(
                f"the plan is for {plan.num_examples} persons but units names "
                f"{self.owners.max() + 1}; set num_examples to the number of persons"
            )
        plan.check_groups(self.groups, rows)

    def indexed(self) -> "Membership":
        """For many steps: sorts the rows by person once, so that no draw reads them all."""
        if self.owners is None:
            return self
        return self._replace(members=Members.of(self.owners, self.groups))

    def with_shares(self, data: Any) -> Any:
        """`data`, with each row's share of its person where there are persons."""
        if self.owners is None:
            return data
        return WeightedRows(data, _shares(self.owners))

    def with_groups(self, data: Any) -> Any:
        """As `with_shares`, and with each row's group where there are groups."""
        if self.groups is None:
            return self.with_shares(data)
        shares = None if self.owners is None else _shares(self.owners)
        return WeightedRows(data, shares, jnp.asarray(self.groups))


class WeightedRows(NamedTuple):
    """Rows that may get less than the whole loss and clip norm.

    Attributes:
      share: of a person, whose gradient is the mean of their rows'. None if each row is a unit.
      group: for Balanced DP-SGD, which scales the larger groups down.
    """

    example: Any
    share: Any
    group: Any = None


class Population(NamedTuple):
    """What batches are drawn from: arrays with one entry for each row, and whose each row is."""

    rows: Any
    membership: Membership


@jax.jit
def _shares(owners: jax.Array) -> jax.Array:
    return 1 / jnp.bincount(owners, length=len(owners))[owners].astype(jnp.float32)


def owners_of(units: Any, persons: int = 1) -> Any:
    """Person ids of any kind as numbers from 0.

    Under `jit` nothing can be refused, so any beyond the plan's `persons` count as its last one.
    """
    if isinstance(units, jax.core.Tracer) and units.ndim == 1:
        numbers = jnp.unique(units, size=len(units), return_inverse=True)[1]
        return jnp.minimum(numbers, persons - 1)
    return None if units is None else person_numbers(units, "units")
