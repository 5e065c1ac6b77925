"""Private estimates of the sizes of columns and rows, from noisy histograms of logarithms."""

import numpy as np
from scipy import ndimage, sparse

from dpshift.margin.budget import BudgetPart
from dpshift.margin.calibration import interpolated_counts
from dpshift.margin.rows import Matrix, row_blocks
from dpshift.privacy.units import Units

_OCTAVES = 64  # sizes run from 2^-64 to 2^64; those beyond count in the end bins
_CELL_BINS = _OCTAVES  # of two octaves each
_LENGTH_STEP = 0.5
_MOST_HISTOGRAMS = 2**15
# Heights of a peak, in standard deviations of the noise. Pure noise reaches them in about one
# histogram of a hundred, of a thousand and of a million.
_LIKELY, _CLEAR, _CERTAIN = 3.7, 4.3, 5.6


def _cell_weights(x: Matrix, units: Units) -> np.ndarray:
    """Returns the weight of each row's non-zero cells, so a unit's counts have norm at most 1."""
    filled = np.concatenate([(x[rows] != 0).sum(axis=1) for rows in row_blocks(x)])
    return units.weights(np.sign(filled)) / np.sqrt(np.maximum(filled, 1))


def column_counts(part: BudgetPart, x: Matrix, units: Units) -> np.ndarray:
    """Returns noisy counts of each column's non-zero cells. A row's m cells count 1/sqrt(m)."""
    weights, counts = _cell_weights(x, units), np.zeros(x.shape[1])
    for rows in row_blocks(x):
        counts += (x[rows] != 0).T @ weights[rows]
    return part.release(counts)


def _size_histograms(part: BudgetPart, x: Matrix, units: Units, head: np.ndarray) -> np.ndarray:
    """Returns noisy histograms of the sizes of non-zero cells, in deviations of their noise.

    Each `head` column has one, and a last one pools all other columns.
    """
    slots = np.full(x.shape[1], len(head))
    slots[head] = np.arange(len(head))
    weights, counts = _cell_weights(x, units), np.zeros((len(head) + 1) * _CELL_BINS)
    for rows in row_blocks(x):
        block = x[rows]
        if sparse.issparse(block):
            cells, slot = block.data, slots[block.indices]
            row = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        else:
            cells, slot, row = block, slots, np.arange(len(block))[:, None]
        amounts = weights[rows][row] * (cells != 0)
        if len(head) < x.shape[1]:
            # A row's m cells outside the head may all meet in one bin, so each counts for less.
            outside = (block != 0) @ (slots == len(head)).astype(np.float64)
            amounts /= np.where(slot == len(head), np.sqrt(np.maximum(outside, 1))[row], 1)
        bins = slot * _CELL_BINS + _cell_bins(cells)
        counts += np.bincount(bins.ravel(), amounts.ravel(), len(counts))
    return part.release(counts).reshape(-1, _CELL_BINS) * part.mu


def _cell_bins(cells: np.ndarray) -> np.ndarray:
    return np.clip((np.frexp(cells)[1] + (_OCTAVES - 1)) >> 1, 0, _CELL_BINS - 1)


def _octave(cell_bin: np.ndarray) -> np.ndarray:
    return 2 * cell_bin + 1 - _OCTAVES


def column_factors(part: BudgetPart, x: Matrix, units: Units, head: np.ndarray) -> np.ndarray:
    """Returns a factor for each column that brings its cells within twice the usual size.

    The columns outside `head` share one factor.
    """
    centres, heights = _peaks(_size_histograms(part, x, units, head), width=0.7)
    if not (heights > _CLEAR).any():
        return np.ones(x.shape[1])
    excess = _octave(centres) - np.median(_octave(centres[heights > _CLEAR]))
    # A false peak that shrinks a column loses that column; one that enlarges it drowns them all.
    excess[heights < np.where(excess > 0, _LIKELY, _CERTAIN)] = 0
    by_slot = np.exp2(-np.sign(excess) * np.maximum(np.abs(excess) - 1, 0))
    factors = np.full(x.shape[1], by_slot[-1])
    factors[head] = by_slot[:-1]
    return factors


