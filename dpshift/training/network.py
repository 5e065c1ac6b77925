"""Linen, NNX, Equinox and Keras models, and plain functions, behind one functional interface.

Equinox and Keras are never imported here: whoever has a model of theirs has imported them.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.storage.archive import matching_names

Model = Any  # a module, or a pair of a module or function and its variables
_KEY_NAMES = ("key", "rng")
_MODE_NAMES = ("train", "training", "is_training", "deterministic")
_STATE_UPDATE = (
    "the model updates its state (BatchNorm statistics, say), which would leak examples outside "
    "the clipped gradient; {}, or use GroupNorm"
)
_DROPOUT = "dropout"
_MISSING_STREAM = re.compile(r'needs PRNG for "(.+?)"')


def as_inputs(x: Any) -> Any:
    """uint8 means pixels, and becomes floats in [0, 1]; anything else is left alone."""
    return jax.tree.map(lambda a: a.astype(jnp.float32) / 255 if a.dtype == jnp.uint8 else a, x)


class Function(NamedTuple):
    """A plain function `apply(variables, batch)`, and the variables that it starts from."""

    apply: Callable[..., Any]
    variables: Any


@dataclasses.dataclass(frozen=True)
class Network:
    """A model's structure. Its variables are a dict whose "params" entry alone is trained.

    Attributes:
      apply_fn: from variables, a batch and a key or None to the outputs.
      fingerprint: of what it computes, so that JAX compiles again for a model that has changed.
    """

    apply_fn: Callable[[Any, Any, jax.Array | None], Any]
    fingerprint: str = ""

    def apply(self, variables: Any, x: Any, key: jax.Array | None = None) -> Any:
        """The outputs for a batch: in training mode with a key, in evaluation mode without."""
        return self.apply_fn(variables, x, key)

    def of_one(self, variables: Any, row: Any, key: jax.Array | None = None) -> Any:
        """One example's outputs. A scalar, such as a penalty, is that of a batch of it alone."""

        def own(output: Any) -> Any:
            if jnp.ndim(output) and len(output) != 1:
                raise DpshiftError(
                    f"the model gives an output of shape {output.shape} for a batch of one; the "
                    "first axis of each must be the batch's"
                )
            return output[0] if jnp.ndim(output) else jnp.asarray(output)

        return jax.tree.map(own, self.apply(variables, jax.tree.map(lambda a: a[None], row), key))

    def of_each(self, variables: Any, x: Any, key: jax.Array | None = None) -> Any:
        """The outputs for a batch, each with one entry a row, even if the model gives a scalar."""
        outputs, count = self.apply(variables, x, key), lazy.count(x)
        if all(jnp.shape(output)[:1] == (count,) for output in jax.tree.leaves(outputs)):
            return outputs
        row_keys = None if key is None else jax.random.split(key, count)
        return jax.vmap(self.of_one, (None, 0, 0))(variables, x, row_keys)


def is_model(model: Any) -> bool:
    """Whether it is a model as it stands, and not a function that would need variables."""
    is_pair = isinstance(model, tuple) and len(model) == 2 and callable(model[0])
    is_flax = isinstance(model, nn.Module | nnx.Module)
    return is_pair or is_flax or _is_equinox(model) or _is_keras(model)


def with_variables(model: Any, variables: Any = None) -> tuple[Model, Any]:
    """Returns a model, and the variables that replace its own, if any.

    They may come beside it in a pair, or as `variables`. A plain function has none of its own, and
    so is joined to them.
    """
    if isinstance(model, tuple) and is_model(model) and not isinstance(model, Function):
        if variables is not None:
            raise DpshiftError("the model comes with its variables already; give them only once")
        model, variables = model
    if is_model(model):
        return model, variables
    if callable(model) and not isinstance(model, type) and variables is not None:
        return Function(model, variables), None
    raise DpshiftError(
        "model must be a Flax (linen or NNX), Equinox or Keras model, or a pair (function, "
        f"parameters), not {type(model).__name__}"
    )


