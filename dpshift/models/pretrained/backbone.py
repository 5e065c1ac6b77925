"""A pretrained network with its weights, its way to prepare inputs, and its pooled features."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.models.pretrained import architectures, images
from dpshift.models.pretrained.architectures import (
    LANGUAGE_MODEL,
    OUTPUT_TABLE,
    POSITIONS,
    VISION,
    Architecture,
    Family,
    Weights,
)
from dpshift.models.pretrained.hub import (
    COMPANIONS,
    CONFIG,
    IMAGE_SCALING,
    POOLING,
    TOKENIZER,
    HeldFiles,
    ModelFiles,
)
from dpshift.models.pretrained.images import ImageScaling
from dpshift.models.pretrained.texts import Tokenizer
from dpshift.models.pretrained.tuning import TunableModel

LENGTH = 128  # tokens, by default
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_POSITIONS_AT_ONCE = 1024
_Progress = Callable[[float], None]


@dataclasses.dataclass(frozen=True)
class Backbone:
    """What a pretrained model computes, as pure functions of its weights and a batch.

    A batch is rows of tokens, or images.

    Attributes:
      architecture: the network.
      pooling: "mean" over the tokens, "cls" for the first position, or "lasttoken".
      scaling: for images, their size and their pixels' scale.
    """

    architecture: Architecture
    pooling: str
    scaling: ImageScaling | None

    def hidden(self, weights: Weights, x: jax.Array) -> jax.Array:
        """Returns the last layer's state at each position."""
        if self.scaling:
            x = self.scaling(x, weights[POSITIONS].dtype)
        elif x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.signedinteger):
            raise DpshiftError(
                f"this model reads rows of tokens, not {x.dtype} of shape {x.shape}; make them "
                "from texts with its `tokens`"
            )
        return self.architecture.hidden(weights, x)

    def pooled(self, weights: Weights, x: jax.Array) -> jax.Array:
        """Returns one vector for each row."""
        states = self.hidden(weights, x)
        if self.pooling == "cls":
            return states[:, 0]
        counts = (x >= 0).sum(axis=1, keepdims=True)
        shares = (x >= 0) / jnp.maximum(counts, 1)
        if self.pooling == "lasttoken":
            shares = jnp.arange(x.shape[1]) == counts - 1
        return jnp.einsum("bt,btd->bd", shares.astype(states.dtype), states)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pretrained:
    """A pretrained text encoder, causal language model or vision transformer.

    Attributes:
      files: where it came from.
      backbone: what it computes.
      weights: its float32 tensors, by their names on Hugging Face.
      tokenizer: None for a vision transformer.
      digest: a hash of all that its outputs depend on, but for the image size.

    Example:
      >>> import dpshift
      >>> name = "sentence-transformers/all-MiniLM-L6-v2"
      >>> encoder = dpshift.load_pretrained(name)  # doctest: +SKIP
      >>> encoder.kind, encoder.width  # doctest: +SKIP
      ('text encoder', 384)
    """

    files: ModelFiles
    backbone: Backbone
    weights: dict[str, jax.Array]
    tokenizer: Tokenizer | None
    digest: str

    def __repr__(self) -> str:
        return f"<pretrained {self.kind} {self.files.name}>"

    @property
    def kind(self) -> str:
        """One of "text encoder", "causal language model" and "vision transformer"."""
        return self.backbone.architecture.family.kind

    @property
    def width(self) -> int:
        """The number of features."""
        config = self.backbone.architecture.config
        return next(config[name] for name in ("hidden_size", "dim", "n_embd") if name in config)

    @property
    def image_size(self) -> int | None:
        """The side that images are scaled to; None for a model of texts."""
        return self.backbone.scaling.side if self.backbone.scaling else None

    @property
    def max_length(self) -> int:
        """The most tokens that a model of texts can read."""
        architecture = self.backbone.architecture
        most = (
            architecture.config.get("max_position_embeddings") or architecture.config["n_positions"]
        )
        return most - 2 * (architecture.family.converter == "roberta")  # which reserves two

    def tokens(self, texts: Iterable[str], length: int | None = None) -> np.ndarray:
        """Turns texts into the model's inputs.

        Args:
          texts: one for each row.
          length: the tokens in a row, marks of start and end included; by default 128. Longer texts
            lose their ends. It is public, so do not take it from the rows.

        Returns:
          Integers of shape (rows, length), in which -1 fills up a short text.

        Example:
          >>> encoder.tokens(["Good film."], 7)  # doctest: +SKIP
          array([[ 101, 2204, 2143, 1012,  102,   -1,   -1]], dtype=int32)
        """
        if self.tokenizer is None:
            raise DpshiftError(f"{self.files.name} reads images, not texts; name a model of texts")
        length = min(LENGTH, self.max_length) if length is None else length
        length = checks.integer("length", length, at_least=3, at_most=self.max_length)
        return np.asarray(self.inputs(self.tokenizer.tokens(texts, length)))

    def features(
        self, x: Any, length: int | None = None, on_progress: _Progress | None = None
    ) -> np.ndarray:
        """Returns each row's pooled features. They follow from that row alone.

        Args:
          x: texts or their `tokens`; or images, grey or RGB, as uint8 or as floats in [0, 1].
          length: for texts, as in `tokens`.
          on_progress: called with the share of the rows that are done.

        Returns:
          An array of shape (rows, `width`), which is not normalised.

        Example:
          >>> encoder.features(["Good film.", "Dull."]).shape  # doctest: +SKIP
          (2, 384)
        """
        pooled = functools.partial(_pooled, self.backbone, self.weights)
        return self.over_rows(pooled, self.inputs(x, length), (self.width,), on_progress)

    def tunable(
        self, outputs: int | None = None, method: str = "lora", rank: int | None = None
    ) -> TunableModel:
        """Returns a Flax NNX model for `train`, `release_model` or a study.

        It takes `tokens` or images, and has no dropout.

        Args:
          outputs: the number of classes, for a linear head on the pooled features. Without it, a
            language model gives each text's mean loss a token; train it with
            `loss=lambda output, label: output`.
          method: what is trained besides the head: "lora" for a low-rank change to each dense
            layer, "whole" for every weight, or "head" for nothing.
          rank: of LoRA; by default 8.

        Example:
          >>> model = encoder.tunable(2, "lora")  # doctest: +SKIP
          >>> model(encoder.tokens(["Good film."])).shape  # doctest: +SKIP
          (1, 2)
        """
        return TunableModel(self, outputs, method, rank)

    def with_weights(self, weights: Weights) -> "Pretrained":
        """Returns this network with other tensors, as a model that needs no files."""
        files, config = self.files, dict(self.backbone.architecture.config)
        config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
        if self.kind == LANGUAGE_MODEL:
            config["tie_word_embeddings"] = OUTPUT_TABLE not in weights
        documents = {name: files.settings(name) for name in COMPANIONS if files.find(name)}
        if scaling := self.backbone.scaling:
            documents[IMAGE_SCALING] = scaling.written_into(documents[IMAGE_SCALING])
        name = files.name if files.revision else Path(files.name).name  # no path of the user's
        documents[CONFIG] = config
        return of_files(HeldFiles(name, files.revision, Path(name), documents, weights))

    def inputs(self, x: Any, length: int | None = None) -> lazy.Inputs:
        """Returns texts as tokens, and checks tokens or images. `length` is as in `tokens`."""
        is_numbers = getattr(getattr(x, "dtype", None), "kind", "O") in "fiub"
        if self.tokenizer and not is_numbers:
            return self.tokens(x, length)
        x = lazy.as_rows(x)
        if not self.tokenizer:
            if length is not None:
                raise DpshiftError("length does not apply to a model of images; leave it out")
            images.check_pixels(x)
            return x
        x, known = np.asarray(x), self.backbone.architecture.config["vocab_size"]
        is_tokens = x.dtype.kind in "iu" and x.ndim == 2 and 0 < x.shape[1] <= self.max_length
        if not is_tokens or ((x[:, :-1] < 0) & (x[:, 1:] >= 0)).any():
            raise DpshiftError("this model reads texts; give it those, or rows from its `tokens`")
        if (x >= known).any():
            raise DpshiftError(
                f"{self.files.name} knows only {known:,} tokens; use its own tokenizer"
            )
        return x.astype(np.int32)

    def over_rows(
        self,
        function: Any,
        x: lazy.Inputs,
        shape: tuple[int, ...],
        on_progress: _Progress | None = None,
    ) -> np.ndarray:
        """Applies a function of a batch, whose output for a row has that `shape`, to all rows.

        Most padding is skipped. The shape in which a row is computed depends on that row alone, so
        not even the rounding of its output depends on the others.
        """
        outputs, lengths = np.empty((len(x), *shape), np.float32), np.zeros(len(x), int)
        if self.tokenizer:
            used = np.maximum((np.asarray(x) >= 0).sum(axis=1), 16)
            lengths = np.minimum(2 ** np.ceil(np.log2(used)).astype(int), x.shape[1])
        done = 0
        for length in np.unique(lengths).tolist():
            rows = np.flatnonzero(lengths == length)
            size = max(1, _POSITIONS_AT_ONCE // (length or self.weights[POSITIONS].shape[1]))
            for block in np.split(rows, range(size, len(rows), size)):
                batch = lazy.padded(x[block], size)
                outputs[block] = function(batch[:, :length] if length else batch)[: len(block)]
                if on_progress:
                    on_progress((done := done + len(block)) / len(x))
        return outputs


@functools.partial(jax.jit, static_argnums=0)
def _pooled(backbone: Backbone, weights: Weights, x: jax.Array) -> jax.Array:
    return backbone.pooled(weights, x)


def load(name: str | os.PathLike[str], *, image_size: int | None = None) -> Pretrained:
    """Loads a pretrained transformer with its tokenizer or its scaling of images.

    It needs `pip install 'dpshift[pretrained]'`. No code in the model's files is run.

    Args:
      name: its name on Hugging Face, perhaps with "@" and a revision, or a folder with its files.
      image_size: the side that images are scaled to, a multiple of the model's patch; by default
        the model's own. Half the side takes about a quarter of the time.

    Returns:
      A `Pretrained`, with `tokens`, `features` and `tunable`.

    Raises:
      DpshiftError: if the extra is missing, the model cannot be found or reached, or it is of a
        type that dpshift does not compute.

    Example:
      >>> import dpshift
      >>> dpshift.load_pretrained("facebook/dinov2-small", image_size=112)  # doctest: +SKIP
      <pretrained vision transformer facebook/dinov2-small>
    """
    return of_files(ModelFiles.of(name), image_size)


def of_files(files: ModelFiles, image_size: int | None = None) -> Pretrained:
    """Builds the model that these files describe."""
    config = files.settings(CONFIG)
    family = architectures.family_of(files.name, config)
    architectures.import_keras()  # before the weights are downloaded
    if image_size is not None and family.kind != VISION:
        raise DpshiftError(f"{files.name} reads texts, so leave the image size out")
    try:
        return _loaded(files, family, config, image_size)
    except DpshiftError:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        problem = f"no {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise DpshiftError(
            f"the files of {files.name} do not make a {config['model_type']} model ({problem}); "
            "get them again, or choose another model"
        ) from error


