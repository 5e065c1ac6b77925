"""Turns a table's columns into a study's inputs: standard scores, one-hot codes and text features.

Each column's kind, scale and vocabulary are learnt from the training rows, without privacy. A
release must not do that, and has its own encoder in `release.tables`.
"""

import functools
import hashlib
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.categories import likeness
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.readers.cells import MISSING, fold
from dpshift.data.readers.tables import JoinedTables

_NUMERIC_SHARE = 0.9
_FARTHEST_DEVIATIONS = 5
_LEAST_ROWS, _MOST_CATEGORIES = 5, 1000
# Whole numbers with this few values may be codes. A table of many such columns holds counts or
# pixels, and must not grow a hundredfold.
_MOST_CODES, _MOST_CODE_INPUTS = 100, 1000
# At half height, a code's indicator takes a quarter as much of DP-SGD's squared clip norm, and lets
# in a quarter of the noise's variance. Where the number was a quantity, that loss is then slight.
_CODE_HEIGHT = 0.5
_TEXT_WORDS, _SAMPLE = 4, 1000
_DENSE_VALUES, _KEPT_VALUES = 2**24, 2**28


def encode(
    joined: JoinedTables,
    names: Sequence[str],
    train: np.ndarray,
    *,
    text: Collection[str],
    categorical: Collection[str],
    numeric: Collection[str],
    vocabulary: int,
    text_encoder: Callable[[np.ndarray], Any] | None = None,
) -> tuple[Inputs, str]:
    """Encodes every row, with statistics from the training rows alone.

    Args:
      joined: the table.
      names: the columns to use.
      train: the numbers of the training rows.
      text: columns to read as words, whatever they look like.
      categorical: columns to read as categories, likewise.
      numeric: columns to read as quantities, and not also as codes, unless they are named above.
      vocabulary: the most words to keep for one column.
      text_encoder: from a column's texts to a row of features for each, in place of tf-idf.

    Returns:
      The inputs, and a note that says what became of each column.
    """
    declared, width = {*text, *categorical}, 0
    undeclared = [name for name in names if name not in declared]
    guessed = [name for name in undeclared if name not in numeric]
    text = {*text, *(name for name in guessed if _is_prose(joined.cells(name)[train]))}
    numbers = joined.numbers([name for name in undeclared if name not in text])
    quantities = {
        name: values
        for name, values in numbers.items()
        if name in numeric or _is_numeric(joined.cells(name)[train], values[train])
    }
    codes = _codes({name: v for name, v in quantities.items() if name not in numeric}, train)
    blocks: list[sparse.csr_matrix] = []
    kinds: dict[str, list[str]] = {}
    encoded: list[Inputs] = []
    for name in names:
        if name in text and text_encoder:
            encoded.append(_encoded(text_encoder, joined.cells(name)))
            kinds.setdefault("Texts, by a frozen encoder", []).append(name)
            width += encoded[-1].shape[1]
            continue
        if name in text:
            kind, block = "Words, by tf-idf", _words(joined.cells(name), train, vocabulary)
        elif name in quantities:
            kind, block = "Standardised numbers", _numbers(joined, name, numbers[name], train)
            if name in codes:
                kind = "Whole numbers, both standardised and as categories"
                block = sparse.hstack([block, codes[name]], format="csr")
        else:
            kind, block = "Categories", _one_hot(joined.categories(name, _category).codes, train)
        if name not in text:
            is_numeric = kind != "Categories"
            is_used = ~np.isnan(numbers[name]) if is_numeric else block.getnnz(axis=1) > 0
            _point_out_changes(joined, name, is_used, train)
        kinds.setdefault(kind if block.shape[1] else "Too varied to use", []).append(name)
        blocks.append(block)
        width += block.shape[1]
        limits.INPUTS.check(joined.tables[0].path, width, "makes at least")
    if not width:
        raise DpshiftError(
            f"{joined.tables[0].path} has no column to learn from; add one, take one out of "
            "data.drop, or name a column of image files in data.images"
        )
    if text_encoder and not encoded:
        raise DpshiftError(
            f"{joined.tables[0].path} has no column of text to encode; name one in data.text"
        )
    parts = [_as_inputs(sparse.hstack(blocks, format="csr", dtype=np.float32))] if blocks else []
    notes = [f"{kind}: {', '.join(columns)}." for kind, columns in sorted(kinds.items())]
    fitted = ", fitted on the training rows without privacy" if blocks else ""
    summary = f"There are {width:,} inputs{fitted}."
    return _side_by_side([*parts, *encoded]), " ".join([summary, *notes])


