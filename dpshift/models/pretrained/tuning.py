"""A pretrained network as an NNX model to train: whole, by LoRA, or by its head alone.

What is trained is an `nnx.Param`. The rest are constants, which get no gradient and no noise.
"""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.models.pretrained.architectures import (
    LANGUAGE_MODEL,
    OUTPUT_TABLE,
    TOKEN_TYPES,
    Weights,
)

if TYPE_CHECKING:
    from dpshift.models.pretrained.backbone import Backbone, Pretrained

METHODS = ("lora", "head", "whole")
RANK = 8
# DP-SGD leaves the same noise on every parameter, and a pretrained layer bears far less of it than
# a new head does. So each kind of parameter has a scale, and one learning rate suits them all.
# That of a pretrained tensor follows its entries, which are four times as large in e5 as in DINOv2.
FEATURE_NORM = 10.0
_LORA_SHARE, _WHOLE_SHARE = 0.5, 0.25
_WHOLE_POWERS = (-12, -6)  # of two, so that scaling rounds nothing
_MIXING_SCALE = 0.25


class LinearHead(nnx.Module):
    """Logits from pooled features, which are first brought to one length."""

    def __init__(self, width: int, outputs: int) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, width)))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def tensors(self) -> dict[str, jax.Array]:
        """Returns the layer as `head_logits` takes it."""
        return {"weight": FEATURE_NORM * self.weight[...], "bias": self.bias[...]}

    def __call__(self, features: jax.Array) -> jax.Array:
        return head_logits(self.tensors(), features)


def head_logits(head: Weights, features: jax.Array) -> jax.Array:
    """Applies a linear layer to the features, scaled to length 1."""
    scale = jax.lax.rsqrt(jnp.square(features).sum(-1, keepdims=True) + 1e-12)
    return (scale * features) @ head["weight"].T + head["bias"]


class _Adapter(nnx.Module):
    """LoRA's change to a layer's weight (Hu et al., 2022), which starts at zero."""

    def __init__(
        self, outputs: int, inputs: int, rank: int, size: float, rng: np.random.Generator
    ) -> None:
        self.a = nnx.Param(jnp.asarray(rng.standard_normal((rank, inputs), np.float32)))
        self.b = nnx.Param(jnp.zeros((outputs, rank)))
        self.scale = _LORA_SHARE * size * rank**-0.5

    def change(self, is_transposed: bool) -> jax.Array:
        a, b = self.scale * self.a[...], self.b[...]
        return a.T @ b.T if is_transposed else b @ a


def _entry_size(tensor: jax.Array) -> float:
    """The root mean square, rounded so that every machine finds the same."""
    return float(f"{np.sqrt(np.square(np.asarray(tensor)).mean(dtype=float)):.2g}")


def _whole_scale(tensor: jax.Array) -> float:
    wanted = np.clip(_WHOLE_SHARE * _entry_size(tensor), *np.exp2(_WHOLE_POWERS))
    return float(np.exp2(np.floor(np.log2(wanted))))


class TunableModel(nnx.Module):
    """A pretrained network with a head. `Pretrained.tunable` makes one, and describes it."""

    def __init__(
        self, base: "Pretrained", outputs: int | None, method: str, rank: int | None
    ) -> None:
        rank = checked_rank(method, rank)
        if outputs is None and base.kind != LANGUAGE_MODEL:
            raise DpshiftError(
                f"{base.files.name} is a {base.kind}, which learns only from labels; give it "
                "labels and classes, or name a causal language model"
            )
        self.backbone, self.is_language_model = base.backbone, outputs is None
        if outputs is not None:
            self.head = LinearHead(base.width, checks.integer("outputs", outputs, at_least=1))
        elif method == "head":
            # The output layer is as large as the vocabulary, so a map before it is trained.
            self.mixing = nnx.Param(jnp.zeros((base.width, base.width)))
        unread = [TOKEN_TYPES, *[OUTPUT_TABLE] * (outputs is not None)]
        rng, whole, fixed, adapters = np.random.default_rng(0), {}, {}, {}
        scales = {}
        for name, tensor in base.weights.items():
            if method == "whole" and name not in unread:
                scales[name] = _whole_scale(tensor)
                whole[name] = nnx.Param(tensor / scales[name])
                continue
            fixed[name] = nnx.Variable(tensor)
            if rank and tensor.ndim == 2 and any(part.isdigit() for part in name.split(".")):
                rows, columns = tensor.shape[::-1] if self._is_transposed else tensor.shape
                adapters[name] = _Adapter(rows, columns, rank, _entry_size(tensor), rng)
        self.scales = tuple(scales.items())
        self.whole, self.base, self.lora = nnx.Dict(whole), nnx.Dict(fixed), nnx.Dict(adapters)

    @property
    def _is_transposed(self) -> bool:
        """GPT-2 alone stores its layers as (inputs, outputs)."""
        return self.backbone.architecture.family.converter == "gpt2"

    def weights(self) -> dict[str, jax.Array]:
        """Returns the network's tensors by their names on Hugging Face, with all changes merged."""
        weights = self._body()
        if hasattr(self, "mixing"):
            table = output_table(self.backbone, weights)
            weights[OUTPUT_TABLE] = table + table @ self._mixing().T
        return weights

    def _body(self) -> dict[str, jax.Array]:
        weights = {name: held[...] for name, held in self.base.items()}
        weights |= {name: scale * self.whole[name][...] for name, scale in self.scales}
        for name, adapter in self.lora.items():
            weights[name] += adapter.change(self._is_transposed)
        return weights

    def _mixing(self) -> jax.Array:
        return self.mixing[...] * (_MIXING_SCALE * self.mixing.shape[0] ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        weights = self._body()
        if not self.is_language_model:
            return self.head(self.backbone.pooled(weights, x))
        states = self.backbone.hidden(weights, x[:, :-1])
        if hasattr(self, "mixing"):
            states += states @ self._mixing()
        return mean_token_loss(states @ output_table(self.backbone, weights).T, x)


def output_table(backbone: "Backbone", weights: Weights) -> jax.Array:
    """Returns a language model's output layer, which may be its embeddings."""
    return weights.get(OUTPUT_TABLE, weights[backbone.architecture.family.token_table])


def mean_token_loss(logits: jax.Array, x: jax.Array) -> jax.Array:
    """Returns each row's mean cross-entropy, from the logits after all its tokens but the last."""
    following, is_token = jnp.maximum(x[:, 1:], 0), x[:, 1:] >= 0
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), following)
    return jnp.where(is_token, losses, 0).sum(axis=1) / jnp.maximum(is_token.sum(axis=1), 1)


def checked_rank(method: str, rank: int | None) -> int | None:
    """Checks the method, and returns LoRA's rank or, for another method, None."""
    if checks.one_of("method", method, METHODS) == "lora":
        return checks.integer("rank", RANK if rank is None else rank, at_least=1, at_most=1024)
    if rank is not None:
        raise DpshiftError(f"rank is for the method lora, not {method}; leave it out")
    return None


def own_loss(output: jax.Array, label: jax.Array) -> jax.Array:
    """The loss of a language model, which is its output. The label is not read."""
    return output
