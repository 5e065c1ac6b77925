"""The model of `release_model` and `dpshift train`: a network trained by DP-SGD, and its file."""

import contextlib
import dataclasses
import numbers
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dpshift import checks, limits, models
from dpshift.checks import DpshiftError
from dpshift.privacy.balancing import GroupSetting
from dpshift.privacy.guarantee import Guarantee
from dpshift.release import model_files
from dpshift.release.account import Account, ProfileBudget
from dpshift.release.inputs import InputSpec
from dpshift.release.prediction import PrivateModel
from dpshift.release.rows import Label, declared_classes
from dpshift.storage import archive
from dpshift.training import network as networks
from dpshift.training.network import Model, Network
from dpshift.training.trained import batched_outputs

FORMAT, FORMAT_VERSION = "dpshift released model", 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReleasedModel(PrivateModel):
    """A network that was trained by DP-SGD, with its privacy statement.

    Everything in it is public input or is covered by `guarantee`, so it can be handed to others.
    It holds no loss or other diagnostic of the run that made it.

    Attributes:
      account: the plans that DP-SGD ran, and their guarantee.
      architecture: the network's name and, for one of `dpshift.models`, its arguments.
      input_spec: what one row looks like, and how rows are read from a file.
      classes: the label of each output; None for a model with its own loss and no classes.
      weights: the network and its variables; None where the file of your own model was opened
        without that model.
      threshold: the probability from which the second of two classes is predicted, if not 0.5.
      profile_budget: what the profile of a table cost, on top of `account`.

    Example:
      >>> import numpy as np, dpshift
      >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
      >>> data = x, (x[:, 0] > 0).astype(int)
      >>> network = dpshift.models.LogisticRegression(2)
      >>> released = dpshift.release_model(network, data, epsilon=8, epochs=10)
      >>> print(released.statement)
      Guarantee: epsilon = ...
      Plan: DP-SGD on 200 rows, for 10 steps ...
      >>> released.run_guarantee == released.guarantee  # since there was no search
      True
      >>> released.variables["params"]["Dense_0"]["kernel"].shape
      (4, 2)
    """

    account: Account
    architecture: dict[str, Any]
    input_spec: InputSpec
    classes: tuple[Label, ...] | None
    weights: tuple[Network, dict[str, Any]] | None
    threshold: float | None = None
    profile_budget: ProfileBudget | None = None

    def __repr__(self) -> str:
        return f"<released {self.architecture['name']}: {self.guarantee}>"

    @property
    def guarantee(self) -> Guarantee:
        """The (epsilon, delta) guarantee to quote. After tuning it covers the whole search."""
        return self._total_account.guarantee

    @property
    def run_guarantee(self) -> Guarantee:
        """The guarantee that a search's winner would have had if nothing else had been tried."""
        return self._total_account.run_guarantee

    @property
    def statement(self) -> str:
        """The guarantee in words, with the plan, what is public and what is not covered."""
        more = filter(None, (self.input_spec.features, self.profile_budget))
        return "\n".join([*self._total_account.lines, *map(str, more)])

    @property
    def groups(self) -> dict[str, GroupSetting]:
        """Each balanced group's `noisy_count`, `sampling_rate` and last `clip_norm`, by name."""
        return dict(self.account.groups)

    @property
    def variables(self) -> dict[str, Any]:
        """The network's trained variables, by collection, such as "params"."""
        return self._weights()[1]

    def load_into(self, model: Any) -> Any:
        """Puts the released values into your own model, to use it without dpshift.

        Args:
          model: built as it was for training. An NNX or Keras model is changed in place.

        Returns:
          That model; a copy of an Equinox one; or a linen model or function, bound to the values.

        Example:
          >>> import numpy as np, dpshift
          >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
          >>> data = x, (x[:, 0] > 0).astype(int)
          >>> network = dpshift.models.LogisticRegression(2)
          >>> released = dpshift.release_model(network, data, epsilon=8, epochs=10)
          >>> released.load_into(network)(x[:3]).shape
          (3, 2)
        """
        return networks.with_values(model, self.variables)

    def outputs(self, x: Any, *, accept: Collection[str] = ()) -> np.ndarray:
        """Applies the network to each row on its own. This spends no privacy budget.

        Args:
          x: rows, or the path of a file of them, as in `predict`.
          accept: columns of a table that may have another form than they had in training.

        Returns:
          The outputs, with the rows as their first axis. A classifier's are logits.

        Example:
          >>> import numpy as np, dpshift
          >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
          >>> data = x, (x[:, 0] > 0).astype(int)
          >>> network = dpshift.models.LogisticRegression(2)
          >>> released = dpshift.release_model(network, data, epsilon=8, epochs=10)
          >>> released.outputs(x[:3]).shape
          (3, 2)
        """
        x = self.input_spec.rows(x, accept)
        return separate_outputs(*self._weights(), self.input_spec.checked(x))

    def classify(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's index in `classes`, and its probabilities, for rows in memory."""
        if self.classes is None:
            raise DpshiftError(
                "this model has its own loss and no classes; in Python, use its outputs"
            )
        probabilities = special.softmax(as_logits(self.outputs(x)), axis=1)
        if self.threshold is None:
            return probabilities.argmax(axis=1), probabilities
        return (probabilities[:, 1] >= self.threshold).astype(int), probabilities

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the statement as an .npz file, in one piece or not at all.

        Args:
          path: the file. An earlier released model there is replaced.

        Raises:
          DpshiftError: if any other file is at `path`, or its folder does not exist.

        Example:
          >>> import numpy as np, dpshift
          >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
          >>> data = x, (x[:, 0] > 0).astype(int)
          >>> network = dpshift.models.LogisticRegression(2)
          >>> released = dpshift.release_model(network, data, epsilon=8, epochs=10)
          >>> released.save("model.npz")
          >>> dpshift.load_model("model.npz").guarantee == released.guarantee
          True
        """
        path = Path(path).expanduser()
        model_files.check_destination(path, "released model", is_model)
        # With a profile, the header's guarantees are totals, and "parts" has what they add up.
        parts = None
        if self.profile_budget:
            training = self.account.as_record()
            parts = {
                "training": {name: training[name] for name in ("guarantee", "run_guarantee")},
                "profile": dataclasses.asdict(self.profile_budget),
            }
        header = self._total_account.as_record() | {
            "statement": self.statement.splitlines(),
            "parts": parts,
            "model": self.architecture,
            "classes": self.classes,
            "threshold": self.threshold,
            "inputs": self.input_spec.as_record(),
        }
        archive.save(path, FORMAT, FORMAT_VERSION, header, self.variables)

    @property
    def _total_account(self) -> Account:
        """`account`, with the profile's budget added to both of its guarantees."""
        if not (budget := self.profile_budget):
            return self.account
        whole, run = map(budget.added_to, (self.account.guarantee, self.account.run_guarantee))
        return dataclasses.replace(self.account, guarantee=whole, run_guarantee=run)

    def _weights(self) -> tuple[Network, dict[str, Any]]:
        if self.weights is None:
            raise DpshiftError(
                f"the file holds the weights of a {self.architecture['name']} and not its code; "
                "in Python, pass that model as dpshift.load_model(path, model=...)"
            )
        return self.weights


@dataclasses.dataclass(frozen=True)
class _RowByRow:
    """A network under `vmap`. Unlike a closure it compares by value, so it is compiled once."""

    network: Network

    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> jax.Array:
        return jax.vmap(lambda row: self.network.of_one(variables, row))(x)


def separate_outputs(network: Network, variables: Any, x: Any) -> np.ndarray:
    """Applies a network to each row on its own, as in training.

    A search needs this for its privacy: through a model that mixes the rows of a batch, one
    held-out row could change the scores of many.
    """
    return batched_outputs(Network(_RowByRow(network)), variables, x)


def as_logits(outputs: np.ndarray) -> np.ndarray:
    """Returns a logit for each row and class. A single output is that of the second of two."""
    logits = np.asarray(outputs, float).reshape(len(outputs), np.prod(outputs.shape[1:], dtype=int))
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def class_count(output: jax.ShapeDtypeStruct) -> int:
    """Returns how many classes an output of this shape tells apart."""
    return max(output.size, 2)


def describe_model(model: Model) -> dict[str, Any]:
    """Returns a model's name, and the arguments from which `rebuild_model` makes it without code.

    The arguments are None for a model that is not in `dpshift.models`, whose fields could hold
    anything, and for one whose fields are not all positive integers. A plain function has
    no variables of its own, so the outline of those is added.
    """
    if isinstance(model, networks.Function):
        name = getattr(model.apply, "__name__", type(model.apply).__name__)
        return {
            "name": name,
            "arguments": None,
            "outline": archive.outline(model.variables, _type_of),
        }
    kind: Any = type(model)
    if kind in models.ARCHITECTURES.values():
        fields = [f.name for f in dataclasses.fields(kind) if f.name not in ("parent", "name")]
        values = {field: getattr(model, field) for field in fields}
        if all(isinstance(value, numbers.Integral) and int(value) > 0 for value in values.values()):
            return {"name": kind.__name__, "arguments": {f: int(v) for f, v in values.items()}}
    return {"name": kind.__name__, "arguments": None}


def rebuild_model(description: dict[str, Any], arrays: int) -> Model | None:
    """Builds the model that `describe_model` described, or returns None for the user's own.

    `arrays` is how many the file holds. It bounds the number of blocks, since a damaged file could
    otherwise ask for a model that takes days to trace.
    """
    if (arguments := description["arguments"]) is None:
        return None
    checks.integer("blocks", arguments.get("blocks", 0), at_least=0, at_most=arrays)
    kind = models.ARCHITECTURES[checks.one_of("model", description["name"], models.ARCHITECTURES)]
    return kind(**{name: checks.integer(name, n, at_least=1) for name, n in arguments.items()})


def is_model(path: Path) -> bool:
    """Says whether a file begins like a released model. A damaged one counts too."""
    return path.is_file() and archive.holds(path, FORMAT)


def load(path: Path, model: Model | None) -> ReleasedModel:
    """Reads a released model's file, for `load_model`. `model` is the user's own, if given."""
    if is_model(path):
        _check_size(path)
    try:
        stored = archive.load(path, FORMAT, FORMAT_VERSION)
    except MemoryError as error:  # NumPy trusts the shape that a member declares
        raise model_files.damaged(path, FORMAT, "an array is larger than memory") from error
    with model_files.reporting_damage(path, FORMAT):
        released = _without_weights(stored.header)
        _check_arrays(stored.arrays)
        shipped = rebuild_model(released.architecture, len(stored.arrays))
        if model is not None and not networks.is_model(model):
            like = archive.from_outline(released.architecture.get("outline"), _zeros)
            model = model if like is None else (model, like)
    if model is not None:  # what the user's own model raises is no fault of the file
        network, template, output = networks.trace(model, released.input_spec.batch)
    elif shipped is not None:
        with model_files.reporting_damage(path, FORMAT):
            network, template, output = networks.trace(shipped, released.input_spec.batch)
    else:
        return released
    variables = stored.like(template)
    if released.classes and class_count(output) != len(released.classes):
        raise model_files.damaged(path, FORMAT, "its classes do not match the model's outputs")
    return dataclasses.replace(released, weights=(network, variables))


def _type_of(array: Any) -> tuple[tuple[int, ...], str]:
    return np.shape(array), jnp.result_type(array).name


def _zeros(stored: list[Any]) -> np.ndarray:
    shape, dtype = stored
    return np.broadcast_to(np.zeros((), jnp.dtype(dtype)), shape)  # which takes no memory


def _check_size(path: Path) -> None:
    """Applies the limits before anything is unpacked. A broken zip is left to `archive.load`."""
    limits.FILE_BYTES.check_file(path)
    with (
        contextlib.suppress(zipfile.BadZipFile, NotImplementedError),
        zipfile.ZipFile(path) as zipped,
    ):
        sizes = [member.file_size for member in zipped.infolist()]
        limits.FILE_BYTES.check(path, sum(sizes), "unpacks to")
        limits.CONFIG_BYTES.check(path, sum(sizes[:1]), "has a header of")


def _check_arrays(arrays: dict[str, np.ndarray]) -> None:
    """A run that diverged is never saved, so parameters that are not finite mean damage."""
    for name, array in arrays.items():
        if array.dtype.kind not in "fiubcV" or (
            name.startswith("params/") and not np.isfinite(array).all()
        ):
            raise ValueError(f"{name} is not finite numbers")


def _without_weights(header: dict[str, Any]) -> ReleasedModel:
    """Reads and checks a file's header."""
    classes = None if header["classes"] is None else declared_classes(header["classes"])
    if (threshold := header["threshold"]) is not None:
        checks.number("threshold", threshold, above=0, below=1)
        if len(classes or ()) != 2:
            raise ValueError("its threshold needs two classes")
    architecture = header["model"] | {name: header["model"][name] for name in ("name", "arguments")}
    parts = header.get("parts") or {}
    account = Account.from_record(header | parts.get("training", {}))
    input_spec = InputSpec.from_record(header["inputs"])
    budget = ProfileBudget(**parts["profile"]) if parts else None
    if bool(budget) != bool(input_spec.table and input_spec.table.profile):
        raise ValueError("its profile and what it cost do not go together")
    if budget:
        stated = header["guarantee"]
        total = budget.added_to(Guarantee(**parts["training"]["guarantee"]))
        if not (stated["epsilon"] >= total.epsilon and stated["delta"] >= total.delta):
            raise ValueError("its guarantee is not the sum of its parts")
    return ReleasedModel(account, architecture, input_spec, classes, None, threshold, budget)
