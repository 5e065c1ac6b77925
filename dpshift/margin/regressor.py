"""The additive model as a scikit-learn regressor.

Pickles name `AdditiveRegressor` by this module's path, so neither may change.
"""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.readers.frames import is_frame
from dpshift.margin.additive import frames
from dpshift.margin.additive.fit import NAMES_DELTA
from dpshift.margin.estimator import PrivateEstimator, errors_without_cells, units_of
from dpshift.margin.fit import cautions
from dpshift.privacy import keys
from dpshift.privacy.accounting import gaussian_mu


class AdditiveRegressor(RegressorMixin, PrivateEstimator):
    """A private regressor of raw tables, which needs no bounds for the columns or the target.

    It adds up a curve or a list of effects for each column, and a few interactions; `explain` shows
    them. One `fit` is (epsilon, delta)-DP, and that covers every fitted attribute. The unit is one
    row, or one person if `fit` gets `groups`. The number of units and the column names are public.
    Each further fit on the same rows, as in cross-validation, spends the budget again.

    Args:
      epsilon: the budget of one `fit`.
      delta: the guarantee's delta, which should be well below 1 / units.
      random_state: None takes a secret key from the operating system. A seed makes the fit repeat,
        and then the ledger's epsilon is infinite.

    Attributes:
      additive_: the terms and their weights.
      ledger_: the guarantee, and the cost of every use of the data.

    Example:
      >>> import numpy as np, pandas as pd, dpshift
      >>> rng = np.random.default_rng(0)
      >>> homes = pd.DataFrame({"area": rng.uniform(40, 200, 3000), "town": ["Ely", "Rye"] * 1500})
      >>> prices = 2000 * homes.area + 90_000 * (homes.town == "Rye")
      >>> dpshift.AdditiveRegressor(epsilon=2).fit(homes, prices).score(homes, prices) > 0.9
      True
    """

    def __init__(
        self,
        *,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits the model, which spends the whole (epsilon, delta) budget.

        Args:
          X: a pandas or Polars DataFrame of numbers, text, dates and gaps, or a dense array.
          y: (rows,) numbers of any scale. Beside a DataFrame, a row whose number is missing is
            left out, and is still counted.
          groups: each row's person id. The guarantee then protects all of a person's rows.

        Returns:
          The estimator itself. If the fit fails, an earlier fit is left as it was.

        Raises:
          ValueError: if the data or a parameter is malformed, or noise hides the size of `y`.
        """
        names_delta = NAMES_DELTA * checks.number("delta", self.delta, above=0, below=1)
        mu, rows = gaussian_mu(self.epsilon, self.delta - names_delta), X
        if not is_frame(X):
            with errors_without_cells():
                rows, y = check_X_y(X, y, ensure_all_finite="allow-nan", estimator=self)
        table = frames.as_table(rows)
        is_known, y = frames.known_labels(y, len(table.line_numbers))
        try:
            y = check_array(y.astype(np.float64), ensure_2d=False)
        except (TypeError, ValueError):
            raise DpshiftError("y must hold finite numbers; correct it") from None
        units = units_of(groups, len(is_known)).keeping(is_known)
        key, table = keys.key_from(self.random_state), table.keeping(is_known)
        model = frames.fit_frame(
            key, table, y, classes=0, mu=mu, threshold_delta=names_delta, units=units
        )
        self.ledger_ = self._ledger(model.linear.charges, units, names_delta)
        for caution in cautions(self.epsilon, self.delta, units):
            warnings.warn(caution, stacklevel=2)
        validate_data(self, X, skip_check_array=True)
        self.additive_ = model
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predicts each row's number. Like all use of a fitted model, this spends no budget.

        Args:
          X: rows with the columns that `fit` saw.

        Returns:
          (rows,) numbers.
        """
        check_is_fitted(self, "additive_")
        with errors_without_cells():
            options = {"skip_check_array": is_frame(X), "ensure_all_finite": "allow-nan"}
            rows = validate_data(self, X, reset=False, **options)
        return self.additive_.linear.log_odds(frames.bins_of_frame(self.additive_, rows))[:, 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
