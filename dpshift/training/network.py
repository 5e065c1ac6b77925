"""Linen and NNX models behind one functional interface."""

import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from dpshift.checks import DpshiftError

Model = nn.Module | nnx.Module
_DROPOUT = "dropout"
_MISSING_STREAM = re.compile(r'needs PRNG for "(.+?)"')


def as_inputs(x: Any) -> jax.Array:
    """uint8 means pixels, and becomes floats in [0, 1]; anything else is left alone."""
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x


@dataclasses.dataclass(frozen=True)
class Network:
    """A model's structure. Its variables are a dict whose "params" entry alone is trained.

    Attributes:
      apply_fn: from variables, a batch and a key or None to the outputs.
      fingerprint: of what it computes, so that JAX compiles again for a model that has changed.
    """

    apply_fn: Callable[[Any, jax.Array, jax.Array | None], Any]
    fingerprint: str = ""

    def apply(self, variables: Any, x: jax.Array, key: jax.Array | None = None) -> Any:
        """The outputs for a batch: in training mode with a key, in evaluation mode without."""
        return self.apply_fn(variables, x, key)

    def of_one(self, variables: Any, row: jax.Array, key: jax.Array | None = None) -> Any:
        """One example's outputs. A scalar, such as a penalty, is that of a batch of it alone."""

        def own(output: Any) -> Any:
            if jnp.ndim(output) and len(output) != 1:
                raise DpshiftError(
                    f"the model gives an output of shape {output.shape} for a batch of one; the "
                    "first axis of each must be the batch's"
                )
            return output[0] if jnp.ndim(output) else jnp.asarray(output)

        return jax.tree.map(own, self.apply(variables, row[None], key))

    def of_each(self, variables: Any, x: jax.Array, key: jax.Array | None = None) -> Any:
        """The outputs for a batch, each with one entry a row, even if the model gives a scalar."""
        outputs = self.apply(variables, x, key)
        if all(jnp.shape(output)[:1] == (len(x),) for output in jax.tree.leaves(outputs)):
            return outputs
        row_keys = None if key is None else jax.random.split(key, len(x))
        return jax.vmap(self.of_one, (None, 0, 0))(variables, x, row_keys)


def split(key: jax.Array, model: Model, x: Any) -> tuple[Network, dict[str, Any]]:
    """A model as structure and variables. Linen is initialised on the batch `x`; NNX is not."""
    if isinstance(model, nnx.Module):
        return _split_nnx(model)
    if isinstance(model, nn.Module):
        linen = _Linen(model if _is_hashable(model) else _ByIdentity(model))
        return Network(linen), dict(_init_linen(linen, key, x))
    raise DpshiftError(f"model must be a Flax linen or NNX module, not {type(model).__name__}")


def _mode(model: Any, is_training: bool) -> dict[str, Any]:
    """The model's own argument for training mode, under any of its usual names."""
    names = inspect.signature(model.__call__).parameters
    flags = dict.fromkeys(("train", "training", "is_training"), is_training)
    flags["deterministic"] = not is_training
    return {name: value for name, value in flags.items() if name in names}


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    value: nn.Module


@dataclasses.dataclass(frozen=True)
class _Linen:
    held: nn.Module | _ByIdentity

    @property
    def model(self) -> nn.Module:
        return self.held.value if isinstance(self.held, _ByIdentity) else self.held

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> Any:
        """Without a key dropout must be off, and any other random stream gets a fixed key."""
        mode = _mode(self.model, key is not None)
        rngs = {} if key is None else {_DROPOUT: key}
        # Linen lists a model's random streams nowhere, and names each when it lacks it.
        while True:
            try:
                return self.model.apply(variables, x, rngs=rngs, **mode)
            except flax.errors.InvalidRngError as error:
                name = (found := _MISSING_STREAM.search(str(error))) and found[1]
                if key is None and name == _DROPOUT:
                    raise DpshiftError(
                        "the model draws random numbers outside training; give its __call__ a "
                        "`train` argument that switches dropout off"
                    ) from error
                if not name or name in rngs:
                    raise DpshiftError(
                        f"a random stream does not reach its layer ({error}); list it in the "
                        "split_rngs of each nn.scan or nn.vmap around it"
                    ) from error
                source = jax.random.key(0) if key is None else key
                rngs[name] = jax.random.fold_in(source, zlib.crc32(name.encode()))


@functools.partial(jax.jit, static_argnums=0)
def _init_linen(linen: _Linen, key: jax.Array, x: jax.Array) -> Any:
    return linen.model.init(key, as_inputs(x), **_mode(linen.model, False))


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graphdef: Any

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> Any:
        state = (variables["params"], variables["rngs"], variables["constants"])
        model = nnx.merge(self.graphdef, *state, copy=True)
        if key is None:
            model.eval()
        else:
            model.set_attributes(deterministic=False, raise_if_not_found=False)
            _rekey(model, key)
        return model(x, **_mode(model, key is not None))


def _rekey(model: nnx.Module, key: jax.Array) -> None:
    streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
    for number, stream in enumerate(streams):
        # Replaced whole, since the model's own key may be of another kind.
        stream.key.set_value(jax.random.split(jax.random.fold_in(key, number), stream.key.shape))


def _split_nnx(model: nnx.Module) -> tuple[Network, dict[str, Any]]:
    graphdef, state = nnx.split(model)
    params, rngs, constants = nnx.split_state(state, nnx.Param, nnx.RngState, ...)
    return Network(_Nnx(graphdef)), {"params": params, "rngs": rngs, "constants": constants}