def split(key: jax.Array, model: Model, x: Any) -> tuple[Network, dict[str, Any]]:
    """A model as structure and variables. Linen is initialised on the batch `x`; no other is."""
    model, given = with_variables(model)
    if isinstance(model, nn.Module):
        linen = _Linen(_comparable(model))
        network, own = Network(linen), dict(_init_linen(linen, key, x))
    elif isinstance(model, nnx.Module):
        network, own = _split_nnx(model)
    elif isinstance(model, Function):
        network, own = _split_function(model)
    else:
        network, own = _split_equinox(model) if _is_equinox(model) else _split_keras(model, x)
    if given is None:
        return network, own
    if _is_keras(model) and isinstance(given, Mapping) and given.keys() == own.keys():
        given = _named_like(own, given)
    shapes = functools.partial(jax.tree.map, jnp.shape)
    if not isinstance(given, Mapping) or shapes(dict(given)) != shapes(own):
        raise DpshiftError(
            "variables must be shaped like the result of model.init, or like this model's "
            "variables after train"
        )
    return network, dict(given)


def trace(model: Model, x: Any) -> tuple[Network, dict[str, Any], Any]:
    """As `split`, with only the shapes of the variables, and then those of one row's outputs.

    Nothing is computed, and of the inputs `x` only the shapes and types are used.
    """
    found, (bare, _) = [], with_variables(model)
    if _is_keras(bare):
        _build(bare, x)  # within the trace, its variables would be made of traced values

    def run(x: Any) -> tuple[Any, Any]:
        network, variables = split(jax.random.key(0), model, x)
        found.append(network)
        return variables, network.of_one(variables, jax.tree.map(lambda a: a[0], as_inputs(x)))

    variables, outputs = jax.eval_shape(run, lazy.blank(x))
    return found[0], variables, outputs


def with_values(model: Any, variables: dict[str, Any]) -> Any:
    """Undoes `split`. NNX and Keras models hold their values, and so are changed in place."""
    model = model[0] if isinstance(model, tuple) else model
    if isinstance(model, nnx.Module):
        nnx.update(model, variables["params"], variables["constants"])
    elif isinstance(model, nn.Module):
        return model.bind(variables)
    elif _is_equinox(model):
        return sys.modules["equinox"].combine(variables["params"], variables["constants"], model)
    elif _is_keras(model):
        held = _keras_variables(model)
        values = jax.tree.leaves(_named_like(held, variables))
        for one, value in zip(jax.tree.leaves(held), values, strict=True):
            one.assign(value)
        for layer in _normalizers(model):
            layer.finalize_state()
    else:
        return functools.partial(model, _own_variables(variables))
    return model


def check_gives_logits(model: Model) -> None:
    """Refuses a Keras model that ends in probabilities, which would be taken for logits."""
    last = model[0] if isinstance(model, tuple) else model
    if not _is_keras(last):
        return
    while getattr(last, "layers", None):
        last = last.layers[-1]
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__).lower()
    if name in ("softmax", "sigmoid"):
        raise DpshiftError(
            f"the model ends in a {name}, and classes are read from logits; remove that "
            "activation, and give a loss of your own from_logits=True"
        )


def check_predicts_logits(network: Network) -> None:
    """As `check_gives_logits`, for a model that was split."""
    if isinstance(network.apply_fn, _Keras):
        check_gives_logits(network.apply_fn.model)


