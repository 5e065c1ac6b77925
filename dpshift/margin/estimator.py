"""The classifier as a scikit-learn estimator.

Pickles name `AdaptiveMarginClassifier` by this module's path, so neither may change.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.persons import person_numbers
from dpshift.data.readers.frames import column_names, is_frame
from dpshift.margin.additive import frames
from dpshift.margin.additive.fit import NAMES_DELTA
from dpshift.margin.classes import NoisyClassCount, class_numbers
from dpshift.margin.fit import cautions, fit_linear
from dpshift.margin.goal import Goal
from dpshift.margin.model import LinearModel
from dpshift.margin.rows import Matrix, as_matrix
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.privacy.units import Units

FORMAT_VERSION = 3
INPUTS = ("auto", "table", "numbers")
_SEEDED = "anyone who knows or finds random_state; leave that at None"
_FEW = 0.02  # a threshold under this share of the units is no cause for a warning
_QUOTED = re.compile(r"(?s)(?<=to float): .*|:?\n(?:array=)?\[.*\]\.?")
_VALIDATION: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": False}


class PrivateEstimator(BaseEstimator):
    """What the classifier and the regressor share: the ledger, and the version of a pickle."""

    epsilon: float
    delta: float
    random_state: Any

    def _ledger(self, charges: Iterable[Charge], units: Units, threshold_delta: float) -> Ledger:
        ledger = Ledger.of(
            charges,
            epsilon=self.epsilon,
            delta=self.delta,
            unit="one row" if units.index is None else "one person",
            threshold_delta=threshold_delta,
        )
        return ledger if self.random_state is None else ledger.without_covering(_SEEDED)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format_version")) > FORMAT_VERSION:
            raise DpshiftError(f"this pickle has format version {version}; upgrade dpshift")
        if version == 1:
            _from_version_1(state)
        if version < 3:  # a classifier, which took only numbers
            state |= {"inputs": "numbers"} | ({"additive_": None} if "coef_" in state else {})
        super().__setstate__(state)


class AdaptiveMarginClassifier(ClassifierMixin, PrivateEstimator):
    """A private classifier with no learning rate, clip norm, bounds or encoding to set.

    An array of numbers gets a linear model. A DataFrame may also hold text, categories, dates and
    gaps, and gets the additive model of `fit_table`, which `explain` can show.

    One `fit` is (epsilon, delta)-DP, with all of its preprocessing and selection, and that covers
    every fitted attribute. The unit is one row, or one person if `fit` gets `groups`. A neighbour
    blanks one unit, and the number of units is public. Each further fit on the same rows, as in
    cross-validation, spends the budget again.

    Args:
      epsilon: the budget of one `fit`.
      delta: the guarantee's delta, which should be well below 1 / units.
      classes: every possible label. None spends part of the budget on a noisy count of the labels
        in `y`, and leaves out the rows of any label that is too rare to be shown.
      method: "default", or "paper" for the algorithm of Wang, Zhu and Wang; see `margin_search`.
      class_weight: None, "balanced" by noisy counts, or a dict from label to weight.
      selection: the score that chooses the margin: "auto", "accuracy", "balanced_accuracy" or
        "brier".
      threshold: None predicts the likeliest class, after class weights. "balanced" suits a rare
        label, and "auto" uses it only where None would miss most of one. A number is the
        probability from which the second of `classes` is predicted.
      rescale_columns: False keeps the columns' relative sizes.
      inputs: "table" for the additive model, or "numbers" for the linear one. "auto" takes a
        DataFrame with named columns as a table, whatever its types are, since one row can change
        those. `method`, `selection` and `rescale_columns` ask for the linear model.
      random_state: None takes a secret key from the operating system. A seed makes the fit repeat,
        and then the ledger's epsilon is infinite.

    Attributes:
      classes_: the labels, sorted.
      additive_: the terms and weights of a table's model, and otherwise None.
      coef_, intercept_: of a linear model, `decision_function` is `X @ coef_.T + intercept_`.
      cut_: adding it to `decision_function` gives calibrated log-odds.
      margin_: the chosen setting, relative to the length of a row; it does not measure the data.
      ledger_: the guarantee, and the cost of every use of the data.
      searches_: with "paper", a `MarginFit` for each row of `coef_`, holding its projection.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> x = np.random.default_rng(0).normal(50, 15, size=(2000, 2))
      >>> y = np.where(x[:, 0] > 50, "yes", "no")
      >>> model = dpshift.AdaptiveMarginClassifier(epsilon=1.0, classes=["no", "yes"]).fit(x, y)
      >>> model.predict(x).shape
      (2000,)
      >>> model.ledger_.guarantee.epsilon
      1.0
    """

    def __init__(
        self,
        *,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        classes: Sequence[Any] | np.ndarray | None = None,
        method: str = "default",
        class_weight: str | Mapping[Any, float] | None = None,
        selection: str = "auto",
        threshold: float | str | None = None,
        rescale_columns: bool = True,
        inputs: str = "auto",
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.classes = classes
        self.method = method
        self.class_weight = class_weight
        self.selection = selection
        self.threshold = threshold
        self.rescale_columns = rescale_columns
        self.inputs = inputs
        self.random_state = random_state

    def fit(self, X: Matrix, y: Any, groups: Any = None) -> Self:
        """Fits the model, which spends the whole (epsilon, delta) budget.

        Args:
          X: a pandas or Polars DataFrame; or (rows, features) finite numbers of any scale, dense
            or sparse.
          y: (rows,) labels, either text or numbers. In a table, a row whose label is missing is
            left out, and is still counted.
          groups: each row's person id. The guarantee then protects all of a person's rows.

        Returns:
          The estimator itself. If the fit fails, an earlier fit is left as it was.

        Raises:
          ValueError: if the data or a parameter is malformed, or fewer than two classes are found.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> x = np.random.default_rng(0).normal(50, 15, size=(2000, 2))
          >>> y = np.where(x[:, 0] > 50, "yes", "no")
          >>> model = dpshift.AdaptiveMarginClassifier(classes=["no", "yes"], random_state=0)
          >>> model.fit(x, y, groups=np.arange(2000) // 2).ledger_.guarantee.unit
          'one person'
        """
        gaussian_mu(self.epsilon, self.delta)  # which checks both
        if is_table := self._reads_a_table(X):
            rows: Any = frames.as_table(X)
            is_known, y = frames.known_labels(y, len(rows.line_numbers))
            rows, units = rows.keeping(is_known), units_of(groups, len(is_known)).keeping(is_known)
        else:
            with errors_without_cells():
                rows, y = check_X_y(X, y, estimator=self, **_VALIDATION)
            rows, units = as_matrix(rows), units_of(groups, len(y))
        key, names_delta = keys.key_from(self.random_state), NAMES_DELTA * self.delta * is_table
        set_aside = NoisyClassCount.delta_within(self.delta) * (self.classes is None)
        mu, charges = gaussian_mu(self.epsilon, self.delta - (set_aside + names_delta)), []
        if self.classes is None:
            key, count_key = jax.random.split(key)
            count = NoisyClassCount.within(mu, set_aside, units.count)
            classes, is_kept = _counted_classes(count_key, count, y, units)
            if not is_kept.all():
                rows, y = rows.keeping(is_kept) if is_table else rows[is_kept], y[is_kept]
            units = units.keeping(is_kept)
            mu, charges = math.sqrt(mu**2 - count.mu**2), [count.charge]
        else:
            classes = self._declared_classes()
        y, additive = class_numbers(y, classes.tolist()), None
        sizes: dict[str, Any] = {"classes": len(classes), "mu": mu, "units": units}
        goal: dict[str, Any] = {
            "class_weight": self._class_weight(classes),
            "selection": self.selection,
            "threshold": self._threshold(classes),
        }
        if is_table:
            sizes |= {"threshold_delta": names_delta, "goal": Goal.checked(len(classes), **goal)}
            model = (additive := frames.fit_frame(key, rows, y, **sizes)).linear
        else:
            sizes |= {"method": self.method, "rescale_columns": self.rescale_columns}
            model = fit_linear(key, rows, y, **sizes, **goal)
        self.ledger_ = self._ledger([*charges, *model.charges], units, set_aside + names_delta)
        for caution in cautions(self.epsilon, self.delta, units):
            warnings.warn(caution, stacklevel=2)
        # Only now, so that a refit that fails leaves the earlier fit whole.
        validate_data(self, X, skip_check_array=True)
        self.classes_, self.margin_, self.searches_ = classes, model.margin, model.searches
        self.additive_, self.cut_ = additive, model.cut
        self.coef_, self.intercept_ = model.weights.T, model.intercept - model.cut
        if additive:  # its weights are not those of the columns
            del self.coef_, self.intercept_
        return self

    def _reads_a_table(self, X: Any) -> bool:
        if self.method == "paper" and not self.rescale_columns:
            warnings.warn('not used, since "paper" rescales none: rescale_columns', stacklevel=3)
        is_linear = (self.method, self.selection, self.rescale_columns) != ("default", "auto", True)
        if checks.one_of("inputs", self.inputs, INPUTS) == "table" and is_linear:
            raise DpshiftError(
                'method, selection and rescale_columns need inputs="numbers"; leave them out'
            )
        is_named = is_frame(X) and any(isinstance(name, str) for name in column_names(X))
        return self.inputs == "table" or (self.inputs == "auto" and is_named and not is_linear)

    def decision_function(self, X: Matrix) -> np.ndarray:
        """Returns the scores that decide each row's class.

        Args:
          X: (rows, features), with the columns that `fit` saw.

        Returns:
          With two classes, (rows,) scores that are positive for `classes_[1]`. With more,
          (rows, classes) scores, of which the highest wins.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> x = np.random.default_rng(0).normal(50, 15, size=(2000, 2))
          >>> y = np.where(x[:, 0] > 50, "yes", "no")
          >>> model = dpshift.AdaptiveMarginClassifier(classes=["no", "yes"], random_state=0)
          >>> (model.fit(x, y).decision_function([[20, 50], [80, 50]]) > 0).tolist()
          [False, True]
        """
        scores = self._linear_model().scores(self._checked_rows(X))
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Matrix) -> np.ndarray:
        """Predicts each row's label. Like all use of a fitted model, this spends no budget.

        Args:
          X: (rows, features), with the columns that `fit` saw.

        Returns:
          (rows,) labels from `classes_`.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> x = np.random.default_rng(0).normal(50, 15, size=(2000, 2))
          >>> y = np.where(x[:, 0] > 50, "yes", "no")
          >>> model = dpshift.AdaptiveMarginClassifier(classes=["no", "yes"], random_state=0)
          >>> model.fit(x, y).predict([[20, 50], [80, 50]]).tolist()
          ['no', 'yes']
        """
        numbers = self._linear_model().predict(self._checked_rows(X))
        return self.classes_[numbers]

    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Returns each class's probability.

        They are calibrated to the training rows' class shares, whatever `class_weight` and
        `threshold` are.

        Args:
          X: (rows, features), with the columns that `fit` saw.

        Returns:
          (rows, classes) probabilities, in the order of `classes_`.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> x = np.random.default_rng(0).normal(50, 15, size=(2000, 2))
          >>> y = np.where(x[:, 0] > 50, "yes", "no")
          >>> model = dpshift.AdaptiveMarginClassifier(classes=["no", "yes"], random_state=0)
          >>> model.fit(x, y).predict_proba([[100, 50]]).round().tolist()
          [[0.0, 1.0]]
        """
        return self._linear_model().probabilities(self._checked_rows(X))

    def _linear_model(self) -> LinearModel:
        """Rebuilt for each call, since scikit-learn's attributes are what a pickle holds."""
        check_is_fitted(self, "classes_")
        if self.additive_:
            return self.additive_.linear
        return LinearModel(self.coef_.T, self.intercept_ + self.cut_, self.cut_)

    def _checked_rows(self, X: Matrix) -> Matrix:
        if self.additive_:
            rows = validate_data(self, X, reset=False, skip_check_array=True)
            return frames.bins_of_frame(self.additive_, rows)
        with errors_without_cells():
            return as_matrix(validate_data(self, X, reset=False, **_VALIDATION))

    def _declared_classes(self) -> np.ndarray:
        given: Any = self.classes
        declared = np.asarray(list(given) if isinstance(given, Set) else given)
        if declared.ndim != 1 or not 2 <= len(declared) == len(pd.unique(declared)):
            raise DpshiftError(f"classes must list two or more labels once, not {given!r}")
        if len({isinstance(label, str) for label in given}) > 1:
            raise DpshiftError(f"classes must be all text or all numbers, not {given!r}")
        return np.sort(declared)

    def _threshold(self, classes: np.ndarray) -> Any:
        """Returns `threshold` for the sorted classes. A number is for the second as declared."""
        is_ordered = self.classes is not None and not isinstance(self.classes, Set)
        is_swapped = is_ordered and np.asarray(self.classes)[1] != classes[1]
        if is_swapped and not isinstance(self.threshold, str | None):
            return 1 - checks.number("threshold", self.threshold, above=0, below=1)
        return self.threshold

    def _class_weight(self, classes: np.ndarray) -> Any:
        if not isinstance(self.class_weight, Mapping):
            return self.class_weight
        labels = classes.tolist()
        if unknown := [label for label in self.class_weight if label not in labels]:
            raise DpshiftError(f"class_weight names {unknown[0]!r}; the classes are {labels}")
        return [self.class_weight.get(label, 1) for label in labels]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.poor_score = self.method == "paper"
        return tags


def _from_version_1(state: dict[str, Any]) -> None:
    """Version 1 gave a finite epsilon beside what it did not cover. Makes it infinite."""
    if (ledger := state.get("ledger_")) and ledger.not_covered:
        state["ledger_"] = ledger.without_covering(*ledger.not_covered)


@contextlib.contextmanager
def errors_without_cells() -> Iterator[None]:
    """Removes the private cells that scikit-learn's error messages quote."""
    try:
        yield
    except TypeError as error:
        if not re.search(r"\bNA(Type)?\b", str(error)):
            raise
        raise DpshiftError(
            "X or y holds pd.NA; fill such cells with a constant, and drop rows without a label"
        ) from error
    except ValueError as error:
        if (message := _QUOTED.sub("", str(error))) == str(error):
            raise
        raise DpshiftError(
            f"X must be a DataFrame with named columns, or real numbers: {message}"
        ) from None


def _counted_classes(
    key: jax.Array, count: NoisyClassCount, y: np.ndarray, units: Units
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels that pass the noisy count, sorted, and which rows have one of them."""
    with warnings.catch_warnings(action="ignore"):  # a warning could give one row away
        check_classification_targets(y)
    seen, codes = np.unique(y, return_inverse=True)
    passes, are_some_missing = count.passing(key, codes, units)
    rule = f"a class needs about {count.threshold:.0f} units to be found at this epsilon"
    if passes.sum() < 2:
        raise DpshiftError(
            f"y shows one class or none, since {rule}; name every possible label in classes="
        )
    if are_some_missing or count.threshold > _FEW * units.count:
        warnings.warn(
            f"{passes.sum()} classes were found, and rows of any other are left out: {rule}. Name "
            "every possible label in classes=",
            stacklevel=3,
        )
    # The width of an array of text would show the longest label that was left out.
    classes = np.array(seen[passes].tolist(), y.dtype.kind if y.dtype.kind in "US" else y.dtype)
    return classes, passes[codes]


def units_of(groups: Any, rows: int) -> Units:
    """Returns a unit for each person in `groups`, or without it for each row."""
    if groups is None:
        return Units(rows)
    if np.shape(groups) != (rows,):
        raise DpshiftError(
            f"groups must name a person for each of {rows} rows, not {np.shape(groups)}"
        )
    return Units.of_persons(person_numbers(groups, "groups"))
