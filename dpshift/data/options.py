"""What the user says about a dataset. In a study these are the `data.` settings."""

import dataclasses
from collections.abc import Callable
from typing import Any

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.readers.delimited import Dialect


class Texts(tuple[str, ...]):
    """A tuple of strings. As an empty default, it tells a config that its items are text."""


TEXTS = Texts()


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The options of `load_dataset`. docs/own-data.md explains each."""

    seed: int = 0
    validation_fraction: float = 0.1
    test_fraction: float = 0.2
    fold: str = ""
    image_size: int = 0
    label: str = ""
    classes: tuple[str, ...] = TEXTS
    task: str = "classification"
    groups: tuple[str, ...] = TEXTS
    min_group_rows: int = 0
    domain: str = ""
    train_domains: tuple[str, ...] = TEXTS
    test_domains: tuple[str, ...] = TEXTS
    unit: str = ""
    split: str = ""
    test_file: str = ""
    images: str = ""
    exclude: tuple[str, ...] = TEXTS
    drop: tuple[str, ...] = TEXTS
    text: tuple[str, ...] = TEXTS
    categorical: tuple[str, ...] = TEXTS
    numeric: tuple[str, ...] = TEXTS
    vocabulary: int = 10_000
    text_encoder: Callable[[Any], Any] | None = None  # in a study, `features.model` sets it
    columns: tuple[str, ...] = TEXTS
    delimiter: str = ""
    decimal: str = ""
    dates: str = ""
    quoting: str = "auto"
    encoding: str = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(field.default, Texts):
                value = getattr(self, field.name)
                items = checks.split_list(str(value)) if isinstance(value, str | int) else value
                object.__setattr__(self, field.name, tuple(map(str, items)))
        checks.integer("data.seed", self.seed, at_least=0)
        checks.number("validation_fraction", self.validation_fraction, at_least=0, below=1)
        checks.number("data.test_fraction", self.test_fraction, above=0, below=1)
        side = checks.integer("data.image_size", self.image_size, at_least=0)
        limits.IMAGE_SIDE.check("data.image_size", side, "is")
        checks.integer("data.min_group_rows", self.min_group_rows, at_least=0)
        checks.integer("data.vocabulary", self.vocabulary, at_least=1)
        checks.one_of("data.task", self.task, ("classification", "regression"))
        if not (self.text_encoder is None or callable(self.text_encoder)):
            raise DpshiftError("text_encoder must be a function from texts to a row for each")

    @property
    def dialect(self) -> Dialect:
        """The options that describe the layout of a CSV file."""
        return Dialect(
            columns=self.columns or None,
            delimiter=self.delimiter or None,
            quoting=self.quoting,
            encoding=self.encoding or None,
            decimal=self.decimal or None,
            dates=self.dates or None,
        )


# The options by what they are for. Every dataset takes those in ALWAYS.
ALWAYS = ("seed", "validation_fraction")
DIVISION = ("test_fraction", "classes", "train_domains", "test_domains")
COLUMN_ROLES = ("label", "task", "groups", "min_group_rows", "domain", "unit", "split")
TEXT_ENCODING = ("vocabulary", "text_encoder")
INPUT_COLUMNS = ("exclude", "drop", "text", "categorical", "numeric", *TEXT_ENCODING)
TABLE = (*DIVISION, *COLUMN_ROLES, *INPUT_COLUMNS)
LAYOUT = ("columns", "delimiter", "decimal", "dates", "quoting", "encoding")
