"""Which parameters stay fixed."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.privacy.clipping import leaf_paths


@dataclasses.dataclass(frozen=True)
class Frozen:
    """One flag for each leaf of the parameters."""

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
        leaves, structure = jax.tree.flatten(params)
        new = iter(jax.tree.leaves(trainable))
        merged = [p if flag else next(new) for p, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, merged)
