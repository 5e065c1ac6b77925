"""KerasHub's networks, as pure functions of tensors that keep Hugging Face's names and layouts.

KerasHub's converter assigns such tensors to a network's variables. Here it runs inside the traced
function, so the network holds no weights of its own, and trained tensors need no converting back.
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpshift.checks import DpshiftError
from dpshift.models.pretrained.hub import CONFIG, import_extra

ENCODER, LANGUAGE_MODEL, VISION = "text encoder", "causal language model", "vision transformer"
OUTPUT_TABLE, POSITIONS = "lm_head.weight", "embeddings.position_embeddings"
TOKEN_TYPES = "embeddings.token_type_embeddings.weight"
# The converters ask for these, but no output that dpshift reads depends on them.
UNUSED = ("pooler.dense.weight", "pooler.dense.bias", "embeddings.mask_token")

Weights = Mapping[str, Any]


class Family(NamedTuple):
    """One `model_type` of Hugging Face.

    Attributes:
      kind: what it is.
      converter: the end of the name of KerasHub's converter.
      prefix: what tensors' names begin with where the network was saved with a head.
      fixed: settings that KerasHub does not read, each with the one value that it implements.
      passed: KerasHub's argument for each setting that its converter leaves out.
      token_table: a language model's embeddings, which may be its output layer too.
    """

    kind: str
    converter: str
    prefix: str
    fixed: Mapping[str, Any]
    passed: Mapping[str, str] = {}
    token_table: str = ""


_GELU = {"hidden_act": "gelu"}
_BERT = _GELU | {"position_embedding_type": "absolute", "is_decoder": False}
_ROBERTA = _BERT | {"layer_norm_eps": 1e-5, "pad_token_id": 1}
_GPT2 = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_SILU = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_QWEN = _SILU | {"use_sliding_window": False, "rope_scaling": None}
_RMS, _TOKENS = {"rms_norm_eps": "layer_norm_epsilon"}, "embed_tokens.weight"
FAMILIES = {
    "bert": Family(ENCODER, "bert", "bert.", _BERT | {"layer_norm_eps": 1e-12}),
    "distilbert": Family(ENCODER, "distilbert", "distilbert.", {"activation": "gelu"}),
    "roberta": Family(ENCODER, "roberta", "roberta.", _ROBERTA),
    "xlm-roberta": Family(ENCODER, "roberta", "roberta.", _ROBERTA),
    "gpt2": Family(LANGUAGE_MODEL, "gpt2", "transformer.", _GPT2, {}, "wte.weight"),
    "llama": Family(LANGUAGE_MODEL, "llama3", "model.", _SILU, _RMS, _TOKENS),
    "qwen2": Family(LANGUAGE_MODEL, "qwen", "model.", _QWEN, _RMS, _TOKENS),
    "qwen3": Family(LANGUAGE_MODEL, "qwen3", "model.", _QWEN | {"rms_norm_eps": 1e-6}, {}, _TOKENS),
    "vit": Family(VISION, "vit", "vit.", _GELU, {"layer_norm_eps": "layer_norm_epsilon"}),
    "dinov2": Family(VISION, "dinov2", "dinov2.", _GELU | {"layer_norm_eps": 1e-6}),
}


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    """Returns the family of a model, and refuses one that would be computed wrongly."""
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        raise DpshiftError(
            f"{name} is of type {config.get('model_type')!r}; choose a model of type "
            f"{', '.join(FAMILIES)}"
        )
    rope = config.get("rope_parameters") or {}
    found = {**config, "rope_type": rope.get("rope_type", "default")}
    for setting, value in {
        **family.fixed,
        "rope_type": "default",
        "quantization_config": None,
    }.items():
        if found.get(setting, value) != value:
            raise DpshiftError(
                f"{name} sets {setting} in its {CONFIG}, and dpshift computes only {value!r}; "
                "choose another model"
            )
    return family


def plain_name(family: Family, name: str) -> str:
    """Returns a tensor's name as a network without a head has it today."""
    name = name.removeprefix(family.prefix)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


def import_keras() -> Any:
    """Returns Keras, with KerasHub loaded. JAX must be chosen before Keras is first imported."""
    is_chosen = os.environ.setdefault("KERAS_BACKEND", "jax") == "jax"
    with _without_tensorflow():
        if not is_chosen or (keras := import_extra("keras")).backend.backend() != "jax":
            raise DpshiftError(
                "pretrained models need Keras on JAX; set KERAS_BACKEND=jax before Keras is "
                "imported"
            )
        import_extra("keras_hub")
    return keras


