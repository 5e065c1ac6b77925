"""A pytree in one versioned file: a zip of `header.json` and a `.npy` for each leaf. No pickle."""

import collections
import dataclasses
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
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
_LAYER = re.compile(r"([^/]+?)(?:_(\d+))?/")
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
        names = matching_names(names, list(self.arrays)) or names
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


def matching_names(names: list[str], others: list[str]) -> list[str] | None:
    """Returns each name's counterpart among `others`, or None if they are of another model.

    Keras numbers its layers across a process, so a model that is built again gets new numbers, in
    the same order.
    """
    if set(names) == set(others):
        return names
    own, found = _ranked(names), dict(zip(_ranked(others), others, strict=True))
    is_same = len(set(own)) == len(names) == len(others) and set(own) == set(found)
    return [found[name] for name in own] if is_same else None


def _ranked(names: list[str]) -> list[str]:
    """Replaces each layer's number by its rank among the layers of its kind."""
    layers = {(m[1], int(m[2] or 0)) for name in names for m in _LAYER.finditer(name)}

    def rank(m: re.Match[str]) -> str:
        return f"{m[1]}_{sum(kind == m[1] and n < int(m[2] or 0) for kind, n in layers)}/"

    return [_LAYER.sub(rank, name) for name in names]


def outline(tree: Any, of_leaf: Callable[[Any], Any]) -> Any:
    """A pytree's structure as JSON values, with `of_leaf` of each leaf."""
    if jax.tree_util.all_leaves([tree]):
        return {"leaf": of_leaf(tree)}
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Mapping):
        keys = [getattr(path[0], "key", str(path[0])) for path, _ in children]
    else:
        keys = [getattr(path[0], "name", None) for path, _ in children]
    kind = "dict" if isinstance(tree, Mapping) else "list" if isinstance(tree, list) else "tuple"
    items = [outline(child, of_leaf) for _, child in children]
    return None if tree is None else {"kind": kind, "keys": keys, "items": items}


def from_outline(record: Any, leaf: Callable[[Any], Any]) -> Any:
    """Undoes `outline`. A file holds no code, so a class of the user's becomes a named tuple."""
    if record is None or "leaf" in record:
        return record and leaf(record["leaf"])
    keys, items = record["keys"], [from_outline(item, leaf) for item in record["items"]]
    if record["kind"] == "dict":
        return dict(zip(keys, items, strict=True))
    if keys and all(keys):
        return collections.namedtuple("Fields", keys)(*items)
    return items if record["kind"] == "list" else tuple(items)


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
