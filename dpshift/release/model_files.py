"""Checks that both kinds of model file share: before one is written, and while one is read."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.storage import files


def check_destination(path: Path, kind: str, is_model: Callable[[Path], bool]) -> None:
    """Refuses a path in a missing folder, or one that holds anything but a model of this kind."""
    if path.exists() and not (path.is_file() and (is_model(path) or not path.stat().st_size)):
        raise DpshiftError(f"{path} exists and is not a {kind}; choose another name")
    files.require_parent(path)


def damaged(path: Path, file_format: str, problem: object) -> DpshiftError:
    """Returns the error for a model file that cannot be trusted."""
    return DpshiftError(f"{path} is a damaged {file_format} ({problem}); restore a copy")


@contextlib.contextmanager
def reporting_damage(path: Path, file_format: str) -> Iterator[None]:
    """Turns the errors that a missing or malformed field causes into a `damaged` error."""
    try:
        yield
    except KeyError as error:
        raise damaged(path, file_format, f"it has no field {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise damaged(path, file_format, error) from error


def stored_names(record: dict[str, Any], field: str) -> tuple[str, ...]:
    """Reads a JSON field that must be a list of one or more strings."""
    names = record[field]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{field} is not a list of names")
    return tuple(names)


def stored_array(record: dict[str, Any], field: str, shape: tuple[int, ...]) -> np.ndarray:
    """Reads a JSON field that must be finite numbers of this shape."""
    array = np.array(record[field], np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{field} is not {' x '.join(map(str, shape))} finite numbers")
    return array
