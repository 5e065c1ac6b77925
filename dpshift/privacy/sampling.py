"""Poisson sampling, laid out in chunks of one shape so that a step compiles once."""

import decimal
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.privacy.keys import random_words

_WORD = 32
_COUNT_WORDS = 3
_ROWS_A_DART = 16  # sorting a dart takes about as long as secret bits for this many rows
_PLACE_VALUES = np.kron(np.eye(2), 2.0 ** np.arange(16)).T.astype(np.float32)


class Draw(NamedTuple):
    """One Poisson batch. Which rows it holds, and how many, must stay secret.

    Attributes:
      indices: the drawn rows, then padding. There is room for any draw, so none is cut.
      size: how many rows were drawn.
    """

    indices: jax.Array
    size: jax.Array

    def num_chunks(self, chunk_size: int) -> jax.Array:
        return (self.size + chunk_size - 1) // chunk_size

    def chunk(self, number: int | jax.Array, chunk_size: int) -> tuple[jax.Array, jax.Array]:
        """The row numbers of one chunk, and a mask that is False on padding."""
        places = number * chunk_size + jnp.arange(chunk_size)
        mask = places < self.size
        return self.indices[jnp.where(mask, places, 0)], mask


class RowBitmap(NamedTuple):
    """A `Draw` as one bit a row, which is far cheaper to make than its list of rows.

    Attributes:
      words: 32 rows each, the first in the lowest bit.
      ends: how many rows are marked up to the end of each word.
      order: the row that each bit stands for, if not its own number.
    """

    words: jax.Array
    ends: jax.Array
    order: jax.Array | None = None

    @property
    def size(self) -> jax.Array:
        return self.ends[..., -1]

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The marked rows at these places in their order, and a mask that is False past the last.

        Padding repeats the first marked row, so that a stream reads no row that was not drawn.
        """
        mask, places, number = _find(self.ends, places)
        word = self.words[number]
        skipped = places - self.ends[number] + _count(word)
        up_to_each_bit = _count(word[:, None] << jnp.arange(_WORD, dtype=jnp.uint32))
        bit = jnp.sum(up_to_each_bit <= skipped[:, None], axis=1, dtype=number.dtype)
        rows = jnp.where(self.size > 0, number * _WORD + bit, 0)
        return rows if self.order is None else self.order[rows], mask

    def drawn_before(self, edges: Any) -> jax.Array:
        """How many rows are drawn before each of these, which are counted in `order` if any."""
        number, bit = edges // _WORD, jnp.asarray(edges % _WORD, jnp.uint32)
        return (self.ends[number] - _count(self.words[number] >> bit)).clip(0)


def _count(words: jax.Array) -> jax.Array:
    return jax.lax.population_count(words).astype(jnp.int32)


class RowRuns(NamedTuple):
    """A `Draw` as a short list of runs of rows, some of them empty.

    Attributes:
      starts: where each run begins, in `order` or else among the rows themselves.
      ends: how many rows are drawn up to the end of each run.
      order: the rows, listed so that each person's are together.
    """

    starts: jax.Array
    ends: jax.Array
    order: jax.Array | None = None

    @property
    def size(self) -> jax.Array:
        return self.ends[..., -1]

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `Marks.rows`."""
        mask, places, number = _find(self.ends, places)
        rows = self.starts[number] + places - jnp.where(number > 0, self.ends[number - 1], 0)
        rows = rows if self.order is None else self.order[rows]
        return jnp.where(self.size > 0, rows, 0), mask

    def drawn_before(self, edges: Any) -> jax.Array:
        """As `Marks.drawn_before`."""
        runs = jnp.searchsorted(self.starts, edges, method="scan_unrolled")
        return jnp.where(runs > 0, self.ends[runs - 1], 0)


Batch = RowBitmap | RowRuns


class Cells(NamedTuple):
    """A batch in which the rows of each range of units are padded to whole blocks.

    Attributes:
      drawn: how many rows are drawn up to the end of each cell.
      ends: the same with padding.
      padding: each cell's own.
    """

    batch: Batch
    drawn: jax.Array
    ends: jax.Array
    padding: jax.Array

    @property
    def size(self) -> jax.Array:
        return self.batch.size

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `Marks.rows`."""
        mask, places, cell = _find(self.ends, places)
        to_its_end = self.ends[cell] - self.padding[cell] - places
        return self.batch.rows(
            jnp.where(mask & (to_its_end > 0), self.drawn[cell] - to_its_end, self.size)
        )


def _find(ends: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Which places are in the draw, the same with 0 for the others, and the entry of each."""
    mask = places < ends[-1]
    places = jnp.where(mask, places, 0)
    return mask, places, jnp.searchsorted(ends, places, "right", method="scan_unrolled") % len(ends)


