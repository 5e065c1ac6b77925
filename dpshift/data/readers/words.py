"""Splits one cell into words, and hashes them. Model files depend on both rules."""

import hashlib
import math
import re

from dpshift.data.readers.cells import MISSING

PROSE_WORDS = 5  # a cell of this many words is prose, and one of fewer may be a category
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each counts as a word
_WORDS = {
    # Signs stay, since `A+` and `A-`, or `< 30` and `> 30`, are different categories.
    "auto": re.compile(rf'[{_IDEOGRAPHS}]|[^ .,;:!?"(){_IDEOGRAPHS}]+(?:\.\d+)*'),
    "text": re.compile(rf"[{_IDEOGRAPHS}]|[^ -&(-/:-@\[-`{{-~{_IDEOGRAPHS}]+"),
}


def stable_hash(text: str) -> int:
    """Returns a 56-bit hash that, unlike Python's, is the same in every process."""
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def words_of(text: str, number: float, kind: str) -> list[str]:
    """Returns a cell's distinct words. A category is one word, and a missing cell the empty one."""
    if text in MISSING:
        return [""]
    if kind == "categorical":
        return [text if math.isnan(number) else repr(float(number))]
    return list(dict.fromkeys(_WORDS[kind].findall(text))) or [text]
