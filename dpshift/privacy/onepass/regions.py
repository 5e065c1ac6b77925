"""Groups a parameter's terms by the entries that they touch, so that the groups' norms add up."""

import collections
import itertools
from collections.abc import Sequence

from jax import lax

from dpshift.privacy.onepass import terms as algebra
from dpshift.privacy.onepass.terms import Form, Term


def of(terms: Sequence[Term]) -> list[list[Term]]:
    """No two groups share an entry. Each is one term, or has a rule for every pair of its terms."""
    groups = collections.defaultdict(list)
    for term in algebra.joined(terms):
        groups[term.shape, term.moves].append(term)
    firsts = [group[0] for group in groups.values()]
    if not all(itertools.starmap(_are_apart, itertools.combinations(firsts, 2))):
        return [[_added(algebra.joined(terms), "its uses overlap in part")]]
    return [
        _in_order(group) if _can_stay_apart(group) else [_added_in_place(group)]
        for group in groups.values()
    ]


def _are_apart(first: Term, second: Term) -> bool:
    """Whether they are different slices of one array."""
    ways_back = [zip(t.moves[::-1], t.shapes()[::-1], strict=False) for t in (first, second)]
    for (one, whole), (other, other_whole) in zip(*ways_back, strict=False):
        if whole != other_whole:
            return False
        if one != other:
            return one.name == other.name == "pad" and any(
                a[0] >= length - b[1] or b[0] >= length - a[1]
                for a, b, length in zip(one.argument, other.argument, whole, strict=True)
            )
    return False


def _can_stay_apart(terms: Sequence[Term]) -> bool:
    """Whether there is a rule for the inner product of each pair, and it is worth using."""
    if any(map(algebra.is_best_written_out, terms)):
        return False
    return all(itertools.starmap(_has_inner_product, itertools.combinations(_in_order(terms), 2)))


def _in_order(terms: Sequence[Term]) -> list[Term]:
    order = (Form.OUTER, Form.LOOKUP, Form.SCALED, Form.EXPLICIT)
    return sorted(terms, key=lambda term: order.index(term.form))


def _has_inner_product(first: Term, second: Term) -> bool:
    if second.form is Form.OUTER or first.form is Form.LOOKUP:
        return False
    if second.form is Form.LOOKUP:
        return {f.spans for f in first.factors} == {f.spans for f in second.factors}
    coefficients = second.factors[0].spans
    return first.form is not Form.OUTER or any(coefficients <= f.spans for f in first.factors)


def _added(terms: Sequence[Term], reason: str) -> Term:
    term = algebra.total(terms, reason)
    if len(terms) == 1:
        return term
    # Added again for each reader, terms that cancel could round differently each time.
    (factor,) = term.factors
    return term._replace(factors=(factor._replace(array=lax.optimization_barrier(factor.array)),))


def _added_in_place(terms: Sequence[Term]) -> Term:
    is_cheap = any(term.route != "vmap" and algebra.is_best_written_out(term) for term in terms)
    reason = "" if is_cheap else "no rule joins its uses"
    return _added([term._replace(moves=()) for term in terms], reason)._replace(
        moves=terms[0].moves
    )