def _loaded(
    files: ModelFiles, family: Family, config: dict[str, Any], image_size: int | None
) -> Pretrained:
    scaling = tokenizer = None
    if family.kind == VISION:
        scaling = ImageScaling.of(files.settings(IMAGE_SCALING), config["image_size"])
        pooling, preparation = "cls", repr(dataclasses.astuple(scaling))
    else:
        tokenizer = Tokenizer.read(files, _ends(config) if family.kind == LANGUAGE_MODEL else None)
        pooling, preparation = _pooling(files), json.dumps(files.settings(TOKENIZER))
    digest = hashlib.sha256(json.dumps([config, pooling, preparation], sort_keys=True).encode())
    if scaling:
        scaling = _resized(scaling, image_size, config["patch_size"])
        config = config | {"image_size": scaling.side}
    architecture = Architecture(json.dumps(config))
    weights, hashes = {}, {}
    for stored, tensor in files.tensors():
        name, tensor = architectures.plain_name(family, stored), tensor.astype(np.float32)
        hashes[name] = hashlib.sha256(tensor.data).hexdigest()
        if scaling and name == POSITIONS:
            tensor = images.resampled_positions(tensor, scaling.side // config["patch_size"])
        weights[name] = jnp.asarray(tensor)
    used = architecture.names_used(weights)
    if family.kind == LANGUAGE_MODEL and not config.get("tie_word_embeddings", True):
        used.add(OUTPUT_TABLE)
    digest.update(repr([(name, hashes[name]) for name in sorted(used)]).encode())
    backbone = Backbone(architecture, pooling, scaling)
    kept = {name: weights[name] for name in sorted(used)}
    return Pretrained(files, backbone, kept, tokenizer, digest.hexdigest())


def _resized(scaling: ImageScaling, side: int | None, patch: int) -> ImageScaling:
    if side is None:
        return scaling
    side = checks.integer("the image size", side, at_least=1)
    limits.IMAGE_SIDE.check("the image size", side, "is")
    if side % patch:
        raise DpshiftError(
            f"this model cuts images into patches of {patch} pixels; make the image size a "
            f"multiple of that, such as {(side // patch + 1) * patch}"
        )
    return dataclasses.replace(scaling, side=side)


def _ends(config: Mapping[str, Any]) -> tuple[int, int]:
    """A language model's tokens of start and end. Without one to start, the end of a text does."""
    end, start = int(np.ravel(config["eos_token_id"])[0]), config.get("bos_token_id")
    return end if start is None else int(start), end


def _pooling(files: ModelFiles) -> str:
    """A sentence encoder's own pooling. For other models of texts it is the mean."""
    if not files.find(POOLING):
        return "mean"
    settings = files.settings(POOLING)
    modes = [name[13:] for name, on in settings.items() if name.startswith("pooling_mode_") and on]
    mode = "+".join(modes) or settings.get("pooling_mode", "mean")
    return checks.one_of(f"pooling of {files.name}", _POOLINGS.get(mode, mode), _POOLINGS.values())
