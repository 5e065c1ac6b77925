"""Runs one mechanism's audit, in this process or in a new one that has the devices for it."""

import os
import pickle
import pkgutil
import subprocess
import sys
import zlib
from collections.abc import Callable

import jax

from dpshift.audit import estimator
from dpshift.audit.catalogue import MECHANISMS
from dpshift.audit.report import Finding
from dpshift.checks import DpshiftError
from dpshift.privacy import keys


def audit_named(
    name: str, count: int, seed: int, risk: float, on_progress: Callable[[float], None]
) -> Finding:
    """Audits the catalogue's mechanism of this name, with `count` trials on each neighbour."""
    if name == "sharded" and jax.local_device_count() < 2:
        return _on_virtual_devices(name, count, seed, risk, on_progress)
    key = jax.random.fold_in(keys.key_from(seed), zlib.crc32(name.encode()))
    target = pkgutil.resolve_name(f"dpshift.audit.{MECHANISMS[name].builder}")()
    return estimator.audit(key, name, target, count, risk, on_progress)


def _on_virtual_devices(
    name: str, count: int, seed: int, risk: float, on_progress: Callable[[float], None]
) -> Finding:
    """Audits in a child process with two CPU devices, since JAX fixes its devices at start-up."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables) as child:
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump((name, count, seed, risk), child.stdin)
            child.stdin.close()
            while isinstance(message := pickle.load(child.stdout), float):
                on_progress(message)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise DpshiftError(
                f"the process that audits {name} on two virtual devices failed; set "
                "JAX_NUM_CPU_DEVICES=2 to audit it in this one"
            ) from error
        finally:
            child.kill()
    return message


def _serve() -> None:
    """The child process's side: audits, and sends each share of progress and then the finding."""

    def send(message: float | Finding) -> None:
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    if jax.local_device_count() < 2:  # or it would start processes without end
        raise RuntimeError("JAX ignored JAX_NUM_CPU_DEVICES")
    name, count, seed, risk = pickle.load(sys.stdin.buffer)
    send(audit_named(name, count, seed, risk, send))