@contextlib.contextmanager
def _without_tensorflow() -> Iterator[None]:
    """Hides TensorFlow unless the program has it. KerasHub would make it start CUDA beside JAX."""
    is_first = sys.modules.keys().isdisjoint(("tensorflow", "keras_hub"))
    hidden = ("tensorflow", "tensorflow_text") if is_first else ()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network without its weights. Equal ones share their compiled programs.

    Attributes:
      settings: the model's config.json.
    """

    settings: str

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.settings)

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    def hidden(self, weights: Weights, x: jax.Array) -> jax.Array:
        """Returns the last layer's state at each position, for tokens or for scaled images.

        Negative tokens are padding, which must come last. There is no dropout.
        """
        network, x = _built(self, next(iter(weights.values())).dtype.name), jnp.asarray(x)
        inputs: Any = {"images": x} if isinstance(network.input, dict) else x
        if self.family.kind != VISION:
            inputs = {"token_ids": jnp.maximum(x, 0), "padding_mask": (x >= 0).astype(x.dtype)}
            if "segment_ids" in network.input:
                inputs["segment_ids"] = jnp.zeros_like(x)
        with import_keras().StatelessScope(initialize_variables=False):
            self._assign(network, weights)
            states = network(inputs, training=False)
        return states["sequence_output"] if isinstance(states, dict) else states

    def names_used(self, weights: Weights) -> set[str]:
        """Returns the names of the tensors that the network reads, without computing anything.

        Raises KeyError or ValueError if one is missing or has another shape than the settings say.
        """
        network, used = _built(self, "float32"), set()
        with import_keras().StatelessScope(initialize_variables=False):
            jax.eval_shape(lambda weights: used.update(self._assign(network, weights)), weights)
        return used

    def _assign(self, network: Any, weights: Weights) -> set[str]:
        loader = _Loader(self.family, weights)
        if self.family.converter == "roberta":  # KerasHub drops the one token type's embedding
            positions = loader.get_tensor(f"{POSITIONS}.weight") + loader.get_tensor(TOKEN_TYPES)[0]
            loader.weights = {**weights, f"{POSITIONS}.weight": positions}
        _converter(self.family).convert_weights(network, loader, self.config)
        return loader.used


@dataclasses.dataclass
class _Loader:
    """Stands in for the file that KerasHub's converters read."""

    family: Family
    weights: Weights
    used: set[str] = dataclasses.field(default_factory=set)

    def get_tensor(self, hf_weight_key: str) -> Any:
        self.used.add(name := plain_name(self.family, hf_weight_key))
        return self.weights[name]

    def port_weight(
        self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable[..., Any] | None = None
    ) -> None:
        if hf_weight_key in UNUSED:
            keras_variable.assign(jnp.zeros(keras_variable.shape))
            return
        tensor = self.get_tensor(hf_weight_key)
        keras_variable.assign(hook_fn(tensor, list(keras_variable.shape)) if hook_fn else tensor)


def _converter(family: Family) -> Any:
    import_keras()
    return import_extra(f"keras_hub.src.utils.transformers.convert_{family.converter}")


@functools.cache
def _built(architecture: Architecture, dtype: str) -> Any:
    """Returns KerasHub's network, whose variables have shapes and no values."""
    keras, family, config = import_keras(), architecture.family, architecture.config
    converter = _converter(family)
    arguments = converter.convert_backbone_config(config) | {"dtype": dtype}
    arguments |= {ours: config[name] for name, ours in family.passed.items() if name in config}
    arguments |= {name: 0.0 for name in arguments if "drop" in name}
    if family.kind == VISION:
        arguments["data_format"] = "channels_last"
    if family.converter == "bert":
        arguments |= {"dropout": 0.0, "num_segments": config.get("type_vocab_size", 2)}

    def build() -> Any:
        with keras.StatelessScope(initialize_variables=False):
            return converter.backbone_cls(**arguments)

    # Keras lists each thread's unfilled variables, and would fill these at any model's next call.
    with ThreadPoolExecutor(1) as pool:
        network = pool.submit(build).result()
    if family.converter == "bert":  # KerasHub approximates GELU, and the weights are for the exact
        for layer in network.transformer_layers:
            layer._feedforward_intermediate_dense.activation = keras.activations.gelu
    return network
