"""Texts as rows of token numbers. Each row follows from its own text alone."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers import files
from dpshift.models.pretrained.hub import TOKENIZER, ModelFiles, import_extra

PADDING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A model's own tokenizer.

    Attributes:
      library: the `tokenizers.Tokenizer`.
      ends: for a language model, the tokens that it takes to start and to end a text.
    """

    library: Any
    ends: tuple[int, int] | None

    @classmethod
    def read(cls, model: ModelFiles, ends: tuple[int, int] | None) -> Self:
        tokenizers = import_extra("tokenizers")
        settings = model.settings(TOKENIZER) | {"padding": None, "truncation": None}
        with files.decoding(model.path(TOKENIZER)):
            library = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # Version 1 needs this step, and transformers holds many users to earlier ones.
            return cls(library.compile() if hasattr(library, "compile") else library, ends)

    def tokens(self, texts: Iterable[str], length: int) -> np.ndarray:
        """Returns a row for each text: cut to `length` tokens, or filled up with `PADDING`."""
        texts = checked_texts(texts)
        rows = np.full((len(texts), length), PADDING, np.int32)
        for row, text in zip(rows, texts, strict=True):
            ids = list(self.library.encode(text, add_special_tokens=not self.ends).ids)
            if self.ends:  # a text that was cut did not end there
                ids = [self.ends[0], *ids, self.ends[1]][:length]
            else:  # an encoder expects its closing mark all the same
                ids[length - 1 :] = ids[length - 1 :][-1:]
            row[: len(ids)] = ids
        return rows

    def text(self, tokens: Sequence[int]) -> str:
        """Undoes `tokens`, and leaves out those that mark a start or an end."""
        return self.library.decode(
            [int(t) for t in tokens if t not in (PADDING, *(self.ends or ()))]
        )


def checked_texts(texts: Any) -> list[str]:
    """Returns a list, an array or a pandas column of texts as a list."""
    if isinstance(texts, str | bytes) or not np.iterable(texts) or getattr(texts, "ndim", 1) != 1:
        raise DpshiftError("this model reads texts; give it a list of them, one for each row")
    listed = list(texts)
    for row, text in enumerate(listed):
        if not isinstance(text, str):
            raise DpshiftError(
                f"row {row} is a {type(text).__name__} and no text; write a missing text as ''"
            )
    return [text.encode(errors="replace").decode() for text in listed]  # no lone surrogates
