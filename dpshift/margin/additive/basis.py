"""The features that the descent works on, and how large their effects are expected to be.

Each feature is a function on one term's bins. A curve's first feature rises with the number, and
the later ones, which bend it more and more, are expected to matter less and less. All of it follows
from the survey's noisy shares; nothing here sees a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dpshift.margin.additive.survey import BinShares
from dpshift.margin.additive.terms import ColumnTerm

_COSINES = 12
# How large a curve's parts are expected to be, against a straight line: one that rises with the
# rank, the first bend, and each knot's own offset.
_RANK, _BEND, _OFFSET = 0.5, 0.2, 0.04
_WORD_PRIOR = 5.0  # the variance of a word's weight, against a category's
_REACH, _REGRESSION_REACH = 3.0, 12.0  # of the straight line, in standard deviations


class Basis(NamedTuple):
    """Features of the bins. A row's are `x @ matrix - mean`.

    Attributes:
      matrix: (bins, features).
      mean, variance: each feature's, as far as the noisy shares tell.
      most_variance: what the variance may be in truth, since noise hides rare bins.
      prior: the variance of each feature's weight, up to a factor for its group.
      groups: features of one group, numbered from 0, are thought to matter alike.
      is_word: which features are words of a text. Most of those matter little, and a few a lot.
    """

    matrix: sparse.csr_array
    mean: np.ndarray
    variance: np.ndarray
    most_variance: np.ndarray
    prior: np.ndarray
    groups: np.ndarray
    is_word: np.ndarray


def joined(bases: Sequence[Basis]) -> Basis:
    """Returns the features of several terms side by side, with their groups kept apart."""
    starts = np.cumsum([0, *(basis.groups.max() + 1 for basis in bases)])
    groups = np.concatenate(
        [basis.groups + start for basis, start in zip(bases, starts, strict=False)]
    )
    mean, variance, most, prior = (
        np.concatenate([b[field] for b in bases]) for field in range(1, 5)
    )
    matrix = sparse.csr_array(sparse.block_diag([basis.matrix for basis in bases], "csr"))
    return Basis(
        matrix, mean, variance, most, prior, groups, np.concatenate([b.is_word for b in bases])
    )


def of_column(term: ColumnTerm, measured: BinShares, *, is_regression: bool) -> Basis:
    """Returns a term's features: those of its curve, and then one for each other bin."""
    shares = measured.mean
    others = np.setdiff1d(np.arange(term.size), np.arange(term.size)[term.curve])
    mean, if_met = shares[others], measured.if_met[others]
    # A word of a cell with k words has the amount 1 / sqrt(k).
    amounts = np.where(others >= term.hashed.start, measured.amount, 1)
    spread = 1 / max(mean.sum(), 3) if term.kind == "text" else np.maximum(amounts - mean, 0.05)
    variance = np.maximum(mean * spread, 1e-9)
    most = np.clip(if_met * spread, variance, 0.25)
    matrix = sparse.eye_array(term.size, format="csr")[:, others]
    prior = np.full(len(others), _WORD_PRIOR if term.kind == "text" else 1.0)
    plain = Basis(
        matrix,
        mean,
        variance,
        most,
        prior,
        np.zeros(len(others), int),
        np.full(len(others), term.kind == "text"),
    )
    if not len(term.knots):
        return plain
    curves, sizes = curve_features(term, shares[term.curve], is_regression=is_regression)
    on_bins = np.zeros((term.size, len(sizes)))
    on_bins[term.curve] = curves
    own = shares @ on_bins**2
    return Basis(
        sparse.hstack([sparse.csr_array(on_bins), matrix], "csr"),
        np.append(np.zeros(len(sizes)), mean),
        np.append(own, variance),
        np.append(np.maximum(measured.if_met @ on_bins**2, own), most),
        np.append(sizes, prior),
        np.append(np.minimum(np.arange(len(sizes)), 1), np.full(len(others), min(len(sizes), 2))),
        np.zeros(len(sizes) + len(others), bool),
    )


def curve_features(
    term: ColumnTerm, shares: np.ndarray, *, is_regression: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns centred, uncorrelated (knots, features) curves, and the prior variance of each."""
    shares = 0.99 * shares / shares.sum() + 0.01 / len(shares)
    ranks, orders = np.cumsum(shares) - shares / 2, np.arange(1, _COSINES + 1)
    if term.part == "weekday":
        likely = np.column_stack([0.7 * (term.knots > 4), 0.5 * np.eye(7)])
    elif term.part == "hour":
        angles = np.outer(term.knots, orders[:6]) * np.pi / 12
        likely = np.hstack([np.cos(angles) / orders[:6], np.sin(angles) / orders[:6]]) * 0.6
    else:
        sizes = np.append(_RANK, _BEND * 2 / orders[1:])
        cosines = np.cos(np.pi * np.outer(ranks, orders))
        cosines -= shares @ cosines
        line = _line(term.knots, shares, _REGRESSION_REACH if is_regression else _REACH)
        line *= np.sqrt(shares @ cosines[:, 0] ** 2)
        likely = np.column_stack([line, cosines * sizes, _OFFSET * np.eye(len(shares))])
    return uncorrelated(likely, shares, 1e-3)


def uncorrelated(
    likely: np.ndarray, shares: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """Turns (bins, shapes) effects into centred, uncorrelated features, with prior variances.

    One whose spread is under `least` of the largest is left out.
    """
    likely = likely - shares @ likely
    _, spreads, turns = np.linalg.svd(likely * np.sqrt(shares)[:, None], full_matrices=False)
    kept = spreads > least * spreads[0]
    curves = likely @ turns[kept].T
    # Scaled like a category's bin, so that one rule can cap the length of a row.
    heights = np.sqrt(np.maximum((shares @ curves**4) / (shares @ curves**2), 1e-300))
    return curves / heights, heights**2


def _line(knots: np.ndarray, shares: np.ndarray, reach: float) -> np.ndarray:
    """Returns the knots in standard deviations, cut at `reach` so that none sets the scale."""
    ranks = np.cumsum(shares) - shares / 2
    low, middle, high = np.interp([0.08, 0.5, 0.92], ranks, knots)
    line = np.clip((knots - middle) / max((high - low) / 2.8, 1e-300), -reach, reach)
    line -= shares @ line
    return line / np.sqrt(shares @ line**2)


def of_pair(first: np.ndarray, second: np.ndarray, shares: np.ndarray, prior: np.ndarray) -> Basis:
    """Returns the products of two terms' centred (levels, features) as features of their pair."""
    matrix = np.kron(first, second)
    variance = np.maximum(shares @ matrix**2, 1e-9)
    zeros = np.zeros(len(variance))
    return Basis(
        sparse.csr_array(matrix),
        zeros,
        variance,
        1.5 * variance,
        prior,
        zeros.astype(int),
        zeros.astype(bool),
    )