def as_draw(batch: Batch, num_examples: int) -> Draw:
    """For a draw of single rows."""
    room = num_examples if isinstance(batch, RowBitmap) else len(batch.ends)
    rows, mask = batch.rows(jnp.arange(room))
    return Draw(jnp.where(mask, rows, 0), batch.size)


class Rates(NamedTuple):
    """Each group's sampling rate, as integers.

    Attributes:
      thresholds: a row that is considered joins if 32 random bits are at most its group's.
      counts: the distribution of how many darts pick the rows to consider. With no entries, every
        row is considered.
    """

    thresholds: Any
    counts: Any

    @classmethod
    def of(cls, rates: Sequence[float], num_examples: int) -> "Rates":
        words = [rate_threshold(rate) + 1 for rate in rates]
        counts = _dart_counts(max(words), num_examples)
        if len(counts):
            words = [count * 2**_WORD // max(words) for count in words]
        return cls(np.array([count - 1 for count in words], np.uint32), counts)


class Members(NamedTuple):
    """Each person's rows, so that a draw need not look at anyone else's.

    Attributes:
      order: the rows by person, and then by group.
      starts: (persons, runs + 1) places in `order`, between which a person's rows are of one group.
    """

    order: Any
    starts: Any

    @classmethod
    def of(cls, owners: np.ndarray, groups: np.ndarray | None) -> "Members":
        keys = np.stack([owners] if groups is None else [groups, owners])
        order = np.lexsort(keys).astype(np.int32)
        firsts = np.flatnonzero(np.diff(keys[:, order], prepend=-1).any(axis=0))
        persons = owners[order[firsts]]
        runs = np.arange(len(firsts)) - np.searchsorted(persons, persons)
        ends = np.cumsum(np.bincount(owners), dtype=np.int32)
        starts = np.repeat(ends[:, None], runs.max() + 2, axis=1)
        starts[persons, runs] = firsts
        return cls(order, starts)


def draw(
    key: jax.Array,
    num_examples: int,
    rates: Rates,
    groups: Any = None,
    owners: Any = None,
    members: Members | None = None,
) -> Batch:
    """Takes each row independently at its group's rate.

    A group number out of range gets the first or last one's, so no row exceeds the largest rate.
    With `owners`, each row's number among `num_examples` persons, a person's rows share their bits.
    So a person joins at most at the largest rate too, even with rows in several groups. `members`
    changes the cost of that draw, and not its rows.
    """

    def joins(lots: jax.Array, rows: Any) -> jax.Array:
        own = 0 if groups is None else jnp.asarray(groups)[rows]
        return lots <= jnp.take(rates.thresholds, own, mode="clip")

    def of_persons(drawn: Callable[[jax.Array], jax.Array]) -> RowBitmap:
        """A person's rows stay together, in one cell."""
        keys = [owners] if groups is None else [jnp.asarray(groups), owners]
        order = jnp.asarray(members.order) if members else jnp.lexsort(keys)
        return _marks(drawn(order))._replace(order=order)

    owners = None if owners is None else jnp.asarray(owners)
    if not len(rates.counts):
        if owners is not None:
            (own,) = random_words(key, 1, num_examples)
            return of_persons(lambda rows: joins(own[owners[rows]], rows))
        rows = jnp.arange(num_examples + -num_examples % _WORD)
        (lots,) = random_words(key, 1, len(rows))
        return _marks(joins(lots, jnp.minimum(rows, num_examples - 1)) & (rows < num_examples))
    hit, is_hit, lots = _throw_darts(key, num_examples, rates.counts)
    if owners is None:
        return RowRuns(hit, jnp.cumsum(is_hit & joins(lots, hit), dtype=jnp.int32))
    if members is None:
        slots = jnp.full(num_examples, -1).at[hit].max(jnp.where(is_hit, jnp.arange(len(hit)), -1))
        slots = slots[owners]
        return of_persons(lambda rows: (slots[rows] >= 0) & joins(lots[slots[rows]], rows))
    order, bounds = jnp.asarray(members.order), jnp.asarray(members.starts)[hit]
    is_drawn = is_hit[:, None] & joins(lots[:, None], order[bounds[:, :-1]])
    ends = jnp.cumsum(jnp.diff(bounds) * is_drawn, dtype=jnp.int32)
    return RowRuns(bounds[:, :-1].ravel(), ends, order)


def in_cells(
    batch: Batch, num_examples: int, cells: int, block: int, owners: Any, members: Members | None
) -> Cells:
    """Cuts the units into equal ranges, whoever is drawn."""
    edges: Any = np.linspace(0, num_examples, cells + 1)[1:-1].round().astype(np.int32)
    if members:
        edges = jnp.asarray(members.starts)[edges, 0]
    elif owners is not None:
        edges = jnp.cumsum(jnp.bincount(owners, length=num_examples))[edges - 1]
    counts = jnp.diff(batch.drawn_before(edges), prepend=0, append=batch.size[None])
    padded = -(-counts // block) * block
    return Cells(batch, jnp.cumsum(counts), jnp.cumsum(padded), padded - counts)


def _marks(drawn: jax.Array) -> RowBitmap:
    drawn = jnp.pad(drawn, (0, -len(drawn) % _WORD))
    # A sum would be fused with the generator, which is then not vectorised and five times slower.
    # Each half of a word is exact in float32.
    halves = jnp.matmul(
        drawn.astype(jnp.float32).reshape(-1, _WORD), _PLACE_VALUES, precision="highest"
    ).astype(jnp.uint32)
    words = halves[:, 0] | halves[:, 1] << 16
    return RowBitmap(words, jnp.cumsum(_count(words), dtype=jnp.int32))


def _throw_darts(key: jax.Array, num_examples: int, counts: Any) -> tuple[jax.Array, ...]:
    """The rows that the darts land on in order, which are first hits, and fresh bits for each.

    A Poisson number of uniform darts gives every row its own independent Poisson number of hits.
    """
    room = len(counts)
    (words,) = random_words(key, 1, 2 * room + _COUNT_WORDS)
    darts, lots, uniform = jnp.split(words, [room, 2 * room])
    is_below = jnp.ones(room, bool)
    for place in reversed(range(_COUNT_WORDS)):
        word = counts[:, place]
        is_below = (word < uniform[place]) | ((word == uniform[place]) & is_below)
    # Every row has the same number of words. A dart on any of the rest is a miss.
    rows = jnp.minimum(darts // np.uint32(2**_WORD // num_examples), num_examples)
    rows = jnp.sort(jnp.where(is_below, rows.astype(jnp.int32), num_examples), stable=False)
    is_first = (rows < num_examples) & (jnp.diff(rows, prepend=-1) > 0)
    return jnp.minimum(rows, num_examples - 1), is_first, lots


@functools.lru_cache(maxsize=128)
def _dart_counts(rate_words: int, num_examples: int) -> np.ndarray:
    """The Poisson distribution function in 96 bits, for darts that hit each row at this rate.

    It has no entries where a random word for every row is cheaper.
    """
    if rate_words * _ROWS_A_DART >= 2**_WORD or num_examples < _ROWS_A_DART:
        return np.zeros((0, _COUNT_WORDS), np.uint32)
    with decimal.localcontext(prec=60, Emin=decimal.MIN_EMIN):
        missed = 1 - decimal.Decimal(rate_words) / 2**_WORD
        mean = -missed.ln() * 2**_WORD / (2**_WORD // num_examples)
        # By Bernstein's inequality, more darts than this are less likely than 2^-96.
        room = 2 ** math.ceil(math.log2(float(mean) + 11.6 * math.sqrt(mean) + 45))
        if room * _ROWS_A_DART > num_examples:
            return np.zeros((0, _COUNT_WORDS), np.uint32)
        masses = itertools.accumulate(
            range(1, room), lambda p, k: p * mean / k, initial=(-mean).exp()
        )
        whole = 2 ** (_WORD * _COUNT_WORDS)
        table = [min(int(total * whole), whole - 1) for total in itertools.accumulate(masses)]
    packed = b"".join(entry.to_bytes(4 * _COUNT_WORDS) for entry in table)
    return np.frombuffer(packed, ">u4").reshape(room, _COUNT_WORDS).astype(np.uint32)


def rate_threshold(sampling_rate: float) -> int:
    """Rounds the rate down. Comparing a float32 uniform would round it up, past the accountant."""
    rate = checks.number("sampling_rate", sampling_rate, at_least=2.0**-32, at_most=1)
    return math.floor(rate * 2**32) - 1
