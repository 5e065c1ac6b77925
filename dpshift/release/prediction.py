"""The one path from new rows to predictions, which every kind of model shares, and test scores."""

import abc
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.frames import is_frame
from dpshift.privacy.guarantee import Guarantee
from dpshift.release.inputs import InputSpec
from dpshift.release.rows import Label
from dpshift.release.tables.spec import TableSpec


class PrivateModel(abc.ABC):
    """A trained model that holds only public input and what its guarantee covers.

    `input_spec` reads a file into rows, and `classify` turns rows into classes and probabilities.
    `predict`, `predict_proba` and the command `dpshift predict` all take these two steps.

    Attributes:
      input_spec: what one row looks like, and how rows are read from a file.
      classes: the labels that the model predicts, in the order of its probabilities. None for a
        model that was trained with its own loss and no classes.
    """

    input_spec: InputSpec
    classes: tuple[Label, ...] | None

    @property
    @abc.abstractmethod
    def guarantee(self) -> Guarantee:
        """The (epsilon, delta) guarantee to quote, which covers all that the model holds."""

    @property
    @abc.abstractmethod
    def statement(self) -> str:
        """The guarantee in words, with what the budget paid for."""

    @abc.abstractmethod
    def classify(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's index in `classes`, and its probabilities, for rows in memory."""

    @abc.abstractmethod
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `dpshift.load_model` opens."""

    def predict(
        self, x: Any, *, accept: Collection[str] = (), layout: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Predicts the class of each row. This spends no privacy budget.

        Args:
          x: for a model of a table, a DataFrame or the path of a table's file. Otherwise rows like
            the training rows, or the path of an .npz file, an image or a folder of images.
          accept: columns of a table that may have another form than they had in training.
          layout: of a table, as in `fit_table`, where it is not that of the training table.

        Returns:
          One of `classes` for each row. It is the likeliest one unless the model has a threshold.

        Raises:
          DpshiftError: if the rows differ in shape or type from the training rows, or most cells
            of a column that `accept` does not name have changed form.

        Example:
          >>> import numpy as np, dpshift
          >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
          >>> data = x, np.where(x[:, 0] > 0, "yes", "no")
          >>> network = dpshift.models.LogisticRegression(2)
          >>> released = dpshift.release_model(
          ...     network, data, classes=["no", "yes"], epsilon=8, epochs=10
          ... )
          >>> set(released.predict(x).tolist()) <= {"no", "yes"}
          True
          >>> np.savez("new.npz", x=x[:3])
          >>> released.predict("new.npz").shape
          (3,)
        """
        predicted, _ = self.classify(self._rows(x, accept, layout))
        return np.array(self.classes)[predicted]

    def predict_proba(
        self, x: Any, *, accept: Collection[str] = (), layout: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Gives each row's probability of each class. This spends no privacy budget.

        Args:
          x: rows, or the path of a file of them, as in `predict`.
          accept: columns of a table that may have another form than they had in training.
          layout: of a table, as in `fit_table`, where it is not that of the training table.

        Returns:
          An array of shape (rows, classes), whose columns are in the order of `classes`.

        Example:
          >>> import numpy as np, dpshift
          >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
          >>> data = x, (x[:, 0] > 0).astype(int)
          >>> network = dpshift.models.LogisticRegression(2)
          >>> released = dpshift.release_model(network, data, epsilon=8, epochs=10)
          >>> released.predict_proba(x[:3]).sum(axis=1)
          array([1., 1., 1.])
        """
        return self.classify(self._rows(x, accept, layout))[1]

    def _rows(self, x: Any, accept: Collection[str], layout: Mapping[str, Any] | None) -> Any:
        spec, given = self.input_spec, Dialect.of(layout)
        if isinstance(spec.table, TableSpec) and is_frame(x):
            return spec.table.read_features(x, given, accept=accept)[0]
        if not layout:
            return spec.rows(x, accept)
        if not (spec.table and isinstance(x, str | os.PathLike)):
            raise DpshiftError("layout describes a table; leave it out")
        return spec.read(Path(x).expanduser(), dialect=given, accept=accept).x


class HeldOutScores(NamedTuple):
    """Scores on test rows. They are exact, so the guarantee does not cover them.

    Balanced accuracy and AUC are None unless there are test rows of every class.
    """

    accuracy: float
    balanced_accuracy: float | None
    auc: float | None


def held_out_scores(
    labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray
) -> HeldOutScores:
    """Scores the result of `classify`. With several classes, AUC is the mean one-vs-rest AUC."""
    from sklearn import metrics  # slow to import, and `dpshift predict` has no use for it

    accuracy, classes = float(metrics.accuracy_score(labels, predicted)), probabilities.shape[1]
    if len(np.unique(labels)) < classes:
        return HeldOutScores(accuracy, None, None)
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    return HeldOutScores(
        accuracy,
        float(metrics.balanced_accuracy_score(labels, predicted)),
        float(metrics.roc_auc_score(labels, ranked, multi_class="ovr")),
    )


def majority_scores(labels: np.ndarray, classes: int) -> HeldOutScores:
    """Scores the baseline that always predicts the commonest class among `labels`."""
    predicted = np.full_like(labels, np.bincount(labels).argmax())
    return held_out_scores(labels, predicted, np.eye(classes)[predicted])
