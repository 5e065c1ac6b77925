"""Splitting a batch over several devices, each of which holds the whole model and data.

A mesh of None means the default device alone, and then these functions change nothing.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpshift.checks import DpshiftError
from dpshift.data.lazy import LazyRows
from dpshift.privacy.keys import is_key

AXIS = "batch"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def mesh_of(devices: Sequence[jax.Device] | None) -> Mesh | None:
    """Checks a user's list of devices, and gives it one axis."""
    if devices is None:
        return None
    is_list = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
    if not is_list or not devices or len(set(devices)) < len(devices):
        raise DpshiftError("devices must be a list of different devices, such as jax.devices()")
    hosts = {device.process_index for device in devices}
    if hosts not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise DpshiftError("devices must belong to this process alone, or to every process")
    return Mesh(np.array(devices), (AXIS,))


def on_each(mesh: Mesh | None, f: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    """`f` run on every device, with each input and output either `WHOLE` or `SPLIT` over them."""
    if mesh is None:
        return f
    # With the check on, JAX would sum the devices' gradients before they are clipped.
    return jax.shard_map(f, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _as_numbers(f: Callable[[Any], Any], x: Any) -> Any:
    if not is_key(x):
        return f(x)
    return jax.random.wrap_key_data(f(jax.random.key_data(x)), impl=jax.random.key_impl(x))


def is_spread(mesh: Mesh | None, x: Any) -> bool:
    """Whether every device has a whole copy of `x` already."""
    if mesh is None:
        return True
    if isinstance(x, jax.core.Tracer):
        if mesh.is_multi_process:
            raise DpshiftError("processes cannot agree on a key under jit; call the step as it is")
        return True
    whole = NamedSharding(mesh, WHOLE)
    return isinstance(x, jax.Array) and x.sharding.is_equivalent_to(whole, x.ndim)


def spread(mesh: Mesh | None, tree: Any) -> Any:
    """A copy of each array on every device. Rows that stream from disk stay there.

    Each process supplies its own copy, and JAX does not compare them.
    """
    if mesh is None:
        return tree

    def copies(x: Any) -> jax.Array:
        parts = [jax.device_put(x, device) for device in mesh.local_devices]
        sharding = NamedSharding(mesh, WHOLE)
        return jax.make_array_from_single_device_arrays(np.shape(x), sharding, parts)

    def stays(x: Any) -> bool:
        return isinstance(x, LazyRows) or is_spread(mesh, x)

    return jax.tree.map(lambda x: x if stays(x) else _as_numbers(copies, x), tree)


def gathered(mesh: Mesh | None, tree: Any) -> Any:
    """This process's copy of what `spread` made."""
    if mesh is None:
        return tree
    return jax.tree.map(functools.partial(_as_numbers, lambda x: x.addressable_data(0)), tree)


def read_locally(mesh: Mesh, rows: jax.Array, read: Callable[[np.ndarray], Any]) -> Any:
    """`read(rows)`, where each process reads only the rows that are on its own devices."""

    def joined(*parts: jax.Array) -> jax.Array:
        shape, sharding = (len(rows), *parts[0].shape[1:]), NamedSharding(mesh, SPLIT)
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    shards = rows.addressable_shards
    return jax.tree.map(
        joined, *(jax.device_put(read(np.asarray(s.data)), s.device) for s in shards)
    )


def agreed(mesh: Mesh | None, tree: Any) -> Any:
    """The first process's values, on every process.

    With keys of their own, processes would draw different batches and add different noise to the
    same sum, and averaging their models would undo the noise.
    """
    if mesh is None or not mesh.is_multi_process:
        return tree

    def first(x: Any) -> Any:
        x = jax.numpy.asarray(x)
        return jax.numpy.asarray(multihost_utils.broadcast_one_to_all(np.asarray(x)), x.dtype)

    return jax.tree.map(lambda x: x if is_spread(mesh, x) else _as_numbers(first, x), tree)


def agreed_bytes(mesh: Mesh | None, content: bytes) -> bytes:
    """The first process's `content`, on every process. The others' may differ in length."""
    if mesh is None or not mesh.is_multi_process:
        return content
    size = int.from_bytes(np.asarray(agreed(mesh, np.frombuffer(len(content).to_bytes(8), "u1"))))
    padded = np.frombuffer(content[:size].ljust(size), np.uint8)
    return np.asarray(agreed(mesh, padded)).tobytes() if size else b""


def check_same(mesh: Mesh | None, what: str, *parts: Any) -> None:
    """Raises on every process unless all hold the same arrays and texts."""
    if mesh is None or not mesh.is_multi_process:
        return
    digest = 0
    for part in parts:
        raw: Any = (
            part.encode() if isinstance(part, str) else np.ascontiguousarray(part).view(np.uint8)
        )
        digest = zlib.crc32(raw, digest)
    if np.ptp(multihost_utils.process_allgather(np.uint32(digest))):
        raise DpshiftError(
            f"the processes differ in {what}; give each the same arguments, the whole training "
            "set and the same kind of device"
        )


def with_jax_settings(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` for another thread, under this thread's precision, default device and like settings."""
    names = ("enable_x64", "default_matmul_precision", "default_device", "threefry_partitionable")
    settings = [(getattr(jax, name), getattr(jax, name).value) for name in names]

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return f(*arguments)

    return call
