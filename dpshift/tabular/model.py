"""A fitted table classifier, and how it reads new tables."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np

from dpshift.data.columns import Column
from dpshift.data.delimited import Dialect, Table, read_table
from dpshift.margin.model import LinearModel
from dpshift.privacy.ledger import Ledger
from dpshift.tabular.features import Featurizer
from dpshift.tabular.labels import Target


@dataclasses.dataclass(frozen=True, eq=False)
class TableModel:
    """Everything here is public input or is covered by the ledger's guarantee.

    Attributes:
      dialect: that of the training file.
      seeded: whether the noise came from a seed, which voids the guarantee if it is known.
    """

    target: Target
    dialect: Dialect
    featurizer: Featurizer
    linear: LinearModel
    ledger: Ledger
    seeded: bool

    def predict(self, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number among `target.outcomes`, and the probability of each outcome."""
        features = self.featurizer.transform(columns)
        return self.linear.predict(features), self.linear.probabilities(features)


def read_like(path: Path, wanted: Collection[str], given: Dialect, training: Dialect) -> Table:
    """Reads a new table. What `given` leaves open is as it was said to be in training."""
    given = dataclasses.replace(given, encoding=given.encoding or training.encoding)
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
