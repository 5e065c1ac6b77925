"""The classifier as a scikit-learn estimator."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin.fit import as_matrix, cautions, fit_linear
from dpshift.margin.model import Matrix, best_class, class_probabilities
from dpshift.privacy import keys
from dpshift.privacy.gaussian import gaussian_mu
from dpshift.privacy.ledger import Ledger
from dpshift.privacy.units import Units

FORMAT_VERSION = 1
_VALIDATION: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": False}


class AdaptiveMarginClassifier(ClassifierMixin, BaseEstimator):
    """An (epsilon, delta)-DP linear classifier with no learning rate, clip norm or bounds to set.

    Args:
      epsilon: the budget of one `fit`, with all its preprocessing and selection.
      delta: well below 1 / units.
      classes: every possible label. None reads them from `y`, which the guarantee does not cover.
      method: "default", or "paper" for the poster's algorithm.
      class_weight: None, "balanced" by noisy counts, or a dict from label to weight.
      selection: the score that chooses the margin: "auto", "accuracy", "balanced_accuracy" or
        "brier".
      threshold: None predicts the likeliest class, after class weights. "balanced" suits a rare
        label, and "auto" uses it only where None would miss most of one. A number is the
        probability from which the second of `classes` is predicted.
      rescale_columns: False keeps the columns' relative sizes.
      random_state: None takes a secret from the operating system. A known seed voids the guarantee.

    Attributes:
      classes_: the labels, sorted.
      coef_, intercept_: `decision_function` is `X @ coef_.T + intercept_`.
      cut_: adding it to `decision_function` gives calibrated log-odds.
      margin_: the chosen setting, relative to the length of a row; it does not measure the data.
      ledger_: the guarantee, and the cost of every use of the data.
      searches_: with "paper", a `MarginFit` for each row of `coef_`, holding its projection.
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
        self.random_state = random_state

    def fit(self, X: Matrix, y: Any, groups: Any = None) -> Self:
        """`groups` names each row's person, and makes the person the unit of privacy."""
        mu = gaussian_mu(self.epsilon, self.delta)
        with _naming_missing_cells():
            rows, y = check_X_y(X, y, estimator=self, **_VALIDATION)
        classes, units = self._classes(y), _units(groups, len(y))
        model = fit_linear(
            keys.key_from(self.random_state),
            rows,
            _class_numbers(y, classes),
            classes=len(classes),
            mu=mu,
            units=units,
            method=self.method,
            class_weight=self._class_weight(classes),
            selection=self.selection,
            threshold=self._threshold(classes),
            rescale_columns=self.rescale_columns,
        )
        gaps = {
            "the list of classes, which was read from y": self.classes is None,
            "anyone who knows random_state, which pickles and clones keep": (
                self.random_state is not None
            ),
        }
        self.ledger_ = Ledger.of(
            model.charges,
            epsilon=self.epsilon,
            delta=self.delta,
            unit="one row" if groups is None else "one person",
            not_covered=[gap for gap, applies in gaps.items() if applies],
        )
        for caution in cautions(self.epsilon, self.delta, units):
            warnings.warn(caution, stacklevel=2)
        # Only now, so that a refit that fails leaves the earlier fit whole.
        validate_data(self, X, skip_check_array=True)
        self.classes_, self.margin_, self.searches_ = classes, model.margin, model.searches
        self.coef_, self.cut_ = model.weights.T, model.cut
        self.intercept_ = model.intercept - model.cut
        return self

    def decision_function(self, X: Matrix) -> np.ndarray:
        """(rows,) for two classes, above 0 for `classes_[1]`; otherwise (rows, classes)."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Matrix) -> np.ndarray:
        numbers = best_class(self._scores(X))
        return self.classes_[numbers]

    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Calibrated to the training rows' class shares, whatever the weights and threshold."""
        return class_probabilities(self._scores(X) + self.cut_)

    def _scores(self, X: Matrix) -> np.ndarray:
        check_is_fitted(self, "coef_")
        with _naming_missing_cells():
            X = as_matrix(validate_data(self, X, reset=False, **_VALIDATION))
        return X @ self.coef_.T + self.intercept_

    def _classes(self, y: np.ndarray) -> np.ndarray:
        if self.classes is not None:
            declared = np.asarray(
                list(self.classes) if isinstance(self.classes, Set) else self.classes
            )
            if declared.ndim != 1 or not 2 <= len(declared) == len(pd.unique(declared)):
                raise DpshiftError(
                    f"classes must list two or more labels once, not {self.classes!r}"
                )
            if len({isinstance(label, str) for label in self.classes}) > 1:
                raise DpshiftError(f"classes must be all text or all numbers, not {self.classes!r}")
            return np.sort(declared)
        check_classification_targets(y)
        if len(seen := np.unique(y)) < 2:
            raise DpshiftError("y holds only one class; name all the possible ones in `classes`")
        warnings.warn(
            "the classes were read from y, which the guarantee does not cover: a label that one "
            "row has would show. Name them in `classes`.",
            stacklevel=3,
        )
        return seen

    def _threshold(self, classes: np.ndarray) -> Any:
        """A number is meant for the second class as declared, which sorting may have put first."""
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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format_version")) > FORMAT_VERSION:
            raise DpshiftError(f"this pickle has format version {version}; upgrade dpshift")
        super().__setstate__(state)


@contextlib.contextmanager
def _naming_missing_cells() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if not re.search(r"\bNA(Type)?\b", str(error)):
            raise
        raise DpshiftError(
            "X or y holds pd.NA; fill such cells with a constant, and drop rows without a label"
        ) from error


def _class_numbers(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    codes, seen = pd.factorize(y, use_na_sentinel=False)
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in seen.tolist() if label not in numbers]:
        raise DpshiftError(
            f"y holds the label {unknown[0]!r}, which is not in classes={classes.tolist()}; add it "
            "there, or drop those rows"
        )
    return np.array([numbers[label] for label in seen.tolist()])[codes]


def _units(groups: Any, rows: int) -> Units:
    if groups is None:
        return Units(rows)
    if np.shape(groups) != (rows,):
        raise DpshiftError(
            f"groups must name a person for each of {rows} rows, not {np.shape(groups)}"
        )
    # As objects, or one float among long ids would round them all.
    codes, ids = pd.factorize(pd.Series(groups, dtype=object))
    if codes.min() < 0:
        raise DpshiftError(f"groups is missing at row {codes.argmin()}; name that row's person")
    if len({isinstance(person, str) for person in ids}) > 1:
        raise DpshiftError(
            'groups mixes text and numbers, as in 7 and "7"; convert all to one type'
        )
    unpadded = [person.strip() if isinstance(person, str) else person for person in ids]
    return Units.of_persons(pd.factorize(pd.Series(unpadded, dtype=object))[0][codes])
