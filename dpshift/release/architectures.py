"""A model by name, so that a file can rebuild a shipped one without holding any code."""

import dataclasses
from typing import Any

import flax.linen as nn

from dpshift import checks, models
from dpshift.training.network import Model

# Files hold these names, and the names of each model's fields and parameters.
_SHIPPED: dict[str, type[nn.Module]] = {
    "LogisticRegression": models.LogisticRegression,
    "CifarCNN": models.CifarCNN,
    "GreyCNN": models.GreyCNN,
    "ResNet18": models.ResNet18,
    "Transformer": models.Transformer,
    "WideResNet": models.WideResNet,
}


def described(model: Model) -> dict[str, Any]:
    """`arguments` is None for the user's own model, whose fields could hold anything."""
    name = type(model).__name__
    if (kind := _SHIPPED.get(name)) is None or type(model) is not kind:
        return {"name": name, "arguments": None}
    fields = [f.name for f in dataclasses.fields(kind) if f.name not in ("parent", "name")]
    return {"name": name, "arguments": {field: int(getattr(model, field)) for field in fields}}


def rebuilt(description: dict[str, Any], arrays: int) -> Model | None:
    """`arrays` is how many the file holds. More blocks than that could take days to trace."""
    if description["arguments"] is None:
        return None
    checks.integer("blocks", description["arguments"].get("blocks", 0), at_least=0, at_most=arrays)
    kind = _SHIPPED[checks.one_of("model", description["name"], _SHIPPED)]
    sizes = description["arguments"].items()
    return kind(**{name: checks.integer(name, size, at_least=1) for name, size in sizes})
