"""A released model and its file, which hold public input and what the guarantee covers."""

import contextlib
import dataclasses
import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.lazy import Inputs
from dpshift.privacy.guarantee import Guarantee
from dpshift.release import architectures, rows, table_model
from dpshift.release.account import Account, ProfileBudget
from dpshift.release.inputs import InputSpec
from dpshift.storage import archive
from dpshift.training import network as networks
from dpshift.training.network import Model, Network
from dpshift.training.trained import batched_outputs


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    network: Network

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
        return jax.vmap(lambda row: self.network.of_one(variables, row))(x)


FORMAT, FORMAT_VERSION = "dpshift released model", 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReleasedModel:
    """A model with its privacy statement, and with no diagnostic of the run that made it.

    Attributes:
      classes: the label of each output; None for a model with the user's own loss and no classes.
      threshold: the probability from which the second of two classes is predicted, if not 0.5.
      weights: None where a file of the user's own model was opened without that model.
      fee: what the profile of a table cost, beside the training that `account` holds.
    """

    account: Account
    architecture: dict[str, Any]
    intake: InputSpec
    classes: tuple[rows.Label, ...] | None
    weights: tuple[Network, dict[str, Any]] | None
    threshold: float | None = None
    fee: ProfileBudget | None = None

    def __repr__(self) -> str:
        return f"<released {self.architecture['name']}: {self.guarantee}>"

    @property
    def guarantee(self) -> Guarantee:
        """The one to quote. After tuning it is the whole search's."""
        return self._whole_account.guarantee

    @property
    def run_guarantee(self) -> Guarantee:
        """After tuning, what the winner would have had as the only run."""
        return self._whole_account.run_guarantee

    @property
    def statement(self) -> str:
        return "\n".join([*self._whole_account.lines, *([str(self.fee)] if self.fee else [])])

    @property
    def _whole_account(self) -> Account:
        if not (fee := self.fee):
            return self.account
        whole, run = map(fee.added_to, (self.account.guarantee, self.account.run_guarantee))
        return dataclasses.replace(self.account, guarantee=whole, run_guarantee=run)

    @property
    def variables(self) -> dict[str, Any]:
        return self._weights()[1]

    def outputs(self, x: Any, *, accept: Collection[str] = ()) -> np.ndarray:
        """For a batch of rows or the path of a file of them. A classifier's are logits.

        `accept` lists the columns of a table that may have another form than in training.
        """
        return separate_outputs(*self._weights(), self.intake.rows(x, accept))

    def predict(self, x: Any, *, accept: Collection[str] = ()) -> np.ndarray:
        """Each row's class."""
        numbers, _ = classified(self, x, accept)
        return np.array(self.classes)[numbers]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole. It replaces an earlier released model, and no other file."""
        path = Path(path).expanduser()
        if path.exists() and not (path.is_file() and (is_model(path) or not path.stat().st_size)):
            raise DpshiftError(f"{path} exists and is not a released model; choose another name")
        if not path.parent.is_dir():
            raise DpshiftError(f"there is no folder {path.parent}; create it or choose another")
        training = self.account.as_record()
        parts = {name: training[name] for name in ("guarantee", "run_guarantee")}
        header = self._whole_account.as_record() | {
            "statement": self.statement.splitlines(),
            "parts": self.fee and {"training": parts, "profile": dataclasses.asdict(self.fee)},
            "model": self.architecture,
            "classes": self.classes,
            "threshold": self.threshold,
            "inputs": self.intake.as_record(),
        }
        archive.save(path, FORMAT, FORMAT_VERSION, header, self.variables)

    def _weights(self) -> tuple[Network, dict[str, Any]]:
        if self.weights is None:
            raise DpshiftError(
                f"the file holds the weights of a {self.architecture['name']} and not its code; "
                "in Python, pass that model as dpshift.load_model(path, model=...)"
            )
        return self.weights


def classified(
    model: ReleasedModel, x: Any, accept: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class number, and the probability of each class."""
    if model.classes is None:
        raise DpshiftError("this model has its own loss and no classes; in Python, use its outputs")
    probabilities = special.softmax(as_logits(model.outputs(x, accept=accept)), axis=1)
    if model.threshold is None:
        return probabilities.argmax(axis=1), probabilities
    return (probabilities[:, 1] >= model.threshold).astype(int), probabilities


def is_model(path: Path) -> bool:
    return path.is_file() and archive.holds(path, FORMAT)


