"""Fits an additive model to a raw table: `fit_table`, and the work of `dpshift fit`.

The profile and the model share one budget in Gaussian DP. Figures come from other units, which the
model never sees, so each unit pays for only one of the two.
"""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import fold, identity
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.frames import cell_text
from dpshift.margin.additive import fit as additive
from dpshift.margin.additive.figures import paid_figures
from dpshift.margin.additive.fit import LabelledRows
from dpshift.margin.additive.survey import Declared, declared_name
from dpshift.margin.additive.terms import encode
from dpshift.margin.budget import RunningBudget
from dpshift.margin.fit import cautions
from dpshift.margin.goal import Goal
from dpshift.privacy import keys
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Ledger
from dpshift.release import ledger_file
from dpshift.release.rows import Label, declared_classes
from dpshift.release.table_model import SEED, TableModel
from dpshift.release.tables import profile
from dpshift.release.tables.additive import TermEncoder
from dpshift.release.tables.encoder import CELL_RULES
from dpshift.release.tables.labelled import ColumnRoles, GroupSpec, LabelSpec, TrainingTable
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import TableSpec

TASKS = ("classification", "regression")
HELD_OUT = 0.2  # the share of the units that figures come from, by default
# The most that the profile takes of mu squared: as a rule, and for a small table.
_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE = 0.02, 0.1


