"""The model of `fit_table` and `dpshift fit`, and its JSON file.

From format version 3 it is an additive model. Before, it was a linear one of hashed features.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.files import read_bytes
from dpshift.margin.additive.figures import PaidFigures, PaidScore
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.terms import ColumnTerm
from dpshift.margin.model import LinearModel
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.release import model_files
from dpshift.release.inputs import InputSpec
from dpshift.release.model_files import stored_array, stored_names
from dpshift.release.prediction import PrivateModel
from dpshift.release.rows import Label, declared_classes
from dpshift.release.tables.additive import TermEncoder
from dpshift.release.tables.labelled import LabelSpec
from dpshift.release.tables.spec import TableSpec
from dpshift.storage.files import write_text
from dpshift.version import __version__

FORMAT, FORMAT_VERSION = "dpshift table model", 3

# What the guarantee of a seeded fit does not cover.
SEED = "anyone who knows or finds the seed; fit without --seed to release"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableModel(PrivateModel):
    """A private model of a table's rows, as `fit_table` and `dpshift fit` make it.

    Everything in it is public input or is covered by `guarantee`, so it can be handed to others.
    If the fit was given a seed, the guarantee's epsilon is infinite.

    Attributes:
      target: the label column and its declared classes.
      table_spec: how a new table becomes features.
      linear: the weights of those features.
      ledger: each use of the training rows, with its part of the budget.
      shares: how common each feature is, with noise; None before format version 3.
      figures: its noisy scores on held-out units, if they were asked for.
      class_values: the declared classes, if they were numbers or booleans.

    Example:
      >>> import pathlib, dpshift
      >>> from dpshift.cli import main
      >>> rows = [f"{age},{'yes' if age > 50 else 'no'}" for age in range(20, 80)]
      >>> _ = pathlib.Path("visits.csv").write_text("\\n".join(["age,sick", *rows]))
      >>> flags = "--label sick --classes no,yes --epsilon 1 --out model.json"
      >>> main.run(["fit", "visits.csv", *flags.split()])  # the command `dpshift fit`
      Fitted sick (yes against no) on 60 rows...
      >>> model = dpshift.load_model("model.json")
      >>> model.classes, model.guarantee.epsilon
      (('no', 'yes'), 1.0)
      >>> model.predict_proba("visits.csv").shape
      (60, 2)
      >>> model.save("copy.json")
    """

    target: LabelSpec
    table_spec: TableSpec
    linear: LinearModel
    ledger: Ledger
    shares: np.ndarray | None = None
    figures: PaidFigures | None = None
    class_values: tuple[Label, ...] | None = None

    def __repr__(self) -> str:
        return f"<table model of {self.target.column}: {self.guarantee}>"

    @functools.cached_property
    def input_spec(self) -> InputSpec:  # type: ignore[override]
        """What one row of features looks like, and how rows are read from a table."""
        return InputSpec.of_table(self.table_spec)

    @functools.cached_property
    def classes(self) -> tuple[Label, ...] | None:  # type: ignore[override]
        """The labels that it predicts, of two the positive one last; None for a regression."""
        values = dict(zip(self.target.classes, self.class_values or (), strict=False))
        if values and values.keys() >= set(self.target.outcomes):
            return tuple(values[name] for name in self.target.outcomes)
        return self.target.outcomes or None

    @property
    def additive(self) -> AdditiveModel | None:
        """The terms with their weights; None before format version 3."""
        if self.shares is None or not isinstance(encoder := self.table_spec.encoder, TermEncoder):
            return None
        return AdditiveModel(encoder.names, encoder.terms, self.linear, self.shares)

    @property
    def guarantee(self) -> Guarantee:
        """The (epsilon, delta) guarantee of the whole fit."""
        return self.ledger.guarantee

    @property
    def statement(self) -> str:
        """The guarantee in words, with a line for each use of the training rows."""
        return f"Guarantee: {self.ledger}"

    def classify(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's index in `classes`, and its probabilities, for rows of features."""
        if self.target.is_regression:
            raise DpshiftError("a regression has no classes or probabilities; use predict")
        return self.linear.predict(x), self.linear.probabilities(x)

    def numbers(self, x: Any) -> np.ndarray:
        """Returns a regression's prediction for each row of features."""
        return self.linear.log_odds(x)[:, 0]

    def predict(
        self, x: Any, *, accept: Collection[str] = (), layout: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Predicts each row's class, or for a regression its number. This spends no budget.

        Args:
          x: a DataFrame, or the path of a table's file. Columns are matched by name.
          accept: columns that may have another form than they had in training.
          layout: as in `fit_table`, where it is not that of the training table.

        Raises:
          DpshiftError: if a column is missing, or most of its cells have changed form.
        """
        if self.target.is_regression:
            return self.numbers(self._rows(x, accept, layout))
        return super().predict(x, accept=accept, layout=layout)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a JSON file, in one piece or not at all.

        Args:
          path: the file. An earlier table model there is replaced.

        Raises:
          DpshiftError: if any other file is at `path`, or its folder does not exist.
        """
        path = Path(path).expanduser()
        model_files.check_destination(path, "table model", is_model)
        # A line for each field, so that `head` shows the guarantee.
        record = _as_record(self).items()
        fields = (f' "{name}": {json.dumps(value, allow_nan=False)}' for name, value in record)
        write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


def is_model(path: Path) -> bool:
    """Says whether a file begins like a table model. A damaged one counts too."""
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(100)


def load(path: Path) -> TableModel:
    """Reads a table model's file, for `load_model`."""
    raw = read_bytes(path)
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError) as error:
        if is_model(path):
            raise model_files.damaged(
                path, FORMAT, "it is cut short or is not valid JSON"
            ) from error
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise DpshiftError(
            f"{path} is not a dpshift model; name the file that `dpshift fit` or `dpshift train` "
            "wrote, before any file of new rows"
        )
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DpshiftError(f"{path} has format version {version}; upgrade dpshift to read it")
    with model_files.reporting_damage(path, FORMAT):
        checks.integer("format_version", version, at_least=1)
        return _from_record(record)