def load_model(path: str | os.PathLike[str], *, model: Model | None = None) -> ReleasedModel:
    """Opens a file from `release_model` or `dpshift train`. It runs no code from the file.

    Args:
      path: the file.
      model: your own Flax model, built as it was for training. Shipped models need none, and
        neither do `statement` and `guarantee`.
    """
    path = Path(path).expanduser()
    if is_model(path):
        _check_size(path)
    elif path.is_file() and table_model.is_model(path):
        raise DpshiftError(f"{path} is from `dpshift fit`; use it with `dpshift predict`")
    try:
        stored = archive.load(path, FORMAT, FORMAT_VERSION)
    except MemoryError as error:  # NumPy trusts the shape that a member declares
        raise _damaged(path, "an array is larger than memory") from error
    with _blaming(path):
        released = _without_weights(stored.header)
        _check_arrays(stored.arrays)
        shipped = architectures.rebuilt(released.architecture, len(stored.arrays))
    # What one's own model raises is no fault of the file.
    with _blaming(path) if model is None else contextlib.nullcontext():
        if (model := shipped if model is None else model) is None:
            return released
        network, template, output = traced(model, released.intake)
    variables = stored.like(template)
    if released.classes and classes_of(output) != len(released.classes):
        raise _damaged(path, "its classes do not match the model's outputs")
    return dataclasses.replace(released, weights=(network, variables))


def traced(model: Model, intake: InputSpec) -> tuple[Network, Any, jax.ShapeDtypeStruct]:
    """A model's structure, the shapes of its variables, and the shape of one row's output."""
    found = []

    def run(x: jax.Array) -> tuple[Any, jax.Array]:
        network, variables = networks.split(jax.random.key(0), model, x)
        found.append(network)
        return variables, network.of_one(variables, networks.as_inputs(x[0]))

    variables, output = jax.eval_shape(run, intake.blank)
    return found[0], variables, output


def classes_of(output: jax.ShapeDtypeStruct) -> int:
    """How many classes an output of this shape tells apart."""
    return max(output.size, 2)


def _check_size(path: Path) -> None:
    """Before anything is unpacked. `archive.load` explains a broken zip."""
    limits.FILE_BYTES.check_file(path)
    with (
        contextlib.suppress(zipfile.BadZipFile, NotImplementedError),
        zipfile.ZipFile(path) as zipped,
    ):
        sizes = [member.file_size for member in zipped.infolist()]
        limits.FILE_BYTES.check(path, sum(sizes), "unpacks to")
        limits.CONFIG_BYTES.check(path, sum(sizes[:1]), "has a header of")


def _check_arrays(arrays: dict[str, np.ndarray]) -> None:
    """A run that diverged is never saved, so its parameters are finite."""
    for name, array in arrays.items():
        if array.dtype.kind not in "fiubcV" or (
            name.startswith("params/") and not np.isfinite(array).all()
        ):
            raise ValueError(f"{name} is not finite numbers")


def _without_weights(header: dict[str, Any]) -> ReleasedModel:
    classes = None if header["classes"] is None else rows.declared_classes(header["classes"])
    if (threshold := header["threshold"]) is not None:
        checks.number("threshold", threshold, above=0, below=1)
        if len(classes or ()) != 2:
            raise ValueError("its threshold needs two classes")
    architecture = {name: header["model"][name] for name in ("name", "arguments")}
    parts = header.get("parts") or {}
    account = Account.from_record(header | parts.get("training", {}))
    intake, fee = (
        InputSpec.from_record(header["inputs"]),
        ProfileBudget(**parts["profile"]) if parts else None,
    )
    released = ReleasedModel(account, architecture, intake, classes, None, threshold, fee)
    if bool(fee) != bool(intake.table and intake.table.profile):
        raise ValueError("its profile and what it cost do not go together")
    if fee:
        stated, added = (
            header["guarantee"],
            fee.added_to(Guarantee(**parts["training"]["guarantee"])),
        )
        if not (stated["epsilon"] >= added.epsilon and stated["delta"] >= added.delta):
            raise ValueError("its guarantee is not the sum of its parts")
    return released


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise _damaged(path, f"it has no field {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, problem: object) -> DpshiftError:
    return DpshiftError(f"{path} is a damaged {FORMAT} ({problem}); restore a copy")


def separate_outputs(network: Network, variables: Any, x: Inputs) -> np.ndarray:
    """Each row alone, as in training. A model that mixes a batch would let one move many scores."""
    return batched_outputs(Network(_RowByRow(network)), variables, x)


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """One for each class. A single output is the logit of the second of two."""
    logits = np.asarray(outputs, float).reshape(len(outputs), np.prod(outputs.shape[1:], dtype=int))
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