def fit_table(
    table: Any,
    *,
    label: str,
    classes: Sequence[Label] | None = None,
    epsilon: float,
    delta: float = 1e-5,
    task: str = "classification",
    unit: str | None = None,
    positive: Label | None = None,
    drop: Sequence[str] = (),
    text: Sequence[str] = (),
    categorical: Sequence[str] = (),
    categories: Mapping[str, Sequence[Any]] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    threshold: float | str = "auto",
    class_weight: str | Mapping[Label, float] | None = None,
    figures: bool | float = False,
    groups: str | None = None,
    group_names: Sequence[Label] = (),
    ledger: str | os.PathLike[str] | None = None,
    total_epsilon: float | None = None,
    layout: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> TableModel:
    """Fits a private model that `explain` can show to a raw table, as `dpshift fit` does.

    It needs no column types, bounds or encoding. The fit is (epsilon, delta)-DP for each row, or
    for each person if `unit` is given, and that covers all that the model holds. The column names,
    the number of units and the other arguments are public: never take one from the rows.

    Args:
      table: a pandas or Polars DataFrame, or the path of a CSV, TSV, Excel or Parquet file.
      label: the column to predict. A row whose label is blank is left out, and is still counted.
      classes: every label that can occur. Of two, the second is the positive one.
      epsilon, delta: the whole budget. Delta should be well below 1 / units.
      task: "classification", or "regression" to predict a number, without `classes`.
      unit: the column of person ids, to protect all of a person's rows together.
      positive: the class to detect, against all the others.
      drop, text, categorical: columns to leave out, to read only as words, and to read with each
        cell as one category, numbers too.
      categories: for some columns, values that are public, so that they may be shown by name. A
        frame's own list of categories comes from its rows, and does not count.
      bounds: for some columns, the lowest and the highest number, if those are public.
      threshold: "accuracy" predicts the likeliest class, "balanced" favours balanced accuracy, and
        "auto" does so only where a rare class would be missed. A number is the probability from
        which the positive class is predicted.
      class_weight: "balanced", or a weight for some of the classes.
      figures: True, or the share of the units in place of a fifth, holds units out of the fit to
        score it. The model stores the noisy `figures`, which may be handed over.
      groups, group_names: a column and some of its values, to get figures for each of them too.
      ledger: a file that adds up the fits on these people, and refuses one that passes its total.
      total_epsilon: that total, which a new ledger needs.
      layout: any of "sheet", "columns", "delimiter", "decimal", "dates", "quoting" and "encoding",
        as the flags of those names take them.
      seed: makes the noise repeatable, and so voids the guarantee.

    Returns:
      A model with `predict`, `predict_proba`, `classes`, `guarantee`, `statement`, `figures` and
      `save`. `load_model` opens its file.

    Raises:
      DpshiftError: if the table or an argument is malformed, or the ledger's total would be passed.

    Example:
      >>> import numpy as np, pandas as pd, dpshift
      >>> ages = np.random.default_rng(0).integers(20, 90, 2000)
      >>> visits = pd.DataFrame({"age": ages, "ward": "surgery", "sick": ages > 55})
      >>> model = dpshift.fit_table(visits, label="sick", classes=[False, True], epsilon=4)
      >>> model.predict(pd.DataFrame({"age": [25, 85], "ward": "surgery"})).tolist()
      [False, True]
    """
    values = None if classes is None else declared_classes(classes)
    names = tuple(map(cell_text, values or ()))
    target = target_of(task, _column("label", label), names, cell_text(positive) or None)
    roles = ColumnRoles(
        target,
        None if unit is None else _column("unit", unit),
        text=_texts(text),
        categorical=_texts(categorical),
        drop=_texts(drop),
        bounds=[(name, *_ends(name, ends)) for name, ends in _items("bounds", bounds)],
        categories={name: _texts(own) for name, own in _items("categories", categories)},
    )
    if isinstance(class_weight, Mapping):
        class_weight = {cell_text(name): weight for name, weight in class_weight.items()}
    settings = FitSettings(
        epsilon,
        delta,
        goal_of(target, threshold, class_weight),
        held_out=HELD_OUT * figures if isinstance(figures, bool) else figures,
        groups=groups_of(
            None if groups is None else _column("groups", groups), _texts(group_names)
        ),
        ledger=None if ledger is None else Path(ledger).expanduser(),
        total_epsilon=total_epsilon,
        seed=seed,
    )
    data = settings.read(table, roles, Dialect.of(layout))
    model = fit_checked(data, settings)
    return dataclasses.replace(model, class_values=None if values == names else values)


def _column(argument: str, name: Any) -> str:
    """Returns a column's name. Its cells, given by mistake, must not show in a message."""
    if not np.isscalar(name):
        raise DpshiftError(f"{argument} takes a column's name, not a {type(name).__name__}")
    return cell_text(name)


def _texts(values: Any) -> tuple[str, ...]:
    listed = () if values is None else [values] if np.isscalar(values) else values
    return tuple(map(cell_text, listed))


def _items(argument: str, given: Any) -> list[tuple[str, Any]]:
    if not isinstance(given, Mapping | None):
        raise DpshiftError(f"{argument} must be a dict by column name")
    return [(cell_text(name), value) for name, value in (given or {}).items()]


def _ends(name: str, ends: Any) -> tuple[float, float]:
    if np.shape(ends) != (2,):
        raise DpshiftError(f"the bounds of {name} must be a pair (lowest, highest), not {ends!r}")
    return ends[0], ends[1]


def target_of(task: str, label: str, classes: tuple[str, ...], positive: str | None) -> LabelSpec:
    """Checks what the user said of the column to predict."""
    if checks.one_of("--task", task, TASKS) == "regression":
        if classes or positive is not None:
            raise DpshiftError("a regression has no classes; leave --classes and --positive out")
    elif not classes:
        raise DpshiftError(
            "missing --classes; list every label that can occur, or for a number pass --task "
            "regression"
        )
    return LabelSpec(label, classes, positive)


def groups_of(column: str | None, names: tuple[str, ...]) -> GroupSpec | None:
    """Checks the groups that the user wants figures for."""
    if (column is None) != (not names):
        raise DpshiftError(
            "--groups and --group_names go together; name the column and its values, as in "
            "--groups region --group_names north,south"
        )
    return None if column is None else GroupSpec(column, names)


def goal_of(target: LabelSpec, threshold: Any, class_weight: Any) -> Goal | None:
    """Checks the threshold and the class weights. A mapping names classes as text."""
    outcomes = target.outcomes
    if target.is_regression:
        if threshold != "auto" or class_weight:
            raise DpshiftError("a regression has no classes; leave --threshold and weights out")
        return None
    if isinstance(threshold, str):
        checks.one_of("--threshold", threshold, ("auto", "accuracy", "balanced"))
    elif len(outcomes) > 2:
        raise DpshiftError("a probability as --threshold needs two classes, or --positive")
    else:
        checks.number("--threshold", threshold, above=0, below=1)
    if isinstance(class_weight, Mapping):
        weights = dict.fromkeys(map(identity, outcomes), 1.0)
        for name, weight in class_weight.items():
            if identity(name) not in weights:
                raise DpshiftError(
                    "--class_weight takes `balanced`, or CLASS=WEIGHT for classes among "
                    f"{', '.join(outcomes)}; not {name!r}"
                )
            weights[identity(name)] = checks.number(f"the weight of {name}", weight, above=0)
        class_weight = list(weights.values())
    cut = None if threshold == "accuracy" else threshold
    return Goal.checked(len(outcomes), class_weight, "auto", cut)


@dataclasses.dataclass(frozen=True)
class FitSettings:
    """The checked arguments of `fit_table` that do not describe the table.

    `held_out` is the share of the units that figures come from. `method` is one of
    `margin.fit.METHODS`.
    """

    epsilon: float
    delta: float
    goal: Goal | None = None
    held_out: float = 0.0
    groups: GroupSpec | None = None
    ledger: Path | None = None
    total_epsilon: float | None = None
    seed: int | None = None
    method: str = "default"

    def __post_init__(self) -> None:
        checks.number("--epsilon", self.epsilon, above=0, at_most=1e4)
        checks.number("--delta", self.delta, above=0, below=1)
        checks.number("the share that is held out", self.held_out, at_least=0, at_most=0.5)
        if self.groups and not self.held_out:
            object.__setattr__(self, "held_out", HELD_OUT)
        if self.total_epsilon is not None:
            checks.number("--total_epsilon", self.total_epsilon, above=0, at_most=1e4)
            if not self.ledger:
                raise DpshiftError("--total_epsilon needs --ledger; name the ledger's file")
        if self.seed is not None:
            checks.integer("--seed", self.seed, at_least=0)
            if self.ledger:
                raise DpshiftError("a fit with --seed has no epsilon to enter; leave one out")

    def read(self, table: Any, roles: ColumnRoles, dialect: Dialect) -> TrainingTable:
        """Reads and checks the training table, and warns of a poor budget. It spends nothing."""
        additive.check_method(self.method, self.goal)
        data = TrainingTable.read(table, roles, dialect, self.groups, allows_blanks=True)
        additive.check_size(data.units, len(roles.target.outcomes), self.mu)
        if self.held_out and data.units.count < 2:
            raise DpshiftError("figures need two or more units; give more rows")
        if self.seed is not None:
            warnings.warn("--seed voids the guarantee; fit without it to release", stacklevel=3)
        for caution in cautions(self.epsilon, self.delta, data.units):
            warnings.warn(caution, stacklevel=3)
        return data

    @property
    def mu(self) -> float:
        """The budget in Gaussian DP. It leaves the part of delta that a ledger file keeps."""
        return ledger_file.noise_mu(self.epsilon, self.delta)


def fit_checked(data: TrainingTable, settings: FitSettings) -> TableModel:
    """Enters the fit in the ledger file, if there is one, and then spends the budget."""
    target, unit = data.roles.target, unit_name(data.roles.unit)
    guarantee = Guarantee(float(settings.epsilon), float(settings.delta), "Gaussian DP", unit)
    names_delta, key = additive.NAMES_DELTA * settings.delta, keys.key_from(settings.seed)
    if settings.ledger:
        ledger_file.charge(
            settings.ledger, settings.total_epsilon, guarantee, target.column, names_delta
        )
    budget, scoring = (RunningBudget(own, settings.mu) for own in jax.random.split(key))
    rows = LabelledRows(data.columns, data.labels, data.units)
    if settings.held_out:
        count = max(round(settings.held_out * rows.units.count), 1)
        is_held_out, held_out, rows = rows.split(scoring.key(), count)
    rows = additive.counted_sample(budget, rows)

    usual, most = (budget.mu * s**0.5 for s in (_USUAL_PROFILE_SHARE, _LARGEST_PROFILE_SHARE))
    noisy_profile = None
    mu = profile.mu_to_spend(rows.units.count, len(rows.columns), usual=usual, most=most)
    # A vague profile would notice little, and a small table needs the budget.
    if mu * rows.units.count * profile.VAGUE >= len(rows.columns) ** 0.5:
        part = budget.take(profile.PURPOSE, (mu / budget.mu) ** 2)
        noisy_profile = Profile.private(part.key, data.encoder, rows.columns, rows.units, part.mu)
    model = additive.fit_additive(
        budget,
        rows,
        declared=_declared(data, settings.groups),
        classes=len(target.outcomes),
        threshold_delta=names_delta,
        goal=settings.goal,
        method=settings.method,
    )
    figures = None
    if settings.held_out:
        figures = paid_figures(
            scoring,
            model,
            encode(model.terms, held_out.columns),
            held_out.y,
            held_out.units,
            is_regression=target.is_regression,
            groups=None if data.groups is None else data.groups[is_held_out],
            group_names=settings.groups.names if settings.groups else (),
        )
    ledger = Ledger(guarantee, budget.charges, (), names_delta, scoring.charges)
    ledger = ledger if settings.seed is None else ledger.without_covering(SEED)
    encoder = TermEncoder.of(data.encoder.names, data.encoder.kinds, model.terms, CELL_RULES)
    table_spec = TableSpec(data.dialect, encoder, noisy_profile)
    return TableModel(target, table_spec, model.linear, ledger, model.shares, figures)


def _declared(data: TrainingTable, groups: GroupSpec | None) -> dict[str, Declared]:
    """What the user said of each column. The names of groups are public too."""
    bounds = {fold(name): (float(low), float(high)) for name, low, high in data.roles.bounds}
    listed = {fold(name): list(values) for name, values in data.roles.categories.items()}
    if groups:
        listed.setdefault(fold(groups.column), []).extend(groups.names)
    found = {}
    for name, kind in zip(data.encoder.names, data.encoder.kinds, strict=True):
        names = {declared_name(value, kind) for value in listed.get(name, ())}
        found[name] = Declared(kind, bounds.get(name), tuple(sorted(filter(None, names))))
    return found