def _bound(
    f: Callable[..., Any], x: Any, is_training: bool, skipped: int = 0
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that hand `x`, and the mode under any of its usual names, to the model `f`.

    Several inputs are one argument, unless `f` names each key of a dict or needs each item of a
    tuple. Its first `skipped` parameters are not for inputs.
    """
    parameters = dict(list(inspect.signature(f).parameters.items())[skipped:])
    mode = {n: is_training != (n == "deterministic") for n in _MODE_NAMES if n in parameters}
    if isinstance(x, dict) and x.keys() <= parameters.keys():
        return (), x | mode
    needed = [
        name
        for name, p in parameters.items()
        if p.default is p.empty
        and p.kind <= p.POSITIONAL_OR_KEYWORD
        and name not in (*_MODE_NAMES, *_KEY_NAMES)
    ]
    if isinstance(x, dict) and len(needed) > 1:
        raise DpshiftError(
            f"the inputs have the keys {list(x)}, and the model takes {needed}; drop or rename "
            "the others"
        )
    return x if isinstance(x, tuple) and len(needed) == len(x) > 1 else (x,), mode


def _keyed(f: Callable[..., Any], key: jax.Array | None) -> dict[str, Any]:
    """The argument that hands a key to `f`, if it takes one."""
    return {name: key for name in _KEY_NAMES if name in inspect.signature(f).parameters}


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _comparable(value: Any) -> Any:
    """Equal models share a compiled step. One that cannot be hashed equals itself alone."""
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return value


@dataclasses.dataclass(frozen=True)
class _Holding:
    held: Any

    @property
    def model(self) -> Any:
        return self.held.value if isinstance(self.held, _ByIdentity) else self.held


class _Linen(_Holding):
    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> Any:
        """Without a key dropout must be off, and any other random stream gets a fixed key."""
        args, kwargs = _bound(self.model.__call__, x, key is not None)
        rngs = {} if key is None else {_DROPOUT: key}
        # Linen lists a model's random streams nowhere, and names each when it lacks it.
        while True:
            try:
                return self.model.apply(variables, *args, rngs=rngs, **kwargs)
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
def _init_linen(linen: _Linen, key: jax.Array, x: Any) -> Any:
    args, kwargs = _bound(linen.model.__call__, as_inputs(x), False)
    return linen.model.init(key, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graphdef: Any

    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> Any:
        state = (variables["params"], variables["rngs"], variables["constants"])
        model = nnx.merge(self.graphdef, *state, copy=True)
        if key is None:
            model.eval()
        else:
            model.set_attributes(deterministic=False, raise_if_not_found=False)
            _rekey(model, key)
        args, kwargs = _bound(model.__call__, x, key is not None)
        return model(*args, **kwargs)


def _rekey(model: nnx.Module, key: jax.Array) -> None:
    streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
    for number, stream in enumerate(streams):
        # Replaced whole, since the model's own key may be of another kind.
        stream.key.set_value(jax.random.split(jax.random.fold_in(key, number), stream.key.shape))


def _split_nnx(model: nnx.Module) -> tuple[Network, dict[str, Any]]:
    graphdef, state = nnx.split(model)
    params, rngs, constants = nnx.split_state(state, nnx.Param, nnx.RngState, ...)
    return Network(_Nnx(graphdef)), {"params": params, "rngs": rngs, "constants": constants}


class _Plain(_Holding):
    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> Any:
        args, kwargs = _bound(self.model, x, key is not None, skipped=1)
        return self.model(_own_variables(variables), *args, **kwargs, **_keyed(self.model, key))


def _own_variables(variables: dict[str, Any]) -> Any:
    """The variables in the form in which they came with the function."""
    if "constants" in variables:
        return {"params": variables["params"], **variables["constants"]}
    return variables["params"]


def _split_function(model: Function) -> tuple[Network, dict[str, Any]]:
    given = jax.tree.map(jnp.asarray, model.variables)
    variables = {"params": given}
    if isinstance(given, Mapping) and "params" in given:
        constants = {name: value for name, value in given.items() if name != "params"}
        variables = {"params": given["params"], "constants": constants}
    if not all(jnp.issubdtype(p.dtype, jnp.floating) for p in jax.tree.leaves(variables["params"])):
        raise DpshiftError(
            'parameters must be floats; pass {"params": ..., "other": ...} to keep others fixed'
        )
    return Network(_Plain(_comparable(model.apply))), variables


def _is_equinox(model: Any) -> bool:
    return "equinox" in sys.modules and isinstance(model, sys.modules["equinox"].Module)


class _Equinox(_Holding):
    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> Any:
        """An Equinox model takes one example."""
        eqx = sys.modules["equinox"]
        model = eqx.combine(variables["params"], variables["constants"], self.model)
        model = eqx.nn.inference_mode(model, key is None)

        def of_one(row: Any, row_key: jax.Array | None) -> Any:
            args, kwargs = _bound(model.__call__, row, key is not None)
            return model(*args, **kwargs, **_keyed(model.__call__, row_key))

        return jax.vmap(of_one)(x, None if key is None else jax.random.split(key, lazy.count(x)))


def _split_equinox(model: Any) -> tuple[Network, dict[str, Any]]:
    eqx = sys.modules["equinox"]

    def is_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    if any(map(is_state, jax.tree.leaves(model, is_leaf=is_state))):
        raise DpshiftError(_STATE_UPDATE.format("take out the layers that need a State"))
    arrays, static = eqx.partition(model, eqx.is_array)
    params, constants = eqx.partition(jax.tree.map(jnp.asarray, arrays), eqx.is_inexact_array)
    return Network(_Equinox(_comparable(static))), {"params": params, "constants": constants}


def _is_keras(model: Any) -> bool:
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].Layer)


def _keras_variables(model: Any) -> dict[str, OrderedDict[str, Any]]:
    def by_path(held: list[Any]) -> OrderedDict[str, Any]:
        paths = [one.path.removeprefix(f"{model.name}/") for one in held]
        names = [p if paths.count(p) == 1 else f"{p}_{n}" for n, p in enumerate(paths)]
        return OrderedDict(zip(names, held, strict=True))

    parts = {"params": model.trainable_variables, "constants": model.non_trainable_variables}
    return {name: by_path(held) for name, held in parts.items()}


def _named_like(own: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Arranges a Keras model's values like `own`, of a copy that may freeze other layers."""
    values = {**given["params"], **given["constants"]}
    names = [*own["params"], *own["constants"]]
    if not (found := matching_names(names, list(values))):
        raise DpshiftError("these variables are of another model; build the one that made them")
    renamed = dict(zip(names, found, strict=True))
    return {part: OrderedDict((n, values[renamed[n]]) for n in held) for part, held in own.items()}


def _normalizers(model: Any) -> list[Any]:
    """The layers that compute with a copy of their variables, which `finalize_state` renews."""
    kind = sys.modules["keras"].layers.Normalization
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


@contextlib.contextmanager
def _normalizing_by(model: Any, constants: list[Any]) -> Iterator[None]:
    earlier = [(layer, layer.mean, layer.variance) for layer in _normalizers(model)]
    values = list(zip(model.non_trainable_variables, constants, strict=True))
    try:
        with sys.modules["keras"].StatelessScope(state_mapping=values):
            for layer, _, _ in earlier:
                layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in earlier:
            layer.mean, layer.variance = mean, variance


class _Keras(_Holding):
    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> Any:
        params, constants = (list(variables[name].values()) for name in ("params", "constants"))
        held = self.model.non_trainable_variables
        seeds = [n for n, one in enumerate(held) if one.name == "seed_generator_state"]
        for number in seeds if key is not None else ():
            assert key is not None
            constants[number] = jax.random.bits(jax.random.fold_in(key, number), (2,), jnp.uint32)
        constants = [jnp.asarray(c, one.dtype) for c, one in zip(constants, held, strict=True)]
        with _normalizing_by(model := self.model, constants):
            outputs, later = model.stateless_call(params, constants, x, training=key is not None)
        if any(later[n] is not constants[n] for n in range(len(held)) if n not in seeds):
            raise DpshiftError(_STATE_UPDATE.format("set trainable=False on such layers"))
        return outputs


def _build(model: Any, x: Any) -> None:
    """A Keras model makes its variables at its first call."""
    if (backend := sys.modules["keras"].config.backend()) != "jax":
        raise DpshiftError(f"Keras runs on {backend}; set KERAS_BACKEND=jax before importing it")
    if not model.built:
        model(as_inputs(lazy.blank(x)))


def _split_keras(model: Any, x: Any) -> tuple[Network, dict[str, Any]]:
    _build(model, x)
    if any(one.regularizer or one.constraint for one in model.trainable_variables):
        warnings.warn(
            "Keras's regularisers and constraints are not applied; put them in the optimiser, as "
            "with optax.add_decayed_weights",
            stacklevel=1,
        )
    values = jax.tree.map(lambda one: one.value, _keras_variables(model))
    return Network(_Keras(_ByIdentity(model))), values
