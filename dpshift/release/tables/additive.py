"""The encoder of an additive model, and its terms as they stand in a model file."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from dpshift import checks, limits
from dpshift.data.readers.columns import Column
from dpshift.margin.additive.terms import PARTS, ColumnTerm, PairTerm, Term, encode
from dpshift.release.model_files import stored_array, stored_names
from dpshift.release.tables.encoder import KINDS, TableEncoder


@dataclasses.dataclass(frozen=True, eq=False)
class TermEncoder(TableEncoder):
    """A table's encoder whose features are the bins of `terms`. They have their own knots."""

    terms: tuple[Term, ...] = dataclasses.field(kw_only=True)

    @classmethod
    def of(
        cls, names: Sequence[str], kinds: Sequence[str], terms: Sequence[Term], cell_rules: int
    ) -> Self:
        """Makes the encoder of columns with these names and declared kinds."""
        no_knots = np.zeros((len(names), 0))
        return cls(tuple(names), tuple(kinds), no_knots, 0, cell_rules, terms=tuple(terms))

    @property
    def size(self) -> int:
        """The number of bins."""
        return sum(term.size for term in self.terms)

    def transform(self, columns: Sequence[Column]) -> sparse.csr_matrix:
        """Returns the (rows, bins) matrix of the columns that `parse` returned."""
        return sparse.csr_matrix(encode(self.terms, columns))

    def has_knots(self, index: int) -> bool:
        """Whether the column showed numbers, and no words."""
        own = next(t for t in self.terms if isinstance(t, ColumnTerm) and t.column == index)
        return len(own.knots) > 0 and own.buckets == 1

    def as_record(self) -> dict[str, Any]:
        """Returns the terms as JSON values."""

        def plain(term: Term) -> dict[str, Any]:
            if isinstance(term, PairTerm):
                return {"terms": term.terms, "levels": [own.tolist() for own in term.levels]}
            return dataclasses.asdict(term) | {"knots": term.knots.tolist()}

        return {"terms": list(map(plain, self.terms))}


def stored_terms(records: list[dict[str, Any]], columns: int) -> list[Term]:
    """Reads what `TermEncoder.as_record` wrote. Call it within `model_files.reporting_damage`."""
    singles = [_column_term(record, columns) for record in records if "column" in record]
    if [term.column for term in singles if term.part == "value"] != list(range(columns)):
        raise ValueError("its terms do not match its columns")
    return [*singles, *(_pair_term(record, singles) for record in records[len(singles) :])]


def _column_term(record: dict[str, Any], columns: int) -> ColumnTerm:
    knots = stored_array(record, "knots", (len(record["knots"]),))
    part = checks.one_of("part", record["part"], PARTS)
    if (len(knots) < 2 and (len(knots) or part != "value")) or (np.diff(knots) <= 0).any():
        raise ValueError("its knots are out of order")
    buckets = checks.integer("buckets", record["buckets"], at_least=int(part == "value"))
    limits.WEIGHTS.check("a term", buckets)
    return ColumnTerm(
        checks.integer("column", record["column"], at_least=0, at_most=columns - 1),
        checks.one_of("kind", record["kind"], KINDS),
        part,
        knots,
        stored_names(record, "names") if record["names"] else (),
        buckets,
    )


def _pair_term(record: dict[str, Any], singles: Sequence[ColumnTerm]) -> PairTerm:
    a, b = (
        checks.integer("term", t, at_least=0, at_most=len(singles) - 1) for t in record["terms"]
    )
    first, second = (
        np.array([checks.integer("level", v, at_least=0, at_most=len(own)) for v in own])
        for own in record["levels"]
    )
    if (len(first), len(second)) != (singles[a].size, singles[b].size):
        raise ValueError("a pair's levels do not match its terms")
    return PairTerm((a, b), (first, second))
