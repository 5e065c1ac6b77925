"""The private survey of a table: what each column holds, where its numbers lie, and its names.

It gives the columns' terms, and each bin's share of the units. In each release a row has a norm of
at most 1, and a person's rows share the weight of one.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import MISSING, fold, number, number_text
from dpshift.data.readers.columns import Column
from dpshift.data.readers.words import PROSE_WORDS, words_of
from dpshift.margin.additive import densities
from dpshift.margin.additive.densities import EDGES, Density
from dpshift.margin.additive.terms import BLANK, ColumnTerm, spans
from dpshift.margin.budget import BudgetPart, RunningBudget
from dpshift.margin.rows import squared_lengths
from dpshift.privacy.units import Units

KINDS = "what kind of cells each column holds"
NUMBERS = "histograms of the numbers in each column"
NAMES = "names of common categories and words"
TARGET = "histograms of the target"
SHARES = "how common each value is"

# Beside its power of two, a cell adds to a few of these counts.
_WHOLE, _WORD, _PROSE, _DATE, _TIME = range(5)
_FLAG_WEIGHT, _SURPLUS_WEIGHT = 0.35, 0.5
_SEEN = 3.5  # deviations of noise, from which a count is not taken for zero
_ZOOMS = 3
_MOST_WORDS = 64  # of one cell, that count towards names
_MOST_NAMES = 1000  # of one column
_BUCKETS, _MOST_TEXT_BUCKETS = 256, 2**15
# A first look's noise against a full column's count, and the most of mu squared that is worth it.
_PRICES = ((0.01, 0.04), (0.05, 0.12), (0.11, 0.2))
_TARGET_PRICES = ((0.005, 0.03), (0.001, 0.1), (0.0002, 0.3))
_NARROW = 0.004  # of a label's size: values nearer than this may be one, blurred by noise
_CHEAP = 100  # from this strength for each column, all of them are zoomed in on once


class Declared(NamedTuple):
    """What the user says of one column, all of which is public.

    Attributes:
      kind: "auto", "categorical" or "text".
      bounds: the lowest and the highest number, if they are known.
      names: categories that may be shown whether or not any row has them.
    """

    kind: str = "auto"
    bounds: tuple[float, float] | None = None
    names: tuple[str, ...] = ()


def declared_name(value: str, kind: str) -> str:
    """Returns a declared category or word as a term of this kind names it, or "" if none would."""
    text = fold(value)
    if text in MISSING or (kind == "text" and len(words_of(text, math.nan, kind)) > 1):
        return ""
    if kind == "text" or math.isnan(read := number(text, "point")):
        return text
    return number_text(read) if kind == "categorical" else ""


class Survey(NamedTuple):
    """The columns' terms, and for each a guess at its numbers, if it has any."""

    terms: list[ColumnTerm]
    densities: list[Density | None]


