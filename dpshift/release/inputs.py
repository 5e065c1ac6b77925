"""What a released model takes as input. All of it is public, or paid for."""

import dataclasses
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.lazy import Inputs
from dpshift.data.readers import arrays, images
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.images import Layout
from dpshift.release import rows
from dpshift.release.tables import spec
from dpshift.release.tables.spec import TableSpec, checked_columns, read_like, warn_of_skipped_lines


@dataclasses.dataclass(frozen=True, eq=False)
class InputSpec:
    """The shape and type of one row, and for a model of a table, how cells become such rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    table: TableSpec | None = None

    @classmethod
    def of(cls, x: Inputs) -> Self:
        return cls(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))

    @property
    def blank(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *self.shape), self.dtype)

    @property
    def layout(self) -> Layout:
        if self.dtype != np.uint8 or len(self.shape) != 3 or self.shape[2] not in (1, 3):
            raise DpshiftError(
                f"the model takes {self.dtype} rows of shape {self.shape}, not image files; save "
                "them as x in an .npz file"
            )
        limits.IMAGE_SIDE.check("the model's input", max(self.shape), "is")
        return Layout(self.shape[1], self.shape[0], self.shape[2] == 1)

    def rows(self, x: Any, accepted: Collection[str] = ()) -> Inputs:
        """From arrays, or from the path of a table, an .npz file, an image or a folder of them."""
        if accepted and not (self.table and isinstance(x, str | os.PathLike)):
            raise DpshiftError("accept names columns of a table's file; leave it out")
        if isinstance(x, str | os.PathLike):
            x = self._read(Path(x).expanduser(), accepted)
        elif self.table and np.shape(x)[1:] != self.shape:
            raise DpshiftError("this model reads tables; give it the path of a CSV or TSV file")
        x = rows.as_inputs(x)
        # Grey images come with and without an axis for their one channel.
        if (*x.shape[1:], 1) == self.shape or x.shape[1:] == (*self.shape, 1):
            x = np.asarray(x).reshape(len(x), *self.shape)
        if x.shape[1:] != self.shape:
            raise DpshiftError(
                f"the model takes rows of shape {self.shape}, not {x.shape[1:]}; give it a batch "
                "of rows like those that it was trained on"
            )
        if (x.dtype == np.uint8) != (self.dtype == np.uint8):
            raise DpshiftError(
                f"the model was trained on {self.dtype} inputs and these are {x.dtype}; convert "
                "them, since uint8 alone is read as pixels and divided by 255"
            )
        return x

    def _read(self, path: Path, accepted: Collection[str]) -> Inputs:
        if self.table:
            dialect, featurizer, profile = self.table
            table = read_like(path, featurizer.names, Dialect(), dialect)
            warn_of_skipped_lines(table)
            return self.table.rows(checked_columns(table, featurizer, profile, accepted))
        if images.holds_images(path):
            return images.read_pixels(images.list_images(path), self.layout)
        return arrays.read_inputs(path, self.dtype)

    def as_record(self) -> dict[str, Any]:
        table = self.table and spec.reading_record(*self.table)
        return {"shape": self.shape, "dtype": self.dtype.name, "table": table}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        shape = tuple(checks.integer("shape", size, at_least=1) for size in record["shape"])
        limits.ROW_VALUES.check("its input", math.prod(shape))
        if (dtype := np.dtype(record["dtype"])).kind not in "fiubV":
            raise ValueError(f"its inputs are {dtype}")
        table = record["table"] and TableSpec(*spec.reading_from(record["table"]))
        if table and shape != (table.featurizer.size,):
            raise ValueError("its columns do not match its inputs")
        return cls(shape, dtype, table)
