"""What a model takes as input, and how new rows are read from a file and checked against that."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.data.lazy import LazyRows
from dpshift.data.readers import arrays, images
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.images import Layout
from dpshift.privacy.clipping import leaf_paths
from dpshift.release.features import FeatureSpec, TextEncoder, extractor_of
from dpshift.release.rows import as_inputs
from dpshift.release.tables.encoder import KNOTS
from dpshift.release.tables.spec import TableSpec
from dpshift.storage import archive

if TYPE_CHECKING:
    from dpshift.models.features import FeatureExtractor


class NewRows(NamedTuple):
    """The rows of a file, ready for a model's `classify`.

    Attributes:
      x: the inputs; for a table, a sparse matrix of features.
      kept: the name and the cells, as text, of each column or array that was asked for.
      files: the file of each row, if the rows are images.
    """

    x: Any
    kept: Sequence[tuple[str, np.ndarray]] = ()
    files: Sequence[Path] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class InputSpec:
    """Describes one input row of a model. All of it is public, or was paid for from the budget.

    Attributes:
      shape: the shape of one row.
      dtype: its type. Inputs of type uint8 are pixels.
      table: for a model of a table, how cells become such rows.
      parts: where a row is a pytree of arrays, that pytree of their specs. `shape` is then empty.
      features: what turns such a row, or the texts of `table`, into the network's input.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    table: TableSpec | None = None
    parts: Any = None
    features: FeatureSpec | None = None

    @classmethod
    def of(cls, x: Any) -> Self:
        """Describes rows like those of `x`."""
        if not lazy.is_single(x):
            return cls((), np.dtype(np.float32), parts=jax.tree.map(cls.of, x))
        return cls(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))

    @classmethod
    def of_table(cls, table: TableSpec) -> Self:
        """Describes the features that `table` makes."""
        features = table.encoder.features if isinstance(table.encoder, TextEncoder) else None
        return cls((table.encoder.size,), np.dtype(np.float32), table, features=features)

    @property
    def batch(self) -> Any:
        """The shapes and types of a batch of one row, to trace with."""
        if self.features and not self.table:
            return jax.ShapeDtypeStruct((1, self.features.width), np.float32)
        specs = self if self.parts is None else self.parts
        return jax.tree.map(lambda spec: jax.ShapeDtypeStruct((1, *spec.shape), spec.dtype), specs)

    def read(
        self,
        path: Path,
        *,
        dialect: Dialect | None = None,
        keep: Sequence[str] = (),
        accept: Collection[str] = (),
    ) -> NewRows:
        """Reads a table, an .npz file, an image or a folder of images: whichever the model takes.

        Args:
          path: the file or folder.
          dialect: what the user said of a table's format. The rest is as it was in training.
          keep: columns of a table, or arrays of an .npz file, to return as text.
          accept: columns of a table that may have another form than they had in training.
        """
        if self.table:
            return NewRows(*self.table.read_features(path, dialect or Dialect(), keep, accept))
        if images.holds_images(path):
            if keep:
                raise DpshiftError(
                    "images have no column to --keep; the output names each one's file"
                )
            files = images.list_images(path)
            return NewRows(images.read_pixels(files, self._image_layout()), files=files)
        if self.parts is None:
            x = arrays.read_inputs(path, self.dtype)
        else:  # an array for each part, under its name
            parts = map(arrays.open_npz(path).read, leaf_paths(self.parts))
            x = jax.tree.unflatten(jax.tree.structure(self.parts), parts)
        return NewRows(x, [(name, array_cells(path, name, lazy.count(x))) for name in keep])

    def rows(self, x: Any, accept: Collection[str] = ()) -> Any:
        """Returns the rows that `x` stands for: those of a file if it is a path, and else `x`."""
        is_path = isinstance(x, str | os.PathLike)
        if accept and not (self.table and is_path):
            raise DpshiftError("accept names columns of a table's file; leave it out")
        if (
            isinstance(x, str)
            and self.table
            and self.features
            and not os.path.exists(os.path.expanduser(x))
        ):
            # It may be a private text, so it is not quoted.
            raise DpshiftError("there is no such file; name a table, or give a list of texts")
        if is_path:
            return self.read(Path(x).expanduser(), accept=accept).x
        if self.table and self.features and len(self.table.encoder.names) == 1:
            is_encoded = sparse.issparse(x) or isinstance(x, LazyRows)
            return x if is_encoded else self.features.of_texts(x)
        if self.table and np.shape(x)[1:] != self.shape:
            raise DpshiftError(
                "this model reads tables; give it the path of a CSV file, or a DataFrame"
            )
        return x

    def checked(self, x: Any) -> Any:
        """Returns `x` as dense rows for a network, if they are finite and match this spec."""
        x = as_inputs(x)
        if (given := leaf_paths(x)) != (wanted := leaf_paths(self.batch)):
            names = [", ".join(paths) or "one array" for paths in (wanted, given)]
            raise DpshiftError(
                f"the model takes {names[0]}, not {names[1]}; lay the inputs out as in training"
            )
        if self.parts is not None:
            leaves, structure = jax.tree.flatten(x)
            specs = jax.tree.leaves(self.parts)
            return jax.tree.unflatten(structure, map(InputSpec.checked, specs, leaves))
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
        if self.features and not self.table:  # streamed, since each is read only once
            return dataclasses.replace(self.features(x), is_kept=False)
        return x

    def as_record(self) -> dict[str, Any]:
        """Returns the spec as JSON values for a model file."""
        table = self.table and self.table.as_record()
        parts = archive.outline(self.parts, InputSpec.as_record)
        record = {"shape": self.shape, "dtype": self.dtype.name, "table": table, "parts": parts}
        return record | {"features": self.features and dataclasses.asdict(self.features)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Reads what `as_record` wrote. Call it within `model_files.reporting_damage`."""
        shape = tuple(checks.integer("shape", size, at_least=1) for size in record["shape"])
        limits.ROW_VALUES.check("its input", math.prod(shape))
        if (dtype := np.dtype(record["dtype"])).kind not in "fiubV":
            raise ValueError(f"its inputs are {dtype}")
        table = record["table"] and TableSpec.from_record(record["table"])
        features = record.get("features") and FeatureSpec.from_record(record["features"])
        if table and features:
            table = dataclasses.replace(table, encoder=TextEncoder.of(table.encoder, features))
        if table and shape != (table.encoder.size,):
            raise ValueError("its columns do not match its inputs")
        parts = archive.from_outline(record.get("parts"), cls.from_record)  # from version 4
        return cls(shape, dtype, table, parts, features)

    def _image_layout(self) -> Layout:
        if self.dtype != np.uint8 or len(self.shape) != 3 or self.shape[2] not in (1, 3):
            raise DpshiftError(
                f"the model takes {self.dtype} rows of shape {self.shape}, not image files; save "
                "them as x in an .npz file"
            )
        limits.IMAGE_SIDE.check("the model's input", max(self.shape), "is")
        return Layout(self.shape[1], self.shape[0], self.shape[2] == 1)


def with_features(data: Any, model: str | None, size: int | None) -> tuple[Any, InputSpec | None]:
    """Returns the `data` of `release_model` with features as its inputs, and what describes them.

    They are computed when they are first read. Without a `model`, it returns `data` and None.
    """
    if model is None:
        if size is not None:
            raise DpshiftError("feature_size needs features; name their model, or leave it out")
        return data, None
    extractor = extractor_of(model, size)
    if extractor.reads_texts and isinstance(data, tuple | list) and len(data) == 2:
        # As an array of strings, every text would take the room of the longest.
        data = (np.array(data[0], object) if isinstance(data[0], list) else data[0], data[1])
    x, y = indexed.as_pair("data", data)
    x, spec = featured(extractor, x)
    return (x, y), spec


def featured(extractor: "FeatureExtractor", x: Any) -> tuple[LazyRows, InputSpec]:
    """Returns the features of training images or texts, and the spec of a model that takes those.

    Texts count as a table of one column, "text", so that the model can read files of them.
    """
    from dpshift.models.features import SharedRows

    if extractor.reads_texts:
        features, knots = FeatureSpec.of(extractor), np.zeros((1, KNOTS))
        encoder = TextEncoder(("text",), ("text",), knots, features=features)
        spec = InputSpec.of_table(TableSpec(Dialect(), encoder))
        return SharedRows.of(features.of_texts(x)), spec
    features = FeatureSpec.of(extractor, x)
    digest = hashlib.sha256(repr((features.digest, features.size, x.shape)).encode())
    lazy.update_digest(digest, "the", x := lazy.as_rows(x))
    found = dataclasses.replace(features(x), source_digest=digest.hexdigest())
    return SharedRows.of(found), dataclasses.replace(InputSpec.of(x), features=features)


def array_cells(path: Path, name: str, count: int) -> np.ndarray:
    """Reads an array of an .npz file as text. It must have one value for each of `count` rows."""
    return arrays.as_text(arrays.open_npz(path).column(name, count))
