"""The model of a shift study, checked against its data before any training."""

import functools
import inspect
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax import nnx
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.models import MODELS
from dpshift.studies.runs import OwnParts
from dpshift.training import network
from dpshift.training.network import Model


def checked_model(config: ConfigDict, own: OwnParts, dataset: Dataset) -> tuple[Model, Any]:
    """The model, and the shapes of its parameters."""
    wanted, x = len(dataset.class_names) or 1, dataset.train.x
    model = MODELS[checks.one_of("model", config.model, MODELS)] if own.model is None else own.model

    def first_output(model: Model, x: jax.Array) -> tuple[jax.Array, Any]:
        structure, variables = network.split(jax.random.key(0), model, x)
        return structure.apply(variables, network.as_inputs(x)), variables.get("params", {})

    built = _built(model, wanted)
    try:
        row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        output, params = jax.eval_shape(functools.partial(first_output, built), row)
        shape = output.shape[1:]
    except (TypeError, AttributeError, flax.errors.FlaxError) as error:
        raise DpshiftError(
            f"the model cannot take inputs of shape {x.shape[1:]} ({type(error).__name__}: "
            f"{error}); fit its first layer to them"
        ) from error
    if shape != (wanted,):
        task = "is regression" if dataset.is_regression else f"has {wanted} classes"
        raise DpshiftError(
            f"the model's output has shape {shape}, but this study's task {task}; "
            "pass a function from the number of classes to a model"
        )
    return built, params


def _built(model: Any, outputs: int) -> Model:
    if isinstance(model, nn.Module | nnx.Module):
        return model
    try:
        builder = inspect.getattr_static(model, "__init__") if isinstance(model, type) else model
        takes_rngs = "rngs" in inspect.signature(builder).parameters
        return model(outputs, rngs=nnx.Rngs(0)) if takes_rngs else model(outputs)
    except TypeError as error:
        raise DpshiftError(
            f"cannot build the model from its number of outputs ({error}); give a Flax model, or "
            "a function such as `lambda outputs: Mine(64, outputs)`"
        ) from error
