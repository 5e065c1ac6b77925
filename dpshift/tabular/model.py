"""A fitted table classifier, and how it reads new tables."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect, Table, read_table
from dpshift.data.readers.totals import total_rows
from dpshift.margin.model import LinearModel
from dpshift.privacy.ledger import Ledger
from dpshift.tabular import changes
from dpshift.tabular.features import Featurizer
from dpshift.tabular.labels import Target
from dpshift.tabular.profile import Profile

SEED = "anyone who knows or finds the seed; fit without --seed to release"


@dataclasses.dataclass(frozen=True, eq=False)
class TableModel:
    """Everything here is public input or is covered by the ledger's guarantee.

    Attributes:
      dialect: that of the training file.
      seeded: whether the noise came from a seed, so that the ledger's epsilon is infinite.
      profile: None if the table was too small for one, or the model is older than they are.
    """

    target: Target
    dialect: Dialect
    featurizer: Featurizer
    linear: LinearModel
    ledger: Ledger
    seeded: bool
    profile: Profile | None = None

    def predict(self, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number among `target.outcomes`, and the probability of each outcome."""
        features = self.featurizer.transform(columns)
        return self.linear.predict(features), self.linear.probabilities(features)


def point_out_skipped(table: Table) -> None:
    if table.skipped:
        warnings.warn(
            f"{table.path}: blank lines get no prediction ({len(table.skipped):,}, the first at "
            f"line {table.skipped[0]}); match rows by an id with --keep, not by position",
            stacklevel=2,
        )


def checked_columns(
    table: Table, featurizer: Featurizer, profile: Profile | None, accepted: Collection[str] = ()
) -> list[Column]:
    """A new table's columns for the model. Names what would be scored wrongly."""

    def point_out(lines: Collection[int], problem: str) -> None:
        if len(lines):
            warnings.warn(
                f"{table.path}: line {min(lines)} {problem} (rows like it: {len(lines):,}); "
                "remove it if it is not data",
                stacklevel=3,
            )

    columns = featurizer.parse(table)
    changes.check(table, featurizer, columns, profile, accepted)
    point_out(table.line_numbers[total_rows(table)], "seems to hold totals")
    odd = changes.doubtful_rows(featurizer, columns, profile)
    point_out(table.line_numbers[odd], "has only missing cells, or words in place of numbers")
    return columns


def read_like(path: Path, wanted: Collection[str], given: Dialect, training: Dialect) -> Table:
    """Reads a new table. What `given` leaves open is as it was said to be in training."""
    table = read_table(path, wanted, given, usual=training)
    # Another delimiter is a sign of another locale, and a single column shows no delimiter.
    if table.dialect.delimiter != training.delimiter and len(table.columns) > 1:
        return table
    dialect = dataclasses.replace(
        table.dialect,
        delimiter=training.delimiter,
        decimal=given.decimal or training.decimal,
        dates=given.dates or training.dates,
    )
    return dataclasses.replace(table, dialect=dialect)
