"""The additive model for the scikit-learn estimators, whose rows come as a DataFrame."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from dpshift.checks import DpshiftError
from dpshift.data.readers.columns import Column, parse_columns
from dpshift.data.readers.delimited import Dialect, Table
from dpshift.data.readers.frames import column_names, is_frame
from dpshift.data.readers.sources import read_source
from dpshift.margin.additive import fit
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.survey import Declared
from dpshift.margin.additive.terms import encode
from dpshift.margin.budget import RunningBudget
from dpshift.margin.goal import Goal
from dpshift.privacy.units import Units


def as_table(x: Any, wanted: tuple[str, ...] = ()) -> Table:
    """Reads a DataFrame, or a dense array. Columns without names go by their positions."""
    if sparse.issparse(x):
        raise DpshiftError("sparse rows are not a table; give a DataFrame or a dense array")
    x = x if is_frame(x) else pd.DataFrame(x)
    if len(are_text := {isinstance(name, str) for name in column_names(x)}) > 1:
        raise DpshiftError("only some of X's column names are text; use X.rename(columns=str)")
    if are_text == {False}:
        x = x.set_axis(range(x.shape[1]), axis=1)
    table = read_source(x, wanted, Dialect())
    if not table.columns:
        raise DpshiftError("X has no named column; name those to learn from")
    return table


def columns_of(table: Table, names: Sequence[str]) -> list[Column]:
    """Parses columns for an estimator, which has no flags to settle a cell with two readings."""
    try:
        return parse_columns(table, names, (), in_utc=True)
    except DpshiftError as error:
        problem = str(error).partition(";")[0]
        raise DpshiftError(
            f"{problem}; convert that text to numbers or dates, or give fit_table a layout"
        ) from None


def known_labels(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows have a label, and those labels as plain values.

    One gap turns a column of whole numbers into floats, which must not show in the classes.
    """
    if np.ndim(y) == 0 or np.shape(y) not in ((rows,), (rows, 1)):
        raise DpshiftError(f"y must hold a label for each of {rows} rows, not {np.shape(y)}")
    values = np.asarray(y, object).ravel()
    is_known = ~pd.isna(values)
    is_known[is_known] = values[is_known] != ""
    if not is_known.any():
        raise DpshiftError("y is blank; fill it in")
    plain = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values[is_known]]
    # Or one row would change the type of all the others' labels.
    if len({(isinstance(v, str), isinstance(v, bool | np.bool_)) for v in plain}) > 1:
        raise DpshiftError("y mixes text, numbers or booleans; convert it to one type")
    return is_known, np.array(plain)


def fit_frame(
    key: jax.Array,
    table: Table,
    y: np.ndarray,
    *,
    classes: int,
    mu: float,
    threshold_delta: float,
    units: Units,
    goal: Goal | None = None,
) -> AdditiveModel:
    """Runs `fit_additive` on all of a table's columns, with nothing declared about them."""
    fit.check_size(units, classes, mu)
    names, budget = sorted(table.columns), RunningBudget(key, mu)
    rows = fit.counted_sample(budget, fit.LabelledRows(columns_of(table, names), y, units))
    declared = dict.fromkeys(names, Declared())
    return fit.fit_additive(
        budget, rows, declared=declared, classes=classes, threshold_delta=threshold_delta, goal=goal
    )


def bins_of_frame(model: AdditiveModel, x: Any) -> sparse.csr_array:
    """Returns the (rows, bins) matrix of new rows, for a model from `fit_frame`."""
    if not is_frame(x) and set(model.columns) != set(map(str, range(len(model.columns)))):
        raise DpshiftError("the model was fitted on named columns; give it a DataFrame of them")
    return encode(model.terms, columns_of(as_table(x, model.columns), model.columns))