def _encoded(encoder: Callable[[np.ndarray], Any], texts: np.ndarray) -> Inputs:
    found = lazy.as_rows(encoder(texts))
    if found.ndim != 2 or len(found) != len(texts) or found.dtype.kind != "f":
        raise DpshiftError(
            f"text_encoder gave {found.dtype} of shape {found.shape} for {len(texts):,} texts; "
            "return a row of floats for each"
        )
    return found


def _side_by_side(parts: Sequence[Inputs]) -> Inputs:
    """Joins the columns of several inputs. Lazy ones are read only for the rows that are used."""
    if len(parts) == 1:
        return parts[0]
    digest, numbers = hashlib.sha256(), np.arange(len(parts[0]))
    for part in parts:
        lazy.update_digest(digest, "the table's", part)

    def read(rows: np.ndarray) -> np.ndarray:
        return np.hstack([lazy.take(part, rows)[:] for part in parts], dtype=np.float32)

    width = sum(part.shape[1] for part in parts)
    return LazyRows(read, numbers, (width,), np.dtype(np.float32), digest.hexdigest(), True)


def _point_out_changes(
    joined: JoinedTables, name: str, is_used: np.ndarray, train: np.ndarray
) -> None:
    """Warns of a file whose cells are mostly unlike those of the training rows."""
    if is_used[train].mean() < _NUMERIC_SHARE:
        return
    for table, used in zip(joined.tables, np.split(is_used, np.cumsum(joined.sizes)), strict=False):
        if used.mean() < 0.5:
            warnings.warn(
                f"{table.quote(int(used.argmin()), name)}, and most of that file's cells there are "
                "unlike the training rows'; write them alike, unless that is the shift to study",
                stacklevel=3,
            )


def _as_inputs(matrix: sparse.csr_matrix) -> Inputs:
    """Makes a small matrix dense at once, and a large one a few rows at a time."""
    count, width = matrix.shape
    if count * width <= _DENSE_VALUES:
        return matrix.toarray()
    parts = (matrix.data, matrix.indices, matrix.indptr)
    digest = hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()
    read = functools.partial(_dense_rows, matrix)
    return LazyRows(
        read, np.arange(count), (width,), matrix.dtype, digest, count * width <= _KEPT_VALUES
    )


def _dense_rows(matrix: sparse.csr_matrix, rows: np.ndarray) -> np.ndarray:
    return matrix[rows].toarray()