def outsized_factors(part: BudgetPart, x: Matrix, units: Units, head: np.ndarray) -> np.ndarray:
    """Returns factors that shrink the columns whose cells are far larger than the usual cell.

    It needs less budget than `column_factors`, since a row's largest cells count the most. Of very
    many columns, only those of `head` are looked at.
    """
    columns = np.arange(x.shape[1]) if x.shape[1] <= _MOST_HISTOGRAMS else head
    counts, weights = np.zeros((len(columns) + 1) * _CELL_BINS), units.counted(1)
    for rows in row_blocks(x):
        block = sparse.coo_array(x[rows][:, columns])
        row, column, cells = (own[block.data != 0] for own in (*block.coords, block.data))
        bins, amounts = _cell_bins(cells), np.abs(cells.astype(np.float64)) ** 0.2
        # A row's squares add up to 0.8 in its columns' histograms, and to 0.2 in one of all cells.
        amounts *= np.sqrt(0.8 / np.bincount(row, amounts**2)[row]) * weights[rows][row]
        pooled = np.sqrt(0.2) * weights[rows][row] / np.bincount(row)[row]
        counts += np.bincount(column * _CELL_BINS + bins, amounts, len(counts))
        counts += np.bincount(len(columns) * _CELL_BINS + bins, pooled, len(counts))
    centres, heights = _peaks(part.release(counts).reshape(-1, _CELL_BINS) * part.mu, width=0.7)
    excess = _octave(centres[:-1]) - _octave(centres[-1])
    is_outsized = (excess > 3) & (heights[:-1] > _LIKELY) & (heights[-1] > _LIKELY)
    factors = np.ones(x.shape[1])
    factors[columns[is_outsized]] = np.exp2(1 - excess[is_outsized])
    return factors


def widening_factors(
    part: BudgetPart, centred: np.ndarray, units: Units, mean: np.ndarray
) -> np.ndarray:
    """Returns factors that enlarge columns, such as a year, whose spread is far below `mean`."""
    heights = _size_histograms(part, centred, units, np.arange(len(mean)))[:-1]
    sizes = np.exp2(_octave(np.arange(_CELL_BINS)))
    # A column that is nearly always 1 also looks narrow, so a sign of a wider spread is enough.
    hinted = (heights > _CLEAR) & (sizes < 4 * np.abs(mean)[:, None])
    spreads = np.where(hinted | (heights > _CERTAIN), sizes, sizes[0]).max(axis=1)
    factors = np.clip(np.abs(mean) / spreads / 2, 1, 1e4)
    return np.where(heights.max(axis=1) > _CERTAIN, factors, 1)


def typical_length(part: BudgetPart, lengths: np.ndarray, units: Units) -> float | None:
    """Returns the commonest row length, or None where noise hides it."""
    size, counted = round(2 * _OCTAVES / _LENGTH_STEP) + 1, lengths > 0
    places = (np.log2(np.where(counted, lengths, 1)) + _OCTAVES) / _LENGTH_STEP
    counts = interpolated_counts(places, counted * units.weights(counted), size)
    centre, height = _peaks(part.release(counts)[None] * part.mu, width=1.2)
    return float(np.exp2(centre[0] * _LENGTH_STEP - _OCTAVES)) if height[0] > _LIKELY else None


def _peaks(histograms: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centre of each histogram's main peak, and its height over noise of size 1."""
    window = np.exp(-0.5 * (np.arange(-4, 5) / width) ** 2)
    heights = ndimage.correlate1d(histograms, window / np.linalg.norm(window), mode="constant")
    bins, top = np.arange(histograms.shape[1]), heights.argmax(axis=1)
    mass = np.maximum(heights - 2, 1e-9) * (np.abs(bins - top[:, None]) <= 4 * width)
    return mass @ bins / mass.sum(axis=1), heights.max(axis=1)
