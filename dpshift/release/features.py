"""The frozen features that a released model was trained on, so that it can take raw inputs.

A model's file names the features' weights and holds their digest, not the weights themselves.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.lazy import LazyRows
from dpshift.data.readers.cells import fold
from dpshift.data.readers.columns import Column
from dpshift.release.tables.encoder import TableEncoder

if TYPE_CHECKING:
    from dpshift.models.features import FeatureExtractor


def extractor_of(model: str, size: int | None) -> "FeatureExtractor":
    """Finds a model of features. It caches nothing, since a release leaves no copy of its rows."""
    from dpshift.models.features import FeatureExtractor  # which imports Flax

    return FeatureExtractor(model, size, is_cached=False)


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """Which features a model takes. None of this comes from the rows.

    Attributes:
      model: "scatternet", a name on Hugging Face with its revision, or the path of a folder.
      size: the side of its images, or the most tokens of a text.
      digest: a hash of its weights; empty for ScatterNet, which has none.
      width: the number of features of one image or text.
    """

    model: str
    size: int
    digest: str
    width: int

    @classmethod
    def of(cls, extractor: "FeatureExtractor", rows: Any = ("",)) -> Self:
        """Describes the features of images like `rows`, or of any text."""
        width = extractor.features_of(rows).shape[1]
        spec = cls(extractor.source, extractor.size, extractor.digest, width)
        vars(spec)["_extractor"] = extractor
        return spec

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Reads what `dataclasses.asdict` wrote."""
        size, width = (checks.integer(name, record[name], at_least=1) for name in ("size", "width"))
        limits.ROW_VALUES.check("its features", width)
        return cls(str(record["model"]), size, str(record["digest"]), width)

    def __getstate__(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return (
            f"Features: {self.model} at size {self.size}. They are taken from each row alone, and "
            "cost no budget."
        ) + " Any data that their weights were trained on is not covered." * bool(self.digest)

    def __call__(self, rows: Any) -> LazyRows:
        """Returns the features of images, or of a table's folded cells."""
        found = self._extractor.features_of(rows)
        if (self._extractor.digest, found.shape[1]) != (self.digest, self.width):
            raise DpshiftError(
                f"the features of {self.model} are not those that this model was trained on; "
                "restore the files that it had then"
            )
        return found

    def of_texts(self, texts: Any) -> LazyRows:
        """Returns the features that texts would have as cells, without case or typography."""
        from dpshift.models.pretrained.texts import checked_texts

        return self([fold(text) for text in checked_texts(self._extractor.single(texts))])

    @functools.cached_property
    def _extractor(self) -> "FeatureExtractor":
        model, name = self.model, Path(self.model).name
        if model.startswith((".", "~")) or Path(model).anchor:
            places = (place for place in (model, f"./{name}") if Path(place).expanduser().is_dir())
            if not (model := next(places, "")):
                raise DpshiftError(
                    f"this model takes the features of the folder {self.model}; put a copy there, "
                    f"or as {name} in the working folder"
                )
        return extractor_of(model, self.size)


@dataclasses.dataclass(frozen=True, eq=False)
class TextEncoder(TableEncoder):
    """A table's encoder whose columns of kind "text" get frozen `features`, and are not hashed."""

    features: FeatureSpec = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, encoder: TableEncoder, features: FeatureSpec) -> Self:
        """Gives the texts of a plain encoder these features."""
        fields = {f.name: getattr(encoder, f.name) for f in dataclasses.fields(TableEncoder)}
        return cls(**fields, features=features)

    @property
    def size(self) -> int:
        """The number of features: those of each text, then those of the other columns."""
        others = self._others
        return self.kinds.count("text") * self.features.width + (others.size if others.names else 0)

    def transform(self, columns: Sequence[Column]) -> sparse.csr_matrix:
        """Returns features of shape (rows, size) for the columns that `parse` returned."""
        texts, others = (
            [c for c, kind in zip(columns, self.kinds, strict=True) if (kind == "text") == is_text]
            for is_text in (True, False)
        )
        parts = [sparse.csr_matrix(self.features(c.texts)[:])[c.codes] for c in texts]
        parts += [self._others.transform(others)] if others else []
        return sparse.hstack(parts, format="csr")

    @property
    def _others(self) -> TableEncoder:
        kept = np.flatnonzero(np.array(self.kinds) != "text")
        names, kinds = (tuple(values[i] for i in kept) for values in (self.names, self.kinds))
        return TableEncoder(names, kinds, self.knots[kept], self.buckets, self.cell_rules)
