"""`finetune`: a pretrained transformer, tuned to a target epsilon by `release_model`."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.persons import person_numbers
from dpshift.models.pretrained import backbone, tuning
from dpshift.models.pretrained.backbone import Pretrained
from dpshift.release.finetuned_model import FinetunedModel, input_spec_of
from dpshift.release.rows import Label, PrivateRows, declared_classes
from dpshift.release.training import release_model

EPOCHS, HEAD_EPOCHS = 5, 20
_BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 25, 256, 4096
# Where noise outweighs the gradient, Adam's steps add up to a random walk of about this length.
_TOTAL_NOISE = 0.1
_READING = 0.95  # the share of a head's progress that goes to the features


def finetune(
    model: str | os.PathLike[str] | Pretrained,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    classes: Sequence[Label] | None = None,
    method: str = "lora",
    rank: int | None = None,
    length: int | None = None,
    **options: Any,
) -> FinetunedModel:
    """Fine-tunes a pretrained transformer by DP-SGD to a target epsilon, as a model to hand on.

    The guarantee is that of `release_model`, for each row or, with `units`, each person. It does
    not cover what the model had learned before. This needs `pip install 'dpshift[pretrained]'`.

    Args:
      model: a name on Hugging Face, a folder, or what `load_pretrained` returned.
      x: texts; or images, grey or RGB, as uint8 or as floats in [0, 1].
      y: each row's label. Without labels, a causal language model learns the texts themselves.
      epsilon: the whole privacy budget.
      classes: every label that can occur. They are public, so do not take them from `y`.
      method: "lora" trains a low-rank change to each dense layer, and a head. "head" trains the
        head alone, which is far faster, and "whole" every weight.
      rank: of LoRA; by default 8.
      length: the tokens that are read of each text; by default 128. Time grows with it.
      **options: of `release_model`, such as `delta`, `units`, `epochs`, `learning_rate` and
        `checkpoint`. The optimiser is Adam, and the defaults follow from the number of units.

    Returns:
      A `FinetunedModel`, with `guarantee`, `statement`, `save` and `export`. A classifier has
      `predict` and `predict_proba`, and a language model `losses` and `generate`.

    Raises:
      DpshiftError: for bad input, before any budget is spent, or if training diverged.

    Example:
      >>> import dpshift
      >>> tuned = dpshift.finetune(
      ...     "intfloat/e5-small-v2", texts, labels, classes=["bad", "good"], epsilon=8
      ... )  # doctest: +SKIP
      >>> tuned.predict(["A fine film."])  # doctest: +SKIP
      array(['good'], dtype='<U4')
    """
    epsilon = checks.number("epsilon", epsilon, above=0, at_most=1e4)
    rank = tuning.checked_rank(method, rank)
    if (y is None) != (classes is None):
        raise DpshiftError(
            "labels and classes go together; give both for a classifier, as in "
            'classes=["no", "yes"], or neither for a language model'
        )
    classes = None if classes is None else declared_classes(classes)
    base = model if isinstance(model, Pretrained) else backbone.load(model)
    network: Any = base.tunable(len(classes) if classes else None, method, rank)
    x = base.inputs(x, length)
    spec = input_spec_of(base, x.shape[1] if base.tokenizer else None)
    if classes is None:
        y, options = np.zeros(len(x), np.int32), {"loss": tuning.own_loss} | options
        if options.get("score", "auto") == "auto":
            options["score"] = _likelihood
    # Nothing below the head changes, so each row goes through the transformer only once.
    is_linear = bool(classes) and method == "head" and options.get("augment") is None
    options = _with_defaults(options, len(x), HEAD_EPOCHS if is_linear else EPOCHS)
    if is_linear:
        PrivateRows.checked((x, y), options.get("units"), classes)  # before the long wait
        report = options.get("on_progress", lambda share: None)
        x = base.features(x, on_progress=lambda share: report(_READING * share))
        options["on_progress"] = lambda share: report(_READING + (1 - _READING) * share)
        network = network.head

    released = release_model(network, (x, y), epsilon=epsilon, classes=classes, **options)
    network = released.load_into(network)
    tuned = base.with_weights(base.weights if is_linear else network.weights())
    head = (network if is_linear else network.head).tensors() if classes else {}
    return FinetunedModel(released.account, tuned, head, classes, spec, method, rank)


def _likelihood(loss: jax.Array, label: jax.Array) -> jax.Array:
    """A language model's merit in a search. The root keeps it well above the score's noise."""
    return jnp.exp(-loss / 4)


def _with_defaults(options: dict[str, Any], rows: int, epochs: float) -> dict[str, Any]:
    """Fills in the hyperparameters that were not given. They follow from public numbers alone."""
    given = {name: value for name, value in options.items() if value is not None}
    count = person_numbers(given["units"], "units").max() + 1 if "units" in given else rows
    usual = int(np.clip(count // _BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH))
    # A search trains on fewer units, so no batch is the whole of them.
    defaults = {"epochs": epochs, "clip_norm": 1.0, "batch_size": max(min(usual, count // 2), 1)}
    given = defaults | given
    if "optimizer" in given:
        return given
    sizes = [checks.number("batch_size", size, above=0) for size in np.ravel(given["batch_size"])]
    steps = checks.number("epochs", given["epochs"], above=0) * count / min(sizes, default=1)
    rate = float(f"{_TOTAL_NOISE / math.sqrt(max(steps, 1)):.2g}")
    return {"optimizer": optax.adam, "learning_rate": rate} | given
