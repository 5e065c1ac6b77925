"""What a causal language model is for: scoring texts, and going on with them."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.models.pretrained import tuning
from dpshift.models.pretrained.architectures import Weights
from dpshift.models.pretrained.backbone import Backbone, Pretrained
from dpshift.models.pretrained.texts import PADDING


def losses(model: Pretrained, x: Any, length: int) -> np.ndarray:
    """Returns each text's mean loss a token, in nats, over its first `length` tokens."""
    of_batch = functools.partial(_losses, model.backbone, model.weights)
    return model.over_rows(of_batch, model.inputs(x, length), ())


def continued(
    model: Pretrained, prompts: Iterable[str], length: int, temperature: float, seed: int | None
) -> list[str]:
    """Draws tokens after each prompt, until the model ends the text or it has `length` of them."""
    temperature = checks.number("temperature", temperature, at_least=0)
    rng = np.random.default_rng(seed if seed is None else checks.integer("seed", seed, at_least=0))
    x, tokenizer = model.tokens(prompts, length), model.tokenizer
    assert tokenizer
    assert tokenizer.ends
    end, places = tokenizer.ends[1], (x >= 0).sum(axis=1) - 1
    if (is_cut := x[np.arange(len(x)), places] != end).any():
        raise DpshiftError(f"prompt {is_cut.argmax()} fills all {length} tokens; raise length")
    for row, start in zip(x, places.tolist(), strict=True):
        row[start] = PADDING
        for place in range(start, length):
            seen = row[None, : max(16, 1 << (place - 1).bit_length())]  # few shapes to compile
            logits = np.asarray(_logits_after(model.backbone, model.weights, seen, place - 1))
            row[place] = np.argmax(logits + temperature * rng.gumbel(size=len(logits)))
            if row[place] == end:
                break
    return [tokenizer.text(row) for row in x]


@functools.partial(jax.jit, static_argnums=0)
def _losses(backbone: Backbone, weights: Weights, x: jax.Array) -> jax.Array:
    states = backbone.hidden(weights, x[:, :-1])
    return tuning.mean_token_loss(states @ tuning.output_table(backbone, weights).T, x)


@functools.partial(jax.jit, static_argnums=0)
def _logits_after(backbone: Backbone, weights: Weights, x: jax.Array, place: int) -> jax.Array:
    return tuning.output_table(backbone, weights) @ backbone.hidden(weights, x)[0, place]
