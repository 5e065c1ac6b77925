"""`explain`: what a table's model has learnt, as text, as DataFrames and as an offline page."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect
from dpshift.margin.additive import effects
from dpshift.margin.additive.effects import TermEffects
from dpshift.margin.additive.figures import PaidFigures
from dpshift.margin.additive.frames import columns_of
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.terms import encode
from dpshift.margin.model import class_probabilities
from dpshift.privacy.ledger import Ledger
from dpshift.release.loading import load_model
from dpshift.release.table_model import TableModel
from dpshift.release.tables.spec import read_like
from dpshift.report import explanation_page

_SHOWN = 15  # lines of a printed list


class Reasons(NamedTuple):
    """Why one row got its prediction. `str` gives it in words. The row itself is not protected.

    Attributes:
      prediction: the class or the number.
      scored, probability: the class that `effects` are for, and its probability; None for a
        regression.
      score: what `effects` add to, in words.
      baseline: the average score. With the effects it adds up to the row's.
      effects: by term, strongest first: the row's `value`, and its `effect`.
    """

    prediction: Any
    scored: Any
    probability: float | None
    score: str
    baseline: float
    effects: pd.DataFrame

    @property
    def summary(self) -> str:
        """The prediction and the sum behind it, in a sentence or two."""
        total = self.baseline + self.effects.effect.sum()
        sums = f"is {self.baseline:.4g} on average, and these effects bring it to {total:.4g}."
        if self.probability is None:
            return f"The prediction {sums}"
        return (
            f"Predicted: {self.prediction}. The score ({self.score}) {sums} The probability of "
            f"{self.scored} is {self.probability:.3f}."
        )

    def __str__(self) -> str:
        shown, rest = self.effects[:_SHOWN], self.effects.effect[_SHOWN:]
        rows = [(term, f"{effect:+.3g}", value) for term, value, effect in shown.itertuples()]
        rows += [(f"{len(rest)} more", f"{rest.sum():+.3g}", "")] if len(rest) else []
        return "\n".join([self.summary, *_aligned(rows)])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What `explain` returns. `str` gives a summary. The model's guarantee covers all of it.

    Attributes:
      model: the terms and their weights.
      label: what is predicted.
      classes: the labels; none for a regression.
      ledger: the model's guarantee, and what it paid for.
      figures: the noisy scores that the model stores, if any.
      read: parses the model's columns in a table of new rows.
    """

    model: AdditiveModel
    label: str
    classes: tuple[Any, ...]
    ledger: Ledger
    figures: PaidFigures | None
    read: Callable[[Any, Dialect, Collection[str]], list[Column]]

    @functools.cached_property
    def terms(self) -> list[TermEffects]:
        """Each term's effects, the most important first."""
        places = {subject: place for place, subject in enumerate(self.importances.index)}
        return sorted(self._terms, key=lambda term: (places[term.subject], -term.variance.sum()))

    @functools.cached_property
    def _terms(self) -> list[TermEffects]:
        return effects.term_effects(self.model)

    @property
    def importances(self) -> pd.Series:
        """For each column and pair, the standard deviation of what it adds to the score."""
        variances = pd.Series([t.variance.mean() for t in self._terms], name="importance")
        totals = variances.groupby(np.array([t.subject for t in self._terms], object)).sum()
        return (totals**0.5).sort_values(ascending=False, kind="stable")

    @property
    def effects(self) -> dict[str, pd.DataFrame]:
        """By term: each `value`, its `number` if it is on a curve, its `share`, and its `effect`.

        With more than two classes there is an `effect_CLASS` for each.
        """
        names = [f"effect_{c}" for c in self.classes] if len(self.classes) > 2 else ["effect"]

        def frame(term: TermEffects) -> pd.DataFrame:
            numbers = np.append(term.knots, [np.nan] * (len(term.labels) - len(term.knots)))
            columns = {"value": term.labels, "number": numbers, "share": term.shares}
            return pd.DataFrame(columns | dict(zip(names, term.effects.T, strict=True)))

        return {term.title: frame(term) for term in self.terms}

    @property
    def score(self) -> str:
        """What an effect is measured in."""
        if not self.classes:
            return f"units of {self.label}"
        if len(self.classes) > 2:
            return "scores, whose difference is the log-odds of one class against another"
        return f"log-odds of {self.classes[1]}"

    def reasons(
        self, table: Any, row: int = 0, *, accept: Collection[str] = (), **layout: Any
    ) -> Reasons:
        """Splits one prediction into the effects of its row's cells.

        Args:
          table: a DataFrame, or the path of a table's file, with the model's columns.
          row: the position of the row, from 0.
          accept: columns that may have another form than they had in training.
          **layout: of the file, as in `fit_table`.
        """
        columns = self.read(table, Dialect.of(layout), accept)
        if checks.integer("row", row, at_least=0) >= (count := len(columns[0].codes)):
            raise DpshiftError(f"the table has only {count:,} rows; choose one of them")
        x = encode(self.model.terms, [column.keeping(np.array([row])) for column in columns])
        baseline, added = effects.contributions(self.model, x)
        scores, signs, probability = self.model.linear.log_odds(x), np.ones(1), None
        prediction, score, about = float(scores[0, 0]), self.score, None
        if self.classes:
            number = int(self.model.linear.predict(x)[0])
            prediction, scored = self.classes[number], 1
            if len(self.classes) > 2:  # one class's score alone says nothing
                each = np.eye(len(self.classes))
                rival = int(np.where(each[number], -np.inf, scores[0]).argmax())
                scored, signs = number, each[number] - each[rival]
                score = f"log-odds of {prediction} against {self.classes[rival]}, the runner-up"
            about, probability = self.classes[scored], float(class_probabilities(scores)[0, scored])
        found = pd.DataFrame(
            {"value": effects.cell_labels(self.model, columns, row), "effect": added @ signs},
            [term.title for term in self._terms],
        )
        found = found.sort_values("effect", key=abs, ascending=False, kind="stable")
        return Reasons(prediction, about, probability, score, float(baseline @ signs), found)

    def save(self, path: str | os.PathLike[str], reasons: Reasons | None = None) -> None:
        """Writes a page that needs no network.

        Args:
          path: the HTML file. An earlier explanation there is replaced, and no other file.
          reasons: those of one prediction, to show too. The guarantee does not cover their row.
        """
        explanation_page.write(Path(path).expanduser(), self, reasons)

    def __repr__(self) -> str:
        return f"<explanation of the model of {self.label}>"

    def __str__(self) -> str:
        importances, leading = self.importances, {t.subject: t for t in self.terms[::-1]}
        rows = [
            (subject, f"{importance:.3g}", _extremes(leading[subject], self.classes))
            for subject, importance in importances[:_SHOWN].items()
        ]
        rest = importances[_SHOWN:]
        rows += [(f"{len(rest)} more", f"{rest.max():.3g}", "or less")] if len(rest) else []
        lines = [
            f"The model of {self.label}: {self.ledger.guarantee}",
            f"\nEffects, against the average, are in {self.score}. Importance is their spread.",
            *_aligned([("", "importance", "lowest and highest effect"), *rows]),
        ]
        return "\n".join([*lines, *([f"\n{self.figures}"] if self.figures else [])])


