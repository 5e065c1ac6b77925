"""The model of `finetune` and `dpshift finetune`, its file, and its export for transformers.

The file holds the whole tuned network, so it opens offline, and whatever becomes of its base.
"""

import contextlib
import dataclasses
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.models.pretrained import backbone, hub, language, tuning
from dpshift.models.pretrained.architectures import (
    LANGUAGE_MODEL,
    OUTPUT_TABLE,
    Weights,
    import_keras,
)
from dpshift.models.pretrained.backbone import Pretrained
from dpshift.privacy.guarantee import Guarantee
from dpshift.release import model_files
from dpshift.release.account import Account
from dpshift.release.inputs import InputSpec
from dpshift.release.prediction import PrivateModel
from dpshift.release.rows import Label, declared_classes
from dpshift.release.texts import TextSpec
from dpshift.storage import archive
from dpshift.storage.files import require_parent

FORMAT, FORMAT_VERSION = "dpshift fine-tuned model", 1
HEAD, STATEMENT = "head.safetensors", "PRIVACY.txt"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FinetunedModel(PrivateModel):
    """A pretrained transformer that was tuned by DP-SGD, with its privacy statement.

    Everything in it is public input or is covered by `guarantee`, so it can be handed to others.

    Attributes:
      account: the plans that DP-SGD ran, and their guarantee.
      network: the tuned transformer, with LoRA merged in.
      head: the "weight" and "bias" of a linear layer on its features, which are scaled to length
        1. Empty for a language model.
      classes: the label of each output; None for a language model.
      input_spec: how rows are read from a file.
      method: "lora", "head" or "whole".
      rank: of LoRA, or None.
    """

    account: Account
    network: Pretrained
    head: Weights
    classes: tuple[Label, ...] | None
    input_spec: InputSpec
    method: str
    rank: int | None

    def __repr__(self) -> str:
        return f"<fine-tuned {self.network.files.name}: {self.guarantee}>"

    @property
    def guarantee(self) -> Guarantee:
        """The (epsilon, delta) guarantee to quote. After a search it covers all of that."""
        return self.account.guarantee

    @property
    def statement(self) -> str:
        """The guarantee in words, with the plan, what is public and what is not covered."""
        how = {"lora": f"by LoRA of rank {self.rank}", "head": "by its head alone"}
        base = (
            f"Pretrained: {self.network.files}, tuned {how.get(self.method, 'whole')}. Nothing "
            "that it had learned before is covered, even if that was from these rows."
        )
        return "\n".join([*self.account.lines, base])

    def classify(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's index in `classes`, and its probabilities, for rows in memory."""
        if self.classes is None:
            raise DpshiftError("a language model has no classes; use its losses or generate")
        features: Any = self.network.features(x, self._length)
        logits = np.asarray(tuning.head_logits(self.head, features), float)
        return logits.argmax(axis=1), special.softmax(logits, axis=1)

    def losses(self, x: Any) -> np.ndarray:
        """Scores texts under a language model. This spends no privacy budget.

        Args:
          x: a list of texts, or the path of a table of them.

        Returns:
          Each text's mean loss a token, in nats. Its exponential is the text's perplexity.
        """
        return language.losses(self._language_model, self.input_spec.rows(x), self._length)

    def generate(
        self,
        prompts: Iterable[str],
        *,
        length: int | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> list[str]:
        """Lets a language model go on with each prompt. This spends no privacy budget.

        Args:
          prompts: the texts' beginnings. An empty one asks for a whole new text.
          length: the most tokens in a text, its prompt included; by default as in training.
          temperature: 1 draws from the model, and 0 always takes the likeliest token.
          seed: makes the draws repeat.

        Returns:
          The texts, with their prompts.
        """
        length = self._length if length is None else length
        return language.continued(self._language_model, prompts, length, temperature, seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file that `load_model` opens, in one piece or not at all.

        Args:
          path: the file. An earlier fine-tuned model there is replaced, and any other is refused.
        """
        path, files = Path(path).expanduser(), self.network.files
        model_files.check_destination(path, "fine-tuned model", is_model)
        header = self.account.as_record() | {
            "statement": self.statement.splitlines(),
            "base": {"name": files.name, "revision": files.revision},
            "method": self.method,
            "rank": self.rank,
            "classes": self.classes,
            "texts": self.input_spec.as_record() if self.network.tokenizer else None,
        }
        documents = {name: np.frombuffer(text, np.uint8) for name, text in self._documents.items()}
        tree = {"files": documents, "head": dict(self.head), "network": self.network.weights}
        archive.save(path, FORMAT, FORMAT_VERSION, header, tree)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers' `from_pretrained` opens, in one piece or not at all.

        The network is in model.safetensors, and a classifier's head in head.safetensors. Both
        carry the statement as the metadata "privacy_statement", and PRIVACY.txt has it too.

        Args:
          folder: a new or empty one.
        """
        folder, save_file = check_export(folder), hub.import_extra("safetensors.numpy").save_file
        metadata = {
            "format": "pt",  # the tensors' layout, which transformers asks for
            "privacy_statement": self.statement,
            "privacy_guarantee": json.dumps(self.guarantee.as_record()),
        }
        prefix = self.network.backbone.architecture.family.prefix
        named = {prefix * (n != OUTPUT_TABLE) + n: w for n, w in self.network.weights.items()}
        parts = [(hub.WEIGHTS, named, metadata)]
        if self.head:
            about = {"classes": json.dumps(self.classes), "pooling": self.network.backbone.pooling}
            parts.append((HEAD, dict(self.head), metadata | about))
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as parent:
            draft = Path(parent, "draft")
            for name, text in (self._documents | {STATEMENT: self.statement.encode()}).items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(text + b"\n")
            for name, tensors, notes in parts:
                arrays = {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
                save_file(arrays, draft / name, notes)
            draft.replace(folder)

    @property
    def _length(self) -> Any:
        return self.input_spec.shape[0] if self.network.tokenizer else None

    @property
    def _language_model(self) -> Pretrained:
        if self.classes is not None:
            raise DpshiftError("this model is a classifier; use its predict or predict_proba")
        return self.network

    @property
    def _documents(self) -> dict[str, bytes]:
        files = self.network.files
        names = filter(files.find, (hub.CONFIG, *hub.COMPANIONS))
        return {name: json.dumps(files.settings(name)).encode() for name in names}


def input_spec_of(network: Pretrained, length: int | None) -> InputSpec:
    """Describes the network's inputs: its images, or texts of that many tokens."""
    if side := network.image_size:
        return InputSpec((side, side, 3), np.dtype(np.uint8))
    return TextSpec(network.tokens([], length).shape[1:], np.dtype(np.int32))


def check_export(name: str | os.PathLike[str]) -> Path:
    """Returns the folder of an export, if that would replace nothing."""
    folder = Path(name).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise DpshiftError(f"{folder} exists and is not an empty folder; export to a new one")
    require_parent(folder)
    return folder


def is_model(path: Path) -> bool:
    """Says whether a file begins like a fine-tuned model. A damaged one counts too."""
    return path.is_file() and archive.holds(path, FORMAT)


def _check_packing(path: Path) -> None:
    """Limits what unpacking adds, and not the size: any network that was tuned must open again."""
    broken = contextlib.suppress(zipfile.BadZipFile, NotImplementedError)  # `archive.load` says so
    with broken, zipfile.ZipFile(path) as zipped:
        added = sum(member.file_size for member in zipped.infolist()) - path.stat().st_size
        limits.FILE_BYTES.check(path, added, "grows in unpacking by")


def load(path: Path) -> FinetunedModel:
    """Reads a fine-tuned model's file, for `load_model`."""
    _check_packing(path)
    try:
        stored = archive.load(path, FORMAT, FORMAT_VERSION)
    except MemoryError as error:  # NumPy trusts the shape that a member declares
        raise model_files.damaged(path, FORMAT, "an array is larger than memory") from error
    import_keras()  # here, since a missing extra is no damage
    hub.import_extra("tokenizers")
    with model_files.reporting_damage(path, FORMAT):
        header = stored.header
        parts: dict[str, dict[str, Any]] = {"files": {}, "head": {}, "network": {}}
        for name, array in stored.arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{name} is not finite numbers")
            part, _, own = name.partition("/")
            parts[part][own] = array
        documents = {name: json.loads(text.tobytes()) for name, text in parts["files"].items()}
        name, revision = str(header["base"]["name"]), header["base"]["revision"]
        network = backbone.of_files(
            hub.HeldFiles(name, revision, path, documents, parts["network"])
        )
        classes = None if header["classes"] is None else declared_classes(header["classes"])
        wanted = (
            {"weight": (len(classes), network.width), "bias": (len(classes),)} if classes else {}
        )
        if {name: array.shape for name, array in parts["head"].items()} != wanted or not (
            classes or network.kind == LANGUAGE_MODEL
        ):
            raise ValueError("its head does not match its classes")
        spec = input_spec_of(network, None)
        if network.tokenizer:
            spec = TextSpec.from_record(header["texts"])
            checks.integer("length", spec.shape[0], at_least=3, at_most=network.max_length)
        method, rank = header["method"], tuning.checked_rank(header["method"], header["rank"])
        account = Account.from_record(header)
    return FinetunedModel(account, network, parts["head"], classes, spec, method, rank)
