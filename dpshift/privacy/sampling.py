"""Poisson sampling, with fixed shapes so that a training step compiles once.

A batch is drawn in one of two ways, chosen by public sizes alone. A large one compares a random
word for every unit with a threshold, and gives a `RowBitmap`. A small one *throws darts*: it picks
a Poisson number of units uniformly with replacement, which takes each unit independently at a cost
that does not grow with the dataset, and gives `RowRuns`. Both list their rows on demand, a chunk at
a time, so no draw is ever cut to fit a shape.
"""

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
_COUNT_WORDS = 3  # the number of darts is drawn with this many words of precision
_ROWS_A_DART = 16  # sorting a dart takes about as long as secret bits for this many rows
_PLACE_VALUES = np.kron(np.eye(2), 2.0 ** np.arange(16)).T.astype(np.float32)


class Draw(NamedTuple):
    """One Poisson batch, from `Plan.sample`. Which rows it holds, and how many, must stay secret.

    Attributes:
      indices: the drawn rows, then padding. There is room for any draw, so none is cut.
      size: how many rows were drawn.

    Examples:
      >>> import dpshift, jax
      >>> plan = dpshift.Plan(num_examples=5, batch_size=5, steps=1, noise_multiplier=1.0)
      >>> draw = jax.jit(plan.sample)(dpshift.secret_key())
      >>> int(draw.size), int(draw.num_chunks(4))
      (5, 2)
      >>> rows, mask = draw.chunk(1, 4)
      >>> rows[mask].tolist()
      [4]
    """

    indices: jax.Array
    size: jax.Array

    def num_chunks(self, chunk_size: int) -> jax.Array:
        """Returns how many chunks of `chunk_size` rows hold the batch; 0 for an empty one."""
        return (self.size + chunk_size - 1) // chunk_size

    def chunk(self, number: int | jax.Array, chunk_size: int) -> tuple[jax.Array, jax.Array]:
        """Returns one chunk of the batch, whose shape is the same for every draw.

        Args:
          number: which chunk, from 0.
          chunk_size: the number of rows in a chunk.

        Returns:
          The chunk's row numbers, and a mask that is False on padding.
        """
        places = number * chunk_size + jnp.arange(chunk_size)
        mask = places < self.size
        return self.indices[jnp.where(mask, places, 0)], mask


class RowBitmap(NamedTuple):
    """A batch as one bit for each row, which is far cheaper to make than a list of its rows.

    Attributes:
      words: 32 rows each, the first in the lowest bit.
      ends: how many rows are drawn up to the end of each word.
      order: the row that each bit stands for, if not its own number.
    """

    words: jax.Array
    ends: jax.Array
    order: jax.Array | None = None

    @property
    def size(self) -> jax.Array:
        """How many rows were drawn."""
        return self.ends[..., -1]

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the rows at these positions in the batch, and a mask that is False past its end.

        Padding repeats the first drawn row, so that no row is read from disk unless it was drawn.
        """
        mask, places, number = _find(self.ends, places)
        word = self.words[number]
        skipped = places - self.ends[number] + _popcount(word)
        up_to_each_bit = _popcount(word[:, None] << jnp.arange(_WORD, dtype=jnp.uint32))
        bit = jnp.sum(up_to_each_bit <= skipped[:, None], axis=1, dtype=number.dtype)
        rows = jnp.where(self.size > 0, number * _WORD + bit, 0)
        return rows if self.order is None else self.order[rows], mask

    def drawn_before(self, edges: Any) -> jax.Array:
        """Counts the drawn rows before each of the row numbers `edges`, taken in `order` if set."""
        number, bit = edges // _WORD, jnp.asarray(edges % _WORD, jnp.uint32)
        return (self.ends[number] - _popcount(self.words[number] >> bit)).clip(0)


def _popcount(words: jax.Array) -> jax.Array:
    return jax.lax.population_count(words).astype(jnp.int32)


class RowRuns(NamedTuple):
    """A batch as a short list of runs of consecutive rows, some of them empty.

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
        """How many rows were drawn."""
        return self.ends[..., -1]

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `RowBitmap.rows`."""
        mask, places, number = _find(self.ends, places)
        rows = self.starts[number] + places - jnp.where(number > 0, self.ends[number - 1], 0)
        rows = rows if self.order is None else self.order[rows]
        return jnp.where(self.size > 0, rows, 0), mask

    def drawn_before(self, edges: Any) -> jax.Array:
        """As `RowBitmap.drawn_before`."""
        runs = jnp.searchsorted(self.starts, edges, method="scan_unrolled")
        return jnp.where(runs > 0, self.ends[runs - 1], 0)


Batch = RowBitmap | RowRuns


class Cells(NamedTuple):
    """A batch laid out in cells: fixed ranges of units, whose rows are padded to whole blocks.

    One unit then shifts the rows of its own cell alone. `clipping.summation` says why that matters.

    Attributes:
      batch: the draw itself.
      drawn: how many rows are drawn up to the end of each cell.
      ends: the same count with the padding.
      padding: the number of padding rows in each cell.
    """

    batch: Batch
    drawn: jax.Array
    ends: jax.Array
    padding: jax.Array

    @property
    def size(self) -> jax.Array:
        """How many rows were drawn, without the padding."""
        return self.batch.size

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `RowBitmap.rows`, where the mask is also False on each cell's padding."""
        mask, places, cell = _find(self.ends, places)
        to_its_end = self.ends[cell] - self.padding[cell] - places
        return self.batch.rows(
            jnp.where(mask & (to_its_end > 0), self.drawn[cell] - to_its_end, self.size)
        )


