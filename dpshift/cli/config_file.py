"""Reading `--config`. A Python file is the user's own program, and runs; JSON never does."""

import json
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from dpshift.checks import DpshiftError


def read(path: Path) -> Mapping[str, Any] | ConfigDict:
    path = path.expanduser()
    if not path.is_file():
        raise DpshiftError(f"there is no config file {path}")
    try:
        settings = json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else _run(path)
    except Exception as error:  # the user's own code can raise anything
        raise DpshiftError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    if not isinstance(settings, Mapping | ConfigDict):
        raise DpshiftError(f"{path} must hold a JSON object, or a get_config() that returns a dict")
    if "format_version" not in settings:
        return settings
    own = list(settings.get("own_parts", ()))
    own += ["dataset"] if settings.get("data", {}).get("is_from_python") else []
    if own:
        raise DpshiftError(
            f"{path} does not hold the {own[0]} that its study got from Python; run that "
            "code, or its config file, again"
        )
    return settings.get("config", {})


def _run(path: Path) -> Any:
    """As a module that stays loaded, for its classes' sake, and can import its neighbours."""
    module = sys.modules["dpshift_config"] = types.ModuleType("dpshift_config")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return getattr(module, "get_config", lambda: None)()
