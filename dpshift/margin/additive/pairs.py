"""The private search for interactions, among the columns that matter most.

One noisy table for each pair holds the errors that the additive model leaves. A pair becomes a term
if its table is likelier with an interaction than with noise alone.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dpshift.margin.additive import basis as bases
from dpshift.margin.additive.basis import Basis
from dpshift.margin.additive.descent import AdditiveTask, Fitted
from dpshift.margin.additive.terms import ColumnTerm, PairTerm, fullest_bins, spans
from dpshift.margin.budget import BudgetPart

PURPOSE = "search for interactions"
_SIZES = np.array(
    [0.003, 0.01, 0.03, 0.1, 0.3]
)  # of an interaction's variance, against the error's
_MOST_PAIRS = 12
_MOST_TERMS, _MOST_LEVELS = 8, 10
_CLIP = 0.6  # of a classifier's errors
_EVIDENCE = 4.0  # the log-likelihood ratio that a pair needs


class _Levels(NamedTuple):
    """A term in a few levels: each bin's level, their shares, and centred features with a prior."""

    of_bins: np.ndarray
    shares: np.ndarray
    features: np.ndarray
    prior: np.ndarray


def _levels(term: ColumnTerm, shares: np.ndarray, count: int) -> _Levels | None:
    """Level 0 holds the rest, then come ranges of numbers, then the commonest names."""
    levels, curve = np.zeros(term.size, int), shares[term.curve]
    if len(curve):
        ranks = (np.cumsum(curve) - curve / 2) / curve.sum()
        ranks = np.clip(
            ranks, ranks[curve > 0.01].min(initial=1), ranks[curve > 0.01].max(initial=0)
        )
        levels[term.curve] = 1 + np.unique((ranks * count).astype(int), return_inverse=True)[1]
    ranges = levels.max()
    common = term.named.start + np.argsort(-shares[term.named], kind="stable")[:count]
    common = np.sort(common[shares[common] > 0.02])
    levels[common] = ranges + 1 + np.arange(len(common))
    own = np.bincount(levels, shares).astype(float)
    own[0] = max(1 - own[1:].sum(), 1e-3)
    own /= own.sum()
    if own.max() > 0.97:
        return None
    likely = np.eye(len(own))
    if ranges:
        within = own[1 : ranges + 1]
        middles, orders = (np.cumsum(within) - within / 2) / within.sum(), np.arange(1, ranges + 1)
        likely[1 : ranges + 1, 1 : ranges + 1] = np.cos(np.pi * np.outer(middles, orders)) / orders
    return _Levels(levels, own, *bases.uncorrelated(likely, own, 0.1))


def find_pairs(
    part: BudgetPart,
    objective: AdditiveTask,
    basis: Basis,
    fitted: Fitted,
    terms: Sequence[ColumnTerm],
    shares: Sequence[np.ndarray],
) -> list[tuple[PairTerm, Basis]]:
    """Returns the pairs that show an interaction, each with features whose prior fits its size.

    Args:
      part: the budget of one release.
      objective, basis, fitted: the data, its features, and the model without pairs.
      terms, shares: one for each of the columns' terms.
    """
    count, is_regression, error = objective.count, objective.shares is None, fitted.error
    weights, where = fitted.on_bins(basis)[0], spans(terms)
    importances = np.array(
        [np.sum(s @ (weights[w] - s @ weights[w]) ** 2) for s, w in zip(shares, where, strict=True)]
    )
    strength = count * part.mu
    size = int(np.clip(math.sqrt(strength) / 3, 4, _MOST_LEVELS))
    found = {
        t: levels
        for t in np.argsort(-importances, kind="stable").tolist()
        if terms[t].kind != "text" and (levels := _levels(terms[t], shares[t], size))
    }
    chosen = sorted(list(found)[: int(np.clip(math.sqrt(strength) / 2, 5, _MOST_TERMS))])
    pairs = [
        PairTerm((a, b), (found[a].of_bins, found[b].of_bins))
        for a, b in itertools.combinations(chosen, 2)
    ]
    if not pairs:
        return []
    errors = objective.errors(fitted.scores(objective.x, basis))
    fullest = {t: fullest_bins(objective.x[:, where[t]]) for t in chosen}
    length, clip = math.sqrt(len(pairs)), 1.5 * error if is_regression else _CLIP
    clipped = objective.clipped(errors, length, clip * length)
    totals = np.zeros((sum(pair.size for pair in pairs), objective.scores))
    for pair, span in zip(pairs, spans(pairs), strict=True):
        np.add.at(totals[span], pair.bins(*(fullest[t] for t in pair.terms)), clipped)
    means = part.release(totals) * (clip * length / count)

    ranked = []
    spread = 0.7 * error**2 / objective.scores
    curvature = objective.curvature
    for pair, span in zip(pairs, spans(pairs), strict=True):
        a, b = (found[t] for t in pair.terms)
        cells, prior = np.kron(a.shares, b.shares), np.kron(a.prior, b.prior)
        basis = bases.of_pair(a.features, b.features, cells, prior)
        gradients = basis.matrix.T @ means[span]
        doubt = basis.matrix.power(2).sum(axis=0) * (clip * length / strength) ** 2
        doubt += spread * basis.variance / count
        priors = np.outer(prior / (prior @ basis.variance), _SIZES) * spread / curvature**2
        ratios = 1 + priors * ((curvature * basis.variance) ** 2 / doubt)[:, None]
        squares = ((gradients**2).sum(axis=1) / doubt)[:, None]
        evidence = (squares * (1 - 1 / ratios) - objective.scores * np.log(ratios)).sum(axis=0) / 2
        if evidence.max() > _EVIDENCE:
            ranked.append(
                (evidence.max(), pair, basis._replace(prior=priors @ special.softmax(evidence)))
            )
    ranked.sort(key=lambda entry: -entry[0])
    return [(pair, basis) for _, pair, basis in ranked[:_MOST_PAIRS]]
