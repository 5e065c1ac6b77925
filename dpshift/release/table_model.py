"""The model of `dpshift fit`: a private linear classifier of a raw table, and its JSON file.

The columns' quantiles, their profile and the classifier share one budget in Gaussian DP.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.files import read_bytes
from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.release import model_files
from dpshift.release.inputs import InputSpec
from dpshift.release.model_files import stored_array, stored_names
from dpshift.release.prediction import PrivateModel
from dpshift.release.rows import Label
from dpshift.release.tables import profile, quantiles
from dpshift.release.tables.encoder import TableEncoder
from dpshift.release.tables.labelled import LabelSpec, TrainingTable
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import TableSpec
from dpshift.storage.files import write_text
from dpshift.version import __version__

FORMAT, FORMAT_VERSION = "dpshift table model", 2

# What the guarantee of a seeded fit does not cover.
_SEED = "anyone who knows or finds the seed; fit without --seed to release"
# The most that the profile takes of mu squared: as a rule, and for a small table.
_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE = 0.02, 0.1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableModel(PrivateModel):
    """A private linear classifier of a table's rows, as `dpshift fit` makes it.

    Everything in it is public input or is covered by `guarantee`, so it can be handed to others.
    If the fit was given a seed, the guarantee's epsilon is infinite.

    Attributes:
      target: the label column and its declared classes.
      table_spec: how a new table becomes features.
      linear: the classifier of those features.
      ledger: each use of the training rows, with its part of the budget.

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

    def __repr__(self) -> str:
        return f"<table model of {self.target.column}: {self.guarantee}>"

    @functools.cached_property
    def input_spec(self) -> InputSpec:  # type: ignore[override]
        """What one row of features looks like, and how rows are read from a table."""
        return InputSpec.of_table(self.table_spec)

    @functools.cached_property
    def classes(self) -> tuple[Label, ...]:  # type: ignore[override]
        """The labels that the model predicts. Of two, the second is the positive one."""
        return self.target.outcomes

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
        return self.linear.predict(x), self.linear.probabilities(x)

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


def fit_table(
    data: TrainingTable,
    *,
    epsilon: float,
    delta: float,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> TableModel:
    """Fits a linear classifier to a table, with (epsilon, delta)-DP for each of its units.

    The quantiles and the profile each take a share of the budget that follows from public numbers,
    and the classifier gets the rest.

    Args:
      data: the checked training table.
      epsilon: the whole budget.
      delta: should be well below 1 / units.
      seed: makes the noise repeatable, and so voids the guarantee.
      options: further arguments of `fit_linear`.
    """
    mu = gaussian_mu(epsilon, delta)
    knots_key, classifier_key, profile_key = jax.random.split(keys.key_from(seed), 3)
    encoder, charges = _with_private_knots(knots_key, data, mu)

    usual, most = (mu * math.sqrt(s) for s in (_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE))
    profile_mu = profile.mu_to_spend(data.units.count, len(data.columns), usual=usual, most=most)
    noisy_profile = None
    if profile_mu:
        noisy_profile = Profile.private(profile_key, encoder, data.columns, data.units, profile_mu)
        charges.append(Charge(profile.PURPOSE, profile_mu))

    linear = fit_linear(
        classifier_key,
        encoder.transform(data.columns),
        data.labels,
        classes=len(data.roles.target.outcomes),
        mu=math.sqrt(mu**2 - sum(charge.mu**2 for charge in charges)),
        units=data.units,
        rescale_columns=False,
        **options or {},
    )
    unit = unit_name(data.roles.unit)
    ledger = Ledger.of([*charges, *linear.charges], epsilon=epsilon, delta=delta, unit=unit)
    ledger = ledger if seed is None else ledger.without_covering(_SEED)
    table_spec = TableSpec(data.dialect, encoder, noisy_profile)
    return TableModel(data.roles.target, table_spec, linear, ledger)


def _with_private_knots(
    key: jax.Array, data: TrainingTable, mu: float
) -> tuple[TableEncoder, list[Charge]]:
    """Adds noisy quantiles for the columns without public bounds. `mu` is the whole budget."""
    encoder = data.encoder
    # Any column may hold numbers: knowing which do would take a look at the rows.
    unknown = [
        index
        for index, kind in enumerate(encoder.kinds)
        if kind == "auto" and not encoder.knots[index].any()
    ]
    share = quantiles.budget_share(mu, data.units.count, len(unknown))
    if not share:
        return encoder, []
    charge = Charge("histograms of the numbers in each column", mu * math.sqrt(share))
    values = [data.columns[index].numbers[data.columns[index].codes] for index in unknown]
    knots = encoder.knots.copy()
    knots[unknown] = quantiles.private_knots(key, values, data.units, charge.mu)
    return dataclasses.replace(encoder, knots=knots), [charge]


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
    linear, ledger = model.linear, model.ledger
    is_seeded = _SEED in ledger.not_covered
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION if model.table_spec.encoder.cell_rules > 1 else 1,
        "dpshift_version": __version__,
        "statement": str(ledger.guarantee),
        "neighbours": ledger.neighbours,
        "guarantee": ledger.guarantee.as_record() | ({"epsilon": None} if is_seeded else {}),
        "seeded": is_seeded,
        "ledger": [{"purpose": purpose, "mu": float(mu)} for purpose, mu in ledger.charges],
        "target": dataclasses.asdict(model.target),
        "margin": float(linear.margin),
        "intercept": linear.intercept.tolist(),
        "cut": linear.cut.tolist(),
        **model.table_spec.as_record(),
        "weights": linear.weights.T.tolist(),
    }


def _from_record(record: dict[str, Any]) -> TableModel:
    target = LabelSpec(**record["target"] | {"classes": stored_names(record["target"], "classes")})
    table_spec = TableSpec.from_record(record)
    scores = 1 if len(target.outcomes) == 2 else len(target.outcomes)
    charges = tuple(Charge(**charge) for charge in record["ledger"])
    linear = LinearModel(
        weights=stored_array(record, "weights", (scores, table_spec.encoder.size)).T,
        intercept=stored_array(record, "intercept", (scores,)),
        cut=stored_array(record, "cut", (scores,)),
        margin=float(record["margin"]),
        charges=charges,
    )
    stated = record["guarantee"]
    if record["seeded"]:  # its epsilon is null, or in an older file that of an unseeded fit
        voided = Guarantee(**stated | {"epsilon": math.inf})
        ledger = Ledger(voided, charges).without_covering(_SEED)
    else:
        ledger = Ledger(Guarantee(**stated), charges)  # which refuses charges that exceed it
    return TableModel(target, table_spec, linear, ledger)