def _extremes(term: TermEffects, classes: tuple[Any, ...]) -> str:
    """Names the weakest and the strongest of the entries that are not rare."""
    is_common = term.shares[len(term.knots) :] >= (0 if term.is_text else 0.02)
    usual = np.flatnonzero(np.append(term.is_inside, is_common))
    if len(usual) < 2:
        return "its values are not common enough to be named"
    score = int(term.variance.argmax())
    own = term.effects[:, score]
    ends = (usual[own[usual].argmin()], usual[own[usual].argmax()])
    found = ", ".join(f"{own[end]:+.3g} at {term.labels[end]}" for end in ends)
    part = "" if term.title == term.subject else f"{term.title}: "
    return part + found + (f" (for {classes[score]})" if len(classes) > 2 else "")


def _aligned(rows: list[tuple[str, str, str]]) -> list[str]:
    """A name, a number and a note on each line. No cell can send codes to a terminal."""
    width = max(len(name) for name, _, _ in rows)
    lines = (f"  {name:{width}}  {number:>10}  {note}".rstrip() for name, number, note in rows)
    return ["".join(c if c.isprintable() else "?" for c in line) for line in lines]


def explain(model: Any) -> Explanation:
    """Shows what a table's model has learnt. It reads only the model, so it spends no budget.

    A category or word is shown by name only if it was declared, or passed the fit's paid threshold.

    Args:
      model: one from `fit_table`, the path of its file, or an `AdaptiveMarginClassifier` or
        `AdditiveRegressor` that was fitted on a DataFrame.

    Returns:
      An explanation to print. It has each column's `importances` and `effects`, `reasons(table,
      row)` for one prediction, and `save(path)` to write a page.

    Raises:
      DpshiftError: if the model is of another kind, or was fitted before format version 3.

    Example:
      >>> import numpy as np, pandas as pd, dpshift
      >>> ages = np.random.default_rng(0).integers(20, 90, 2000)
      >>> visits = pd.DataFrame({"age": ages, "ward": ["east", "west"] * 1000, "sick": ages > 55})
      >>> model = dpshift.fit_table(visits, label="sick", classes=[False, True], epsilon=4)
      >>> explanation = dpshift.explain(model)
      >>> explanation.importances.index[0], explanation.effects["ward"].value.tolist()[:2]
      ('age', ['east', 'west'])
      >>> explanation.save("page.html", explanation.reasons(visits, row=0))
    """
    model = load_model(model) if isinstance(model, str | os.PathLike) else model
    if isinstance(model, TableModel):
        if not model.additive:
            raise DpshiftError(
                "this model holds only hashed weights, as files before version 3 do; fit it again"
            )
        spec = model.table_spec

        def read(table: Any, given: Dialect, accept: Collection[str]) -> list[Column]:
            rows = read_like(table, spec.encoder.names, given, spec.dialect)
            return spec.checked_columns(rows, accept)

        classes = model.classes or ()
        return Explanation(
            model.additive, model.target.column, classes, model.ledger, model.figures, read
        )
    if not (additive := getattr(model, "additive_", None)):
        raise DpshiftError(
            "only the model of a raw table can be explained; make one with `dpshift fit`, with "
            "fit_table, or by fitting an estimator on a DataFrame"
        )

    def read_frame(table: Any, given: Dialect, accept: Collection[str]) -> list[Column]:
        return columns_of(read_like(table, additive.columns, given, given), additive.columns)

    classes = tuple(getattr(model, "classes_", np.zeros(0)).tolist())
    return Explanation(additive, "y", classes, model.ledger_, None, read_frame)
