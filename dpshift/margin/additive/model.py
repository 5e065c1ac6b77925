"""A fitted additive model. Pickles name `AdditiveModel` by this module's path."""

import dataclasses
import functools

import numpy as np

from dpshift.margin.additive.terms import ColumnTerm, Term, spans
from dpshift.margin.model import LinearModel

_SEVERAL = 1.25  # shares that add up to more come from cells that fill several bins


@dataclasses.dataclass(frozen=True, eq=False)
class AdditiveModel:
    """A weight for each bin of each term. All of it is public input or was paid for.

    Attributes:
      columns: the folded names of the columns, in the order in which the terms number them.
      terms: those of the columns, and then those of pairs.
      linear: the weights. A regression has one score, which is its prediction.
      shares: the noisy mean amount in each bin of the columns' terms.
      rare_error: where a label is nearly always one number, how far the others lie. It serves the
        fit's figures, and a model file leaves it out.
    """

    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    linear: LinearModel
    shares: np.ndarray
    rare_error: float = 0.0

    def term_shares(self) -> list[np.ndarray]:
        """Returns the share of the units in each term's bins; for a text, its words' amounts.

        A pair's take its two columns to be independent.
        """
        found: list[np.ndarray] = []
        for position, (term, span) in enumerate(zip(self.terms, spans(self.terms), strict=True)):
            if not isinstance(term, ColumnTerm):
                sides = zip(term.levels, term.terms, strict=True)
                found.append(np.kron(*(np.bincount(levels, found[t]) for levels, t in sides)))
                continue
            own = self.shares[span].copy()
            if term.kind != "text":
                own[term.hashed] /= self._phrase_amounts[position]
                for part in self._parts(position):
                    own[part] /= max(own[part].sum(), 1e-300 if part.start == 0 else 1)
            found.append(own)
        return found

    def _parts(self, position: int) -> list[slice]:
        """Splits a term's bins into those that a cell fills together, as `12 kg` fills two."""
        term = self.terms[position]
        if isinstance(term, ColumnTerm) and len(term.knots) and self._totals[position] > _SEVERAL:
            return [slice(0, term.curve.stop), slice(term.curve.stop, term.size)]
        return [slice(0, term.size)]

    def centred_weights(self) -> list[np.ndarray]:
        """Returns what each bin adds against the average; a text's words, against their absence."""
        found = self.term_weights()
        for position, (term, shares) in enumerate(zip(self.terms, self.term_shares(), strict=True)):
            if not (isinstance(term, ColumnTerm) and term.kind == "text"):
                for part in self._parts(position):
                    found[position][part] -= shares[part] @ found[position][part]
        return found

    def term_weights(self) -> list[np.ndarray]:
        """Returns what a unit in each bin adds. A phrase's words add more than one bucket would."""
        found = [self.linear.weights[span].copy() for span in spans(self.terms)]
        for position, term in enumerate(self.terms):
            if isinstance(term, ColumnTerm) and term.kind != "text":
                found[position][term.hashed] *= self._phrase_amounts[position]
        return found

    @functools.cached_property
    def _totals(self) -> list[float]:
        return [self.shares[span].sum() for span in spans(self.terms)]

    @functools.cached_property
    def _phrase_amounts(self) -> list[float]:
        """What an unnamed cell puts in each term's buckets: the root of its number of words."""
        amounts = [1.0] * len(self.terms)
        for position, (term, span) in enumerate(zip(self.terms, spans(self.terms), strict=True)):
            if isinstance(term, ColumnTerm) and not len(term.knots):
                total, hashed = self._totals[position], self.shares[span][term.hashed].sum()
                if total > _SEVERAL and hashed:
                    amounts[position] = hashed / max(1 - (total - hashed), hashed / 3)
        return amounts

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (terms, scores) mean and variance over the units of what each term adds."""
        means, variances, centred = [], [], self.centred_weights()
        parts = zip(self.terms, self.term_shares(), self.term_weights(), strict=True)
        for position, (term, shares, weights) in enumerate(parts):
            means.append(mean := shares @ weights)
            squares = centred[position] ** 2
            # Where a cell has several words, they are taken to be independent.
            if isinstance(term, ColumnTerm) and term.kind == "text":
                squares = weights**2 * np.maximum(1 / max(shares.sum(), 1) - shares, 0)[:, None]
            elif isinstance(term, ColumnTerm) and (root := self._phrase_amounts[position]) > 1:
                within, own = shares[term.hashed] / shares[term.hashed].sum(), weights[term.hashed]
                # A word that nearly all cells seem to have is probably in all, and adds no spread.
                spread = np.where(within < 0.6 / root**2, root**-2 - within, 0)[:, None]
                squares[term.hashed] = (within @ own - mean) ** 2 + own**2 * spread
            variances.append(shares @ squares)
        return np.array(means), np.array(variances)
