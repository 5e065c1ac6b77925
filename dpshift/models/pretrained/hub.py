"""A model's files, in a folder or on Hugging Face. They are JSON and safetensors: none is code."""

import dataclasses
import importlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import tqdm

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import files

CONFIG, WEIGHTS = "config.json", "model.safetensors"
TOKENIZER, IMAGE_SCALING = "tokenizer.json", "preprocessor_config.json"
POOLING = "1_Pooling/config.json"  # that of sentence-transformers
COMPANIONS = (TOKENIZER, "tokenizer_config.json", IMAGE_SCALING, POOLING)
_SHARDS = f"{WEIGHTS}.index.json"


def import_extra(module: str) -> Any:
    """Imports a module that only the `pretrained` extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DpshiftError(
            f"pretrained models need {error.name or module}; run "
            "`pip install 'dpshift[pretrained]'`"
        ) from error


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """Where one model's files are.

    Attributes:
      name: its name on Hugging Face, or its folder's absolute path.
      revision: the commit that all files are taken from; None for a folder of the user's.
      folder: the user's folder, or that of the commit in Hugging Face's cache.
    """

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> Self:
        """Finds a folder, or else a model on Hugging Face as NAME or NAME@REVISION.

        Only its JSON files are downloaded, so that a model can be refused before its weights are.
        """
        if not isinstance(name, str | os.PathLike) or not str(name).strip():
            raise DpshiftError(f"name a model on Hugging Face or its folder, not {name!r}")
        if (folder := Path(name).expanduser()).is_dir():
            return cls(str(folder.resolve()), None, folder)
        if folder.exists() or not isinstance(name, str) or name.startswith(("/", ".", "~")):
            raise DpshiftError(f"there is no folder {name}; name the one with the model's {CONFIG}")
        name, _, revision = name.partition("@")
        folder = _download(name, revision or None, [CONFIG, _SHARDS, *COMPANIONS])
        return cls(name, folder.name, folder)

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name}@{self.revision}"

    def find(self, file: str) -> Path | None:
        """Returns a file's path, or None if the model has no such file."""
        return path if (path := self.folder / file).is_file() else None

    def path(self, file: str) -> Path:
        """Returns the path of a file that the model must have."""
        if (path := self.find(file)) is None:
            raise DpshiftError(
                f"{self.name} has no {file}; choose a model that has, or save this one to a folder "
                "with transformers' save_pretrained"
            )
        return path

    def settings(self, file: str) -> dict[str, Any]:
        """Reads a JSON file that the model must have."""
        limits.CONFIG_BYTES.check_file(path := self.path(file))
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise files.damaged(path, repr(error)) from error

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields every stored tensor with its name, from one file or from shards."""
        safetensors, names = import_extra("safetensors"), [WEIGHTS]
        if self.find(_SHARDS) and not self.find(WEIGHTS):
            shards = self.settings(_SHARDS).get("weight_map", {}).values()
            names = sorted({Path(shard).name for shard in shards})
        if self.revision and not all(map(self.find, names)):
            _download(self.name, self.revision, names)
        for path in map(self.path, names):
            try:
                with safetensors.safe_open(path, "np") as file:
                    yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
            except safetensors.SafetensorError as error:
                raise files.damaged(path, repr(error)) from error


@dataclasses.dataclass(frozen=True, eq=False)
class HeldFiles(ModelFiles):
    """A model's files in memory: the content of each JSON file by its name, and the tensors."""

    documents: Mapping[str, Mapping[str, Any]]
    weights: Mapping[str, Any]

    def find(self, file: str) -> Path | None:
        return self.folder / file if file in self.documents else None

    def settings(self, file: str) -> dict[str, Any]:
        return dict(self.documents[file])

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, np.ascontiguousarray(tensor)) for name, tensor in self.weights.items())


class _Bar(tqdm.tqdm):
    """Shows only on a terminal, and only while a download takes time."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": None, "delay": 1, "leave": False})


def _download(name: str, revision: str | None, wanted: list[str]) -> Path:
    """Returns the cache's folder with those of the `wanted` files that the model has."""
    hub = import_extra("huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=_Bar)
        )
    except Exception as error:  # the client raises its HTTP library's errors too
        answer = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(answer, "status_code", None)
        if status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError):
            raise DpshiftError(
                f"{name}{f'@{revision}' if revision else ''} is no folder, and no model that you "
                "can read on Hugging Face; check the name, or run `hf auth login` if it is private"
            ) from error
        reason = (
            getattr(error, "strerror", None) or status or type(error.__cause__ or error).__name__
        )
        raise DpshiftError(
            f"cannot get {name} from Hugging Face ({reason}); check the connection, or name a "
            "folder with a copy of the model"
        ) from error
