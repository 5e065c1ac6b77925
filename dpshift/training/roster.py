"""Whose each training row is, and of which group: what the sampler needs beside the plan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.persons import person_numbers
from dpshift.privacy.plan import Plan
from dpshift.privacy.sampling import Members


class Roster(NamedTuple):
    """Each row's group and person, numbered from 0. Any field may be None."""

    groups: Any = None
    owners: Any = None
    members: Members | None = None

    def check(self, plan: Plan, rows: int) -> None:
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

    def indexed(self) -> "Roster":
        """For many steps: sorts the rows by person once, so that no draw reads them all."""
        if self.owners is None:
            return self
        return self._replace(members=Members.of(self.owners, self.groups))

    def with_shares(self, data: Any) -> Any:
        """`data` as a step reads it."""
        if self.owners is None:
            return data
        return Shared(data, _shares(self.owners))


class Shared(NamedTuple):
    """Rows with their `share` of a person, whose gradient is the mean of their rows'."""

    example: Any
    share: Any


@jax.jit
def _shares(owners: jax.Array) -> jax.Array:
    return 1 / jnp.bincount(owners, length=len(owners))[owners].astype(jnp.float32)


def owners_of(units: Any, persons: int = 1) -> Any:
    """Any ids as numbers from 0. Under `jit` nothing can be refused, so extra `persons` merge."""
    if isinstance(units, jax.core.Tracer) and units.ndim == 1:
        numbers = jnp.unique(units, size=len(units), return_inverse=True)[1]
        return jnp.minimum(numbers, persons - 1)
    return None if units is None else person_numbers(units, "units")