def _as_record(model: TableModel) -> dict[str, Any]:
    linear, ledger, figures = model.linear, model.ledger, model.figures
    is_seeded = SEED in ledger.not_covered
    version = model.table_spec.encoder.cell_rules  # as in versions 1 and 2
    own: dict[str, Any] = {"margin": float(linear.margin)}
    if model.shares is not None:
        version = FORMAT_VERSION
        own = {
            "held_out_ledger": [charge._asdict() for charge in ledger.held_out],
            "threshold_delta": ledger.threshold_delta,
            "figures": figures
            and figures._asdict() | {"scores": [score._asdict() for score in figures.scores]},
            "class_values": model.class_values,
            "shares": model.shares.tolist(),
        }
    return {
        "format": FORMAT,
        "format_version": version,
        "dpshift_version": __version__,
        "statement": str(ledger.guarantee),
        "neighbours": ledger.neighbours,
        "guarantee": ledger.guarantee.as_record() | ({"epsilon": None} if is_seeded else {}),
        "seeded": is_seeded,
        "ledger": [{"purpose": purpose, "mu": float(mu)} for purpose, mu in ledger.charges],
        "target": dataclasses.asdict(model.target),
        **own,
        "intercept": linear.intercept.tolist(),
        "cut": linear.cut.tolist(),
        **model.table_spec.as_record(),
        "weights": linear.weights.T.tolist(),
    }


def _from_record(record: dict[str, Any]) -> TableModel:
    table_spec, stored = TableSpec.from_record(record), record["target"]
    encoder = table_spec.encoder
    is_regression = isinstance(encoder, TermEncoder) and stored["classes"] == []
    target = LabelSpec(
        **stored | {"classes": () if is_regression else stored_names(stored, "classes")}
    )
    scores = len(target.outcomes) if len(target.outcomes) > 2 else 1
    ledger = _stored_ledger(record)
    linear = LinearModel(
        weights=stored_array(record, "weights", (scores, encoder.size)).T,
        intercept=stored_array(record, "intercept", (scores,)),
        cut=stored_array(record, "cut", (scores,)),
        margin=float(record.get("margin", math.nan)),
        charges=ledger.charges,
    )
    if not isinstance(encoder, TermEncoder):
        return TableModel(target, table_spec, linear, ledger)
    bins = sum(term.size for term in encoder.terms if isinstance(term, ColumnTerm))
    if (shares := stored_array(record, "shares", (bins,))).min() < 0:
        raise ValueError("a share is negative")
    values = record["class_values"] and declared_classes(record["class_values"])
    if figures := record["figures"]:
        listed = tuple(PaidScore(**score) for score in figures["scores"])
        figures = PaidFigures(**figures | {"scores": listed})
        str(figures)  # which fails on a field of the wrong type
    return TableModel(target, table_spec, linear, ledger, shares, figures, values)


def _stored_ledger(record: dict[str, Any]) -> Ledger:
    """Making a ledger refuses charges that exceed the stated guarantee."""
    charges, held_out = (
        tuple(Charge(**charge) for charge in listed)
        for listed in (record["ledger"], record.get("held_out_ledger", ()))
    )
    threshold_delta = checks.number("threshold_delta", record.get("threshold_delta", 0), at_least=0)
    # A seeded fit's epsilon is null, or in an older file that of an unseeded fit.
    stated = record["guarantee"] | ({"epsilon": math.inf} if record["seeded"] else {})
    ledger = Ledger(Guarantee(**stated), charges, (), threshold_delta, held_out)
    return ledger.without_covering(SEED) if record["seeded"] else ledger
