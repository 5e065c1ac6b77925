"""Opens a model file of any kind and version."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dpshift.checks import DpshiftError
from dpshift.release import table_model
from dpshift.release.table_model import TableModel

if TYPE_CHECKING:
    from dpshift.release.finetuned_model import FinetunedModel
    from dpshift.release.network_model import ReleasedModel
    from dpshift.training.network import Model


def load_model(
    path: str | os.PathLike[str], *, model: "Model | None" = None
) -> "ReleasedModel | FinetunedModel | TableModel":
    """Opens the file of a model from `fit_table`, `release_model`, `finetune` or a command.

    No code in the file is run. The privacy is accounted again from the stored plans or charges,
    and a file that states too low an epsilon is refused. That catches damage but not forgery,
    since the file is not signed.

    Args:
      path: the model's file, of any format version up to the present one.
      model: for a release of your own Flax model, that model, built as it was for training. The
        models in `dpshift.models` need none, and neither do `statement` and `guarantee`.

    Returns:
      A `TableModel` for a file from `fit_table`, a `FinetunedModel` for one from `finetune`, and
      otherwise a `ReleasedModel`. All have `predict`, `predict_proba`, `classes`, `guarantee`,
      `statement` and `save`.

    Raises:
      DpshiftError: if the file is missing, damaged, not a model, or from a newer dpshift.

    Example:
      >>> import numpy as np, dpshift
      >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
      >>> data = x, (x[:, 0] > 0).astype(int)
      >>> network = dpshift.models.LogisticRegression(2)
      >>> dpshift.release_model(network, data, epsilon=8, epochs=10).save("model.npz")
      >>> model = dpshift.load_model("model.npz")
      >>> model.classes, model.guarantee.epsilon <= 8
      ((0, 1), True)
      >>> model.predict_proba(x[:3]).shape
      (3, 2)
    """
    path = Path(path).expanduser()
    if not path.exists() or path.is_dir():
        raise DpshiftError(
            f"there is no model file {path}; `dpshift fit` or `dpshift train` writes one"
        )
    if _is_zip(path):
        from dpshift.release import finetuned_model, network_model  # which import Flax

        if not finetuned_model.is_model(path):
            return network_model.load(path, model)
        if model is not None:
            raise DpshiftError(f"{path} holds its whole network; leave model out")
        return finetuned_model.load(path)
    loaded = table_model.load(path)
    if model is not None:
        raise DpshiftError(f"{path} is from `dpshift fit` and needs no Flax model; leave model out")
    return loaded


def _is_zip(path: Path) -> bool:
    if not path.is_file():  # reading from a pipe would use its first bytes up
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"