def _find(ends: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Looks positions up in the running totals `ends`.

    Returns a mask of those within the batch, the positions with 0 for the others, and for each the
    index of the entry of `ends` that holds it.
    """
    mask = places < ends[-1]
    places = jnp.where(mask, places, 0)
    return mask, places, jnp.searchsorted(ends, places, "right", method="scan_unrolled") % len(ends)


def as_draw(batch: Batch, num_examples: int) -> Draw:
    """Lists a batch's rows. It must have been drawn without `owners`."""
    room = num_examples if isinstance(batch, RowBitmap) else len(batch.ends)
    rows, mask = batch.rows(jnp.arange(room))
    return Draw(jnp.where(mask, rows, 0), batch.size)


class Rates(NamedTuple):
    """Each group's sampling rate, in integers so that no rounding can raise it.

    Attributes:
      thresholds: a row that is considered joins if 32 random bits are at most its group's value.
      counts: the distribution function of the number of darts, which pick the rows to consider.
        If it is empty, every row is considered.
    """

    thresholds: Any
    counts: Any

    @classmethod
    def of(cls, rates: Sequence[float], num_examples: int) -> "Rates":
        """Converts each group's probability, for a dataset of `num_examples` units."""
        words = [rate_threshold(rate) + 1 for rate in rates]
        counts = _dart_counts(max(words), num_examples)
        if len(counts):
            words = [count * 2**_WORD // max(words) for count in words]
        return cls(np.array([count - 1 for count in words], np.uint32), counts)

    def thinned(self, factors: jax.Array) -> "Rates":
        """From one rate to one for each group: that rate times its factor, and never more."""
        top = jnp.asarray(self.thresholds)
        lower = jnp.minimum((top.astype(jnp.float32) * factors).astype(jnp.uint32), top)
        return self._replace(thresholds=jnp.where(factors < 1, lower, top))


class Members(NamedTuple):
    """An index of each person's rows, so that a draw need not look at anyone else's.

    Attributes:
      order: the rows, sorted by person and then by group.
      starts: (persons, runs + 1) positions in `order`. Between two neighbouring ones lie a person's
        rows of one group.
    """

    order: Any
    starts: Any

    @classmethod
    def of(cls, owners: np.ndarray, groups: np.ndarray | None) -> "Members":
        """Builds the index from each row's person and, if there are groups, each row's group."""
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
    """Draws a Poisson batch, in which each unit is independently at its group's rate.

    Args:
      key: a JAX key, used for nothing else.
      num_examples: the number of units.
      rates: from `Plan.sampler_rates`.
      groups: each row's group. A number out of range gets the first or the last group's rate, so no
        row exceeds the largest rate.
      owners: each row's person, numbered from 0. A person's rows share their random bits, so a
        person with rows in several groups also joins at no more than the largest rate.
      members: an index of `owners`. It makes the draw cheaper, and does not change it.
    """

    def joins(row_bits: jax.Array, rows: Any) -> jax.Array:
        own = 0 if groups is None else jnp.asarray(groups)[rows]
        return row_bits <= jnp.take(rates.thresholds, own, mode="clip")

    def of_persons(drawn: Callable[[jax.Array], jax.Array]) -> RowBitmap:
        """Sorts the rows by person, so that each person's stay together in one cell."""
        columns = [owners] if groups is None else [jnp.asarray(groups), owners]
        order = jnp.asarray(members.order) if members else jnp.lexsort(columns)
        return _bitmap(drawn(order))._replace(order=order)

    owners = None if owners is None else jnp.asarray(owners)
    if not len(rates.counts):
        if owners is not None:
            (own,) = random_words(key, 1, num_examples)
            return of_persons(lambda rows: joins(own[owners[rows]], rows))
        rows = jnp.arange(num_examples + -num_examples % _WORD)
        (row_bits,) = random_words(key, 1, len(rows))
        return _bitmap(joins(row_bits, jnp.minimum(rows, num_examples - 1)) & (rows < num_examples))
    hit, is_hit, row_bits = _throw_darts(key, num_examples, rates.counts)
    if owners is None:
        return RowRuns(hit, jnp.cumsum(is_hit & joins(row_bits, hit), dtype=jnp.int32))
    if members is None:
        slots = jnp.full(num_examples, -1).at[hit].max(jnp.where(is_hit, jnp.arange(len(hit)), -1))
        slots = slots[owners]
        return of_persons(lambda rows: (slots[rows] >= 0) & joins(row_bits[slots[rows]], rows))
    order, bounds = jnp.asarray(members.order), jnp.asarray(members.starts)[hit]
    is_drawn = is_hit[:, None] & joins(row_bits[:, None], order[bounds[:, :-1]])
    ends = jnp.cumsum(jnp.diff(bounds) * is_drawn, dtype=jnp.int32)
    return RowRuns(bounds[:, :-1].ravel(), ends, order)


def in_cells(
    batch: Batch, num_examples: int, cells: int, block: int, owners: Any, members: Members | None
) -> Cells:
    """Lays a batch out in `cells` equal ranges of units, each padded to blocks of `block` rows.

    The ranges do not depend on who is drawn. `owners` and `members` are as in `draw`.
    """
    edges: Any = np.linspace(0, num_examples, cells + 1)[1:-1].round().astype(np.int32)
    if members:
        edges = jnp.asarray(members.starts)[edges, 0]
    elif owners is not None:
        edges = jnp.cumsum(jnp.bincount(owners, length=num_examples))[edges - 1]
    counts = jnp.diff(batch.drawn_before(edges), prepend=0, append=batch.size[None])
    padded = -(-counts // block) * block
    return Cells(batch, jnp.cumsum(counts), jnp.cumsum(padded), padded - counts)


def _bitmap(drawn: jax.Array) -> RowBitmap:
    drawn = jnp.pad(drawn, (0, -len(drawn) % _WORD))
    # A sum would be fused with the generator, which is then not vectorised and five times slower.
    # Each half of a word is exact in float32.
    halves = jnp.matmul(
        drawn.astype(jnp.float32).reshape(-1, _WORD), _PLACE_VALUES, precision="highest"
    ).astype(jnp.uint32)
    words = halves[:, 0] | halves[:, 1] << 16
    return RowBitmap(words, jnp.cumsum(_popcount(words), dtype=jnp.int32))


def _throw_darts(key: jax.Array, num_examples: int, counts: Any) -> tuple[jax.Array, ...]:
    """Returns each dart's row in sorted order, a mask of first hits, and a random word for each.

    A Poisson number of uniform darts gives every row its own independent Poisson number of hits.
    """
    room = len(counts)
    (words,) = random_words(key, 1, 2 * room + _COUNT_WORDS)
    darts, row_bits, uniform = jnp.split(words, [room, 2 * room])
    is_below = jnp.ones(room, bool)
    for place in reversed(range(_COUNT_WORDS)):
        word = counts[:, place]
        is_below = (word < uniform[place]) | ((word == uniform[place]) & is_below)
    # Every row has the same number of words. A dart on any of the rest is a miss.
    rows = jnp.minimum(darts // np.uint32(2**_WORD // num_examples), num_examples)
    rows = jnp.sort(jnp.where(is_below, rows.astype(jnp.int32), num_examples), stable=False)
    is_first = (rows < num_examples) & (jnp.diff(rows, prepend=-1) > 0)
    return jnp.minimum(rows, num_examples - 1), is_first, row_bits


@functools.lru_cache(maxsize=128)
def _dart_counts(rate_words: int, num_examples: int) -> np.ndarray:
    """Tabulates the Poisson distribution of the number of darts, in 96 bits.

    Its mean is such that a row is hit with probability `rate_words` / 2^32. The table is empty
    where a random word for every row is cheaper.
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
    """Returns the largest 32-bit word that joins a batch. The rate is rounded down.

    Comparing a float32 uniform would round the rate up, past the one that is accounted.
    """
    rate = checks.number("sampling_rate", sampling_rate, at_least=2.0**-32, at_most=1)
    return math.floor(rate * 2**32) - 1