def survey(
    budget: RunningBudget,
    columns: Sequence[Column],
    declared: Sequence[Declared],
    units: Units,
    *,
    delta: float,
    scores: int,
) -> Survey:
    """Finds the terms of a table's columns.

    Args:
      budget: pays for three or more releases.
      columns, declared: one of each for every column.
      units: whose each row is.
      delta: the chance, at most, that a name is shown which only one unit has.
      scores: how many scores a row will get. Many leave room for few buckets.
    """
    unknown = [i for i, said in enumerate(declared) if said.kind == "auto" and not said.bounds]
    found, flags = _first_look(budget, [columns[i] for i in unknown], units)
    values = [columns[i].numbers[columns[i].codes] for i in unknown]
    density = dict(zip(unknown, _zoomed(budget, found, values, units), strict=True))
    seen = dict(zip(unknown, flags, strict=True))

    strength = budget.mu * units.count / math.sqrt(len(columns))
    count = int(np.clip(1.1 * math.sqrt(strength), 6, 32))
    buckets = max(_BUCKETS * (4 if strength > 1000 else 1) // math.ceil(scores / 8), 4)
    text_buckets = max(min(16 * units.count, _MOST_TEXT_BUCKETS) // math.ceil(scores / 8), buckets)
    terms, guesses = [], []
    for index, said in enumerate(declared):
        has, guess = seen.get(index, np.zeros(5, bool)), density.get(index)
        kind, knots = "text" if has[_PROSE] and not guess else said.kind, np.zeros(0)
        if said.bounds:
            guess = Density(np.array(said.bounds), np.ones(1))
            knots = np.linspace(*said.bounds, count + 1)
        elif guess:
            knots = guess.knots(count)
        is_worded = has[_WORD] or not (guess or has[_TIME])
        size = text_buckets if kind == "text" else buckets if is_worded else 1
        terms.append(ColumnTerm(index, kind, "value", knots, said.names, size))
        guesses.append(guess)
        for flag, part, last in ((_TIME, "hour", 24), (_DATE, "weekday", 6)):
            if has[flag]:
                terms.append(ColumnTerm(index, part=part, knots=np.arange(last + 1.0)))
                guesses.append(
                    Density(np.array([0, last + (flag == _DATE)]), np.ones(1), flag == _DATE)
                )
    return Survey(_named(budget, terms, columns, units, delta), guesses)


def target_size(budget: RunningBudget, y: np.ndarray, units: Units) -> tuple[float, float, float]:
    """Estimates the mean and the standard deviation of the numbers `y`, less their outliers.

    The third number is 0, unless nearly all are one value. It is then how far the others lie.
    """
    bins, spent = densities.bins_of(y, EDGES), 0.0
    counts, total = np.bincount(bins, units.counted(1), len(EDGES) - 1), np.zeros(len(EDGES) - 1)
    for noise, most in _TARGET_PRICES:  # it pays again only if nothing but 0 showed
        part = budget.take(TARGET, budget.share_for(noise * units.count, most * budget.left))
        total, spent = total + part.release(counts) * part.mu**2, spent + part.mu**2
        if total[EDGES[:-1] != 0].max() > densities.FAINT * math.sqrt(spent):
            break
    # One false peak far out would set the scale, so only a high one counts.
    first = Density.of_octaves(total / math.sqrt(spent), is_whole=False, clear=5.0)
    (density,) = _zoomed(budget, [first], [y], units, TARGET)
    if not density:
        raise DpshiftError(
            f"{units} are too few for this epsilon: noise hides the size of the numbers to predict"
        )
    sample = density.sample()
    low, middle, high = np.quantile(sample, [0.1, 0.5, 0.9])
    if not sample.any() or abs(middle) > EDGES[-2]:
        raise DpshiftError(
            "as far as noise shows, the numbers to predict are all 0, or over 1e18; give more "
            "rows, predict whether they are 0, or change their unit"
        )
    # Where nearly all are one value, the others are no outliers but all there is to predict.
    bulk, wide = 2 * (high - low), np.quantile(np.abs(sample - middle), 0.98)
    reach = wide if wide > max(200 * bulk, _NARROW * abs(middle)) else bulk or np.inf
    sample = np.clip(sample, middle - reach, middle + reach)
    far = 0.0 if reach == bulk else np.abs(sample - middle).max()
    return sample.mean(), max(sample.std(), 1e-9 * abs(middle), 1e-12), far


def _first_look(
    budget: RunningBudget, columns: Sequence[Column], units: Units
) -> tuple[list[Density | None], np.ndarray]:
    """Returns each column's numbers by powers of two, and which kinds of cells it shows."""
    if not columns:
        return [], np.zeros((0, 5), bool)
    flags = [_FLAG_WEIGHT * _flags(column) for column in columns]
    squares = np.zeros(len(columns[0].codes))
    for column, own in zip(columns, flags, strict=True):
        squares += (~np.isnan(column.numbers) + (own**2).sum(axis=1))[column.codes]
    weights = units.counted(1) / np.sqrt(np.maximum(squares, _FLAG_WEIGHT**2))
    totals = []
    for column, own in zip(columns, flags, strict=True):
        counts, known = np.bincount(column.codes, weights, len(own)), ~np.isnan(column.numbers)
        bins = densities.bins_of(column.numbers[known], EDGES)
        totals.append(np.append(np.bincount(bins, counts[known], len(EDGES) - 1), counts @ own))
    full = units.count / math.sqrt(len(columns))  # about what a full column of numbers counts
    part = budget.take(KINDS, max(budget.share_for(noise * full, most) for noise, most in _PRICES))
    octaves, heights = np.split(part.release(np.stack(totals)) * part.mu, [len(EDGES) - 1], axis=1)
    found = [
        Density.of_octaves(own, is_whole=bool(whole > 0))
        for own, whole in zip(octaves, heights[:, _WHOLE], strict=True)
    ]
    seen = heights > _SEEN
    seen[:, _PROSE] &= heights[:, _PROSE] > 0.3 * heights[:, _WORD]
    seen[:, _DATE] &= np.array([density is not None for density in found])
    return found, seen


def _flags(column: Column) -> np.ndarray:
    """Returns what each distinct cell adds to the five counts. Fractions count against `_WHOLE`."""
    flags, is_number = np.zeros((len(column.texts), 5)), ~np.isnan(column.numbers)
    flags[is_number, _WHOLE] = np.where(column.numbers[is_number] % 1 == 0, 0.4, -1.2)
    flags[list(column.dates), _DATE] = 1
    flags[:, _TIME] = column.hours > 0
    flags[list(column.units), _WORD] = 1
    for cell in np.flatnonzero(~is_number & np.isnan(column.hours)).tolist():
        if (text := column.texts[cell]) not in MISSING:
            flags[cell, _WORD] = 1
            flags[cell, _PROSE] = len(words_of(text[:500], math.nan, "auto")) >= PROSE_WORDS
    return flags


def _zoomed(
    budget: RunningBudget,
    first: Sequence[Density | None],
    values: Sequence[np.ndarray],
    units: Units,
    purpose: str = NUMBERS,
) -> list[Density | None]:
    """Refines the densities. Later rounds are only for columns whose range is still unresolved."""
    found = list(first)
    for zoom in range(_ZOOMS):
        is_cheap = zoom < 1 and budget.mu * units.count > _CHEAP * math.sqrt(len(found))
        chosen = {i: d for i, d in enumerate(found) if d and (d.is_coarse or is_cheap)}
        if not chosen:
            break
        full = units.count / math.sqrt(len(chosen))
        most = (0.05 if len(found) > 1 else 0.02) / (1 + zoom)
        part = budget.take(purpose, budget.share_for(0.01 * full, most))
        count = int(np.clip(full * part.mu / 3, 8, 32))
        cuts = {index: density.cuts(count) for index, density in chosen.items()}
        filled = sum(~np.isnan(values[index]) for index in chosen)
        weights, totals = units.counted(1) / np.sqrt(np.maximum(filled, 1)), []
        for index, edges in cuts.items():
            known = ~np.isnan(values[index])
            bins = densities.bins_of(values[index][known], edges)
            totals.append(np.bincount(bins, weights[known], len(edges) - 1))
        noisy = part.release(np.concatenate(totals, dtype=float)) * part.mu
        ends = np.cumsum([len(total) for total in totals])
        for index, heights in zip(chosen, np.split(noisy, ends[:-1]), strict=True):
            found[index] = chosen[index].refined(cuts[index], heights)
    return found


def name_threshold(mu: float, delta: float, most: int) -> float:
    """The noisy count that any of a unit's `most` words of its own passes with chance `delta`."""
    return 1 + (0.002 - special.ndtri(delta / most)) / mu  # the 0.002 is for the noise's rounding


def _most_votes(terms: Sequence[ColumnTerm]) -> int:
    """How many categories and words one unit can vote for."""
    return sum(_MOST_WORDS if term.kind == "text" else 1 for term in terms)


def _named(
    budget: RunningBudget,
    terms: Sequence[ColumnTerm],
    columns: Sequence[Column],
    units: Units,
    delta: float,
) -> list[ColumnTerm]:
    """Adds to each term the categories or words whose noisy count passes the threshold."""
    worded = [term for term in terms if term.buckets > 1]
    if not worded:
        return list(terms)
    full = units.count / math.sqrt(len(worded))
    share = budget.share_for(0.001 * full, 0.04)
    most = _most_votes(worded)
    if name_threshold(budget.mu * math.sqrt(share), delta, most) > full:  # none could pass
        return list(terms)
    part, named = budget.take(NAMES, share), {}
    for term, votes in zip(worded, passing_names(part, worded, columns, units, delta), strict=True):
        # Where the names leave few units, few buckets are enough.
        rest = max(full - sum(votes.values()), 0) * part.mu + math.sqrt(len(votes))
        is_known = term.kind != "text" and votes
        named[term] = dataclasses.replace(
            term,
            names=tuple(sorted({*term.names, *votes})),
            buckets=min(term.buckets, math.ceil(8 * rest)) if is_known else term.buckets,
        )
    return [named.get(term, term) for term in terms]


def passing_names(
    part: BudgetPart,
    terms: Sequence[ColumnTerm],
    columns: Sequence[Column],
    units: Units,
    delta: float,
) -> list[dict[str, float]]:
    """Returns each term's names that pass a noisy threshold, with their noisy votes.

    A person votes with their first row. Otherwise each word of their own would get its own chance.
    """
    voters = slice(None) if units.index is None else np.unique(units.index, return_index=True)[1]
    codes = [columns[term.column].codes[voters] for term in terms]
    words = [
        {c: term.candidates(columns[term.column], c)[:_MOST_WORDS] for c in np.unique(own).tolist()}
        for term, own in zip(terms, codes, strict=True)
    ]
    votes: dict[tuple[int, str], float] = collections.defaultdict(float)
    for index, (own, found) in enumerate(zip(codes, words, strict=True)):
        counts = (np.bincount(own) / math.sqrt(len(terms))).tolist()
        for cell, some in found.items():
            for word in some:
                votes[index, word] += counts[cell] / math.sqrt(len(some))
    listed = sorted(votes)
    noisy = part.release(np.array([votes[key] for key in listed], float))
    names: list[dict[str, float]] = [{} for _ in terms]
    passing = np.flatnonzero(noisy > name_threshold(part.mu, delta, _most_votes(terms)))
    for place in passing[np.argsort(-noisy[passing], kind="stable")].tolist():
        index, word = listed[place]
        if len(names[index]) < _MOST_NAMES:
            names[index][word] = noisy[place]
    return names


class BinShares(NamedTuple):
    """How full the bins of one term are.

    Attributes:
      mean: the expected amount in each bin, over the units.
      if_met: the same, given that a new row falls into the bin. It is the larger, since a bin that
        noise hides is probably empty, but is not if a row has it.
      amount: what a cell usually puts in each of its buckets. A phrase of k words has 1 / sqrt(k).
      stddev: that of the noise in one bin.
    """

    mean: np.ndarray
    if_met: np.ndarray
    amount: float = 1.0
    stddev: float = 0.0

    def shown(self, term: ColumnTerm) -> np.ndarray:
        """Returns `mean`, with a curve's ends moved inwards as far as they may be only noise.

        The far knots have large effects, so a phantom share there would swell an importance.
        """
        shares = self.mean.copy()
        faint = min(2.5 * self.stddev, 0.03 * shares[term.curve].sum())
        for own in (shares[term.curve], shares[term.curve][::-1]) if faint else ():
            first = np.argmax(np.cumsum(own) >= faint)
            own[first] += own[:first].sum()
            own[:first] = 0
        return shares


def bin_shares(
    budget: RunningBudget, found: Survey, x: sparse.csr_array, units: Units
) -> list[BinShares]:
    """Measures how full each bin of the (rows, bins) matrix `x` is."""
    scale = math.sqrt(len(found.terms))
    full = units.count / scale
    share = max(budget.share_for(0.002 * full, 0.05), budget.share_for(0.1 * full, 0.08))
    part, surplus = budget.take(SHARES, share), _SURPLUS_WEIGHT * _surplus(found.terms, x)
    lengths = np.sqrt(squared_lengths(x) + squared_lengths(surplus))
    weights = units.counted(1) / np.maximum(lengths, scale)
    heights = part.release(np.append(x.T @ weights, surplus.T @ weights)) * part.mu
    surpluses = np.where(heights > 2.5, heights, 0)[x.shape[1] :] / _SURPLUS_WEIGHT
    return [
        _denoised(term, guess, heights[span], own, scale / (part.mu * units.count))
        for term, guess, span, own in zip(*found, spans(found.terms), surpluses, strict=True)
    ]


def _surplus(terms: Sequence[ColumnTerm], x: sparse.csr_array) -> sparse.csr_array:
    """Returns (rows, terms): by how much the amounts of a phrase's words add up to more than 1.

    Without it, the words that all of a column's ids begin with would pass for rival categories.
    """
    is_bucket = [(np.arange(t.size) >= t.hashed.start) & (t.kind == "auto") for t in terms]
    sums = x @ sparse.block_diag([sparse.csr_array(own[:, None]) for own in is_bucket], "csr")
    sums.data = np.clip(sums.data - 1, 0, 2)
    return sums


def _denoised(
    term: ColumnTerm, guess: Density | None, heights: np.ndarray, surplus: float, stddev: float
) -> BinShares:
    """Estimates shares from `heights` and a `surplus`, which are in deviations of their noise."""
    least = np.full(term.size, densities.FAINT)
    least[[BLANK]], least[term.named] = 2.5, 0
    counts = np.where(heights > least, heights, 0)
    if guess:
        places = np.interp(guess.sample(), term.knots, np.arange(len(term.knots)))
        expected = np.maximum(1 - np.abs(places[:, None] - np.arange(len(term.knots))), 0).sum(0)
        counts[term.curve] = densities.updated(expected + 0.5, heights[term.curve])
        # The knots hold what the blank and the words leave, unless a number has a unit too.
        if (rest := 1 / stddev - counts.sum()) > 0 or term.buckets < 2:
            on_curve = counts[term.curve].sum()
            counts[term.curve] *= max(rest + on_curve, 0.05 / stddev) / on_curve
    if_met, amount = counts + 0.5 / (1 + counts / 2), 1.0
    if term.buckets > 1:
        faint = term.hashed.start + np.flatnonzero(counts[term.hashed] == 0)
        whole = (3 if term.kind == "text" else 1) / stddev + surplus
        rest = max(whole - counts.sum(), min(0.5, 0.2 * whole))
        counts[faint], if_met[faint] = densities.faint_counts(heights[faint], rest)
        amount = max(1 - surplus / counts[term.hashed].sum(), 1 / 3)
    mean, if_met = np.minimum(counts * stddev, 1), np.minimum(if_met * stddev, 1)
    return BinShares(mean, if_met, amount, stddev)
