"""A pytree in one versioned file: a zip of `header.json` and a `.npy` for each leaf. No pickle."""

import dataclasses
import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.privacy.clipping import leaf_paths
from dpshift.privacy.keys import is_key
from dpshift.storage import files
from dpshift.version import __version__

_HEADER = "header.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, TypeError, ValueError)


@dataclasses.dataclass(frozen=True, eq=False)
class Archive:
    """A file's content: its header, and its arrays by paths such as "params/Dense_0/kernel"."""

    path: Path
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def like(self, template: Any) -> Any:
        """The stored leaves in the structure of `template`, which may hold only shapes."""
        leaves, structure = jax.tree.flatten(template)
        names = _names(template)
        if extra := sorted(set(self.arrays) - set(names)):
            raise self._mismatch(f"it also has {extra[0]}")
        return jax.tree.unflatten(structure, list(map(self._leaf, names, leaves)))

    def _leaf(self, name: str, like: Any) -> jax.Array:
        if name not in self.arrays:
            raise self._mismatch(f"it has no {name}")
        stored = self.arrays[name]
        if is_key(like):
            kind = jax.random.key_impl(jnp.zeros((), like.dtype))
            return jax.random.wrap_key_data(jnp.asarray(stored), impl=kind)
        if stored.shape != np.shape(like):
            raise self._mismatch(f"its {name} has shape {stored.shape}, not {np.shape(like)}")
        return jnp.asarray(stored)

    def _mismatch(self, problem: str) -> DpshiftError:
        return DpshiftError(
            f"{self.path} is of another model ({problem}); use the one that made it"
        )


def _names(tree: Any) -> list[str]:
    names = leaf_paths(tree)
    return names if len(set(names)) == len(names) else [f"{n}#{i}" for i, n in enumerate(names)]


def save(
    path: Path,
    kind: str,
    version: int,
    header: dict[str, Any],
    tree: Any,
    *,
    is_secret: bool = False,
) -> None:
    """Replaces the file whole.

    Args:
      path: the file.
      kind: the format's name, which `load` checks and errors quote.
      version: the format's version.
      header: anything that JSON can hold.
      tree: a pytree of arrays.
      is_secret: whether only its owner may read it.
    """
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in zip(_names(tree), jax.tree.leaves(tree), strict=True)
    }
    # NumPy's format has no bfloat16 or float8, and float32 holds them exactly.
    narrow = {name: x.dtype.name for name, x in arrays.items() if x.dtype.isbuiltin != 1}
    first = {"format": kind, "format_version": version, "dpshift_version": __version__}
    with files.replacing(path, is_secret=is_secret) as file, zipfile.ZipFile(file, "w") as zipped:
        text = json.dumps(first | header | {"narrow_types": narrow}, indent=1)
        zipped.writestr(zipfile.ZipInfo(_HEADER), text)  # which carries no time of day
        for name, array in arrays.items():
            with zipped.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if name in narrow else array, False)


def holds(path: Path, kind: str) -> bool:
    """Whether the file is of that format. Its first bytes decide, so a damaged one counts too."""
    with path.open("rb") as file:
        return _is_of_kind(file.read(200), kind)


def _is_of_kind(content: bytes, kind: str) -> bool:
    return content.startswith(b"PK") and f'"format": "{kind}"'.encode() in content[:200]


def load(path: Path, kind: str, version: int, content: bytes | None = None) -> Archive:
    """Reads a file of that `kind` and at most that `version`, or its `content` if given."""
    if content is None and not path.is_file():
        raise DpshiftError(f"there is no file {path}; name a {kind}")
    content = path.read_bytes() if content is None else content
    if not _is_of_kind(content, kind):
        raise DpshiftError(f"{path} is not a {kind}; name another file")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as zipped:
            header = json.loads(zipped.read(_HEADER))
            if (found := header["format_version"]) <= version:
                return Archive(path, header, _arrays(zipped, header.pop("narrow_types")))
    except _DAMAGE as error:
        raise DpshiftError(f"{path} is a damaged {kind} ({error}); restore a copy") from error
    raise DpshiftError(f"{path} has format version {found}; upgrade dpshift to read it")


def _arrays(zipped: zipfile.ZipFile, narrow: dict[str, str]) -> dict[str, np.ndarray]:
    # `read` checks each member against its checksum.
    members = {name.removesuffix(".npy"): name for name in zipped.namelist() if name != _HEADER}
    arrays = {name: np.load(io.BytesIO(zipped.read(member))) for name, member in members.items()}
    return arrays | {name: arrays[name].astype(jnp.dtype(kind)) for name, kind in narrow.items()}