def _sample(cells: np.ndarray) -> np.ndarray:
    return cells[:: max(len(cells) // _SAMPLE, 1)]


def _is_prose(cells: np.ndarray) -> bool:
    filled = [cell for cell in _sample(cells) if cell.strip()]
    is_varied = len(set(filled)) > len(filled) / 2
    return is_varied and sum(len(cell.split()) for cell in filled) >= _TEXT_WORDS * len(filled)


def _is_numeric(cells: np.ndarray, numbers: np.ndarray) -> bool:
    is_number = ~np.isnan(numbers)
    others = _sample(cells[~is_number])
    worded = np.mean([fold(cell) not in MISSING for cell in others]) if len(others) else 0
    count = is_number.sum()
    return bool(count and count >= _NUMERIC_SHARE * (count + worded * (~is_number).sum()))


def _numbers(
    joined: JoinedTables, name: str, numbers: np.ndarray, train: np.ndarray
) -> sparse.csr_matrix:
    """Encodes a standard score, and a category for each cell that is missing or a word."""
    is_number, seen = ~np.isnan(numbers), numbers[train][~np.isnan(numbers[train])]
    if not len(seen):
        raise DpshiftError(
            f"{joined.place(int(train[0]), name)}, and no training row has a number there; take "
            "the column out of data.numeric"
        )
    if len(numbers) > 50 and (np.diff(numbers) > 0).all():
        warnings.warn(
            f"{joined.tables[0].path}: column {name!r} rises with every row, like an id, and may "
            "give away how the rows were sorted; add it to data.drop if it is one",
            stacklevel=2,
        )
    scale = np.abs(seen).max() or 1  # squares of huge numbers would overflow
    scores = (numbers / scale - (seen / scale).mean()) / ((seen / scale).std() or 1)
    scores = np.where(is_number, scores, 0).clip(-_FARTHEST_DEVIATIONS, _FARTHEST_DEVIATIONS)
    block = sparse.csr_matrix(scores[:, None])
    if is_number.all():
        return block
    others = joined.categories(name, _category)
    words = _one_hot(np.where(is_number, -1, others.codes), train)
    is_filled = np.array([bool(key) for key in others.keys])[others.codes]
    if (is_lost := is_filled & ~is_number & (words.getnnz(axis=1) == 0)).any():
        warnings.warn(
            f"{joined.place(int(is_lost.argmax()), name)}, which is no number and counts as the "
            f"column's mean (cells like it: {is_lost.sum():,}); correct it if it should be one",
            stacklevel=2,
        )
    return sparse.hstack([block, words], format="csr")


def _codes(columns: Mapping[str, np.ndarray], train: np.ndarray) -> dict[str, sparse.csr_matrix]:
    """Gives an indicator for each common value of the columns that may hold integer codes.

    Nothing in a file tells a code from a count, so a model gets these beside the standard score.
    If they would be too many, the columns with the fewest values come first.
    """
    found = {name: np.unique(c[train][~np.isnan(c[train])]) for name, c in columns.items()}
    blocks, width = {}, 0
    for name, values in sorted(found.items(), key=lambda item: len(item[1])):
        # A standard score already tells two values apart.
        if 2 < len(values) <= _MOST_CODES and (values % 1 == 0).all():
            is_known = np.isin(columns[name], values)
            block = _one_hot(np.where(is_known, np.searchsorted(values, columns[name]), -1), train)
            if (width := width + block.shape[1]) > _MOST_CODE_INPUTS:
                break
            if block.shape[1]:
                blocks[name] = _CODE_HEIGHT * block
    return blocks


def _category(cell: str) -> str:
    return "" if (key := likeness(cell)) in MISSING else key


def _one_hot(codes: np.ndarray, train: np.ndarray) -> sparse.csr_matrix:
    """Gives each common code a column. Rare ones, and -1, get none."""
    counts = np.bincount(codes[train][codes[train] >= 0], minlength=codes.max() + 1)
    common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    common = np.sort(common[counts[common] >= _LEAST_ROWS])
    rows = np.flatnonzero(np.isin(codes, common))
    places = (rows, np.searchsorted(common, codes[rows]))
    return sparse.csr_matrix((np.ones(len(rows)), places), (len(codes), len(common)))


def _words(texts: np.ndarray, train: np.ndarray, vocabulary: int) -> sparse.csr_matrix:
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    # An accent that is stored apart from its letter would cut the word in two.
    texts = np.array([unicodedata.normalize("NFC", text) for text in texts], object)
    words = TfidfVectorizer(max_features=vocabulary, dtype=np.float32)
    try:
        words.fit(texts[train])
    except ValueError:  # no words at all
        return sparse.csr_matrix((len(texts), 0))
    return words.transform(texts)
