"""Attacks on the margin classifier and on `dpshift fit`. Each trial is a whole fit.

On a table, the canary is a person with many equal rows, whose numbers lie in bins that the other
persons fill.
"""

from collections.abc import Callable

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from dpshift.audit import transcript
from dpshift.audit.target import DELTA, EPSILON, AuditTarget, Game, Scores, gaussian_target
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect
from dpshift.margin.additive import survey
from dpshift.margin.additive.basis import joined, of_column
from dpshift.margin.additive.descent import AdditiveTask, start
from dpshift.margin.additive.figures import paid_figures
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.pairs import find_pairs
from dpshift.margin.additive.terms import ColumnTerm, encode
from dpshift.margin.budget import BudgetPart, RunningBudget
from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.margin.search import MarginFit
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.privacy.units import Units
from dpshift.release import table_fit
from dpshift.release.tables.labelled import ColumnRoles, LabelSpec, TrainingTable

_HUGE = 1000  # row lengths, so that only clipping bounds the canary
_ROWS = 200  # enough for the default method to scale, centre and whiten
_CANARY_ROWS = 16
_PAPER_FEATURES = 64
_PERSONS = 200
_PERSON, _CLASSES = unit_name("person"), LabelSpec("label", ("0", "1"))
_SURVEY_RELEASES = 6  # the most that it makes
_OTHERS = np.arange(_PERSONS - 1)


def _numbers_of(model: LinearModel) -> np.ndarray:
    return np.concatenate([model.weights.ravel(), model.intercept, model.cut, [model.margin]])


def default_method() -> AuditTarget:
    """The classifier's default method, against an attacker who sees every noisy release."""
    y = np.arange(_ROWS) % 2
    usual = np.stack([2.0 * y - 1, np.cos(np.arange(_ROWS))], axis=1)
    mu = gaussian_mu(EPSILON, DELTA)

    def fit(key: jax.Array, has_canary: bool, place: float) -> LinearModel:
        x = usual.copy()
        x[-1, 0] *= place
        rows = _ROWS if has_canary else _ROWS - 1
        return fit_linear(key, x[:rows], y[:rows], classes=2, mu=mu, units=Units(_ROWS, rows=rows))

    def game(attack: str, place: float) -> Game:
        return transcript.game(lambda key, has: _numbers_of(fit(key, has, place)), [attack])

    return gaussian_target(
        _guarantee(fit(jax.random.key(0), True, 1), unit_name(None)),
        # Far on the wrong side, the canary pulls its hardest at every step.
        game(transcript.RATIO, -_HUGE),
        # A steady pull cancels in a difference. On the right side it fades as the model learns.
        game(transcript.DIFFERENCE, 1),
    )


def paper_method() -> AuditTarget:
    """The classifier's published method, against an attacker who sees only its result.

    Its noise is drawn inside a compiled search. Half of mu squared pays for the descents and half
    for their error counts, and one game tests each half.
    """
    mu = gaussian_mu(EPSILON, DELTA)

    def fit(key: jax.Array, has_canary: bool, others: int) -> LinearModel:
        persons = np.append(np.arange(others), np.full(_CANARY_ROWS, others))
        x, is_canary = np.zeros((len(persons), _PAPER_FEATURES)), persons == others
        x[:, 0] = np.where(is_canary, _HUGE * has_canary, 1)  # to the search, zeros are blank
        units = Units(others + 1, persons)
        return fit_linear(key, x, is_canary, classes=2, mu=mu, units=units, method="paper")

    def game(attack: str, others: int, score: Callable[[MarginFit], float]) -> Game:
        def play(key: jax.Array, has_canary: bool) -> Scores:
            return {attack: np.array([score(fit(key, has_canary, others).searches[0])])}

        return play

    return gaussian_target(
        _guarantee(fit(jax.random.key(0), True, 0), unit_name("person")),
        # Alone, the canary meets a grid of one margin, whose descent is always published.
        game("canary direction", 0, lambda search: float(search.weights[0])),
        # Outvoted, it is an error at every margin.
        game("error counts", 7, lambda search: float(search.noisy_errors.sum())),
    )


def _guarantee(model: LinearModel, unit: str) -> Guarantee:
    return Ledger.of(model.charges, epsilon=EPSILON, delta=DELTA, unit=unit).guarantee


def featurizer() -> AuditTarget:
    """The survey of a table's columns: their kinds, the ranges of their numbers, and names."""
    mu = gaussian_mu(EPSILON, DELTA)
    ledger = Ledger.of([Charge("survey", mu)], epsilon=EPSILON, delta=DELTA, unit=_PERSON)
    tables = {has_canary: _training_set(has_canary, _CLASSES) for has_canary in (True, False)}

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        columns, units = tables[has_canary].columns, tables[has_canary].units
        budget, declared = _AllOf(key, mu, _SURVEY_RELEASES), [survey.Declared()] * len(columns)
        found = survey.survey(budget, columns, declared, units, delta=DELTA / 1e6, scores=1)
        shares = survey.bin_shares(budget, found, encode(found.terms, columns), units)
        return np.concatenate([*(term.knots for term in found.terms), *(s.mean for s in shares)])

    return gaussian_target(ledger.guarantee, transcript.game(fit))


class _AllOf(RunningBudget):
    """Gives equal parts to a few releases, which a whole fit would give too little to be tested."""

    def __init__(self, key: jax.Array, mu: float, releases: int) -> None:
        super().__init__(key, mu)
        self._share = 0.9999 / releases

    def take(self, purpose: str, share: float) -> BudgetPart:
        return super().take(purpose, self._share)


def names() -> AuditTarget:
    """The threshold on names, against an attacker who sees only which ones pass it."""
    mu = gaussian_mu(EPSILON, DELTA / 2)
    charges, term = [Charge("names", mu)], ColumnTerm(0)
    ledger = Ledger.of(
        charges, epsilon=EPSILON, delta=DELTA, unit=_PERSON, threshold_delta=DELTA / 2
    )

    def game(attack: str, others: int) -> Game:
        def play(key: jax.Array, has_canary: bool) -> Scores:
            persons = np.append(np.arange(others), np.full(_CANARY_ROWS * has_canary, others))
            column = Column(np.zeros(len(persons), int), ["rare"], np.array([np.nan]), {})
            units = Units(others + 1, persons)
            (found,) = survey.passing_names(BudgetPart(key, mu), [term], [column], units, DELTA / 2)
            return {attack: np.array([len(found)])}

        return play

    edge = int(survey.name_threshold(mu, DELTA / 2, 1))
    games = game("a word at the threshold", edge), game("a word of its own", 0)
    return gaussian_target(ledger.guarantee, *games)


def whole_fit() -> AuditTarget:
    """All of `fit_table` for classes: the profile, the survey, the descent and the calibration."""
    return _fit_target(_CLASSES)


def regression() -> AuditTarget:
    """The same for a number, with the size of the target and of the errors."""
    return _fit_target(LabelSpec("label", ()))


def _fit_target(target: LabelSpec) -> AuditTarget:
    tables = {has_canary: _training_set(has_canary, target) for has_canary in (True, False)}
    goal = table_fit.goal_of(target, "auto", None)

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        seed = int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
        settings = table_fit.FitSettings(EPSILON, DELTA, goal, seed=seed)
        model = table_fit.fit_checked(tables[has_canary], settings)
        return np.append(np.asarray(model.shares), _numbers_of(model.linear))

    model = table_fit.fit_checked(tables[True], table_fit.FitSettings(EPSILON, DELTA, goal))
    return gaussian_target(model.guarantee, transcript.game(fit))


def pairs() -> AuditTarget:
    """The search for interactions, given the whole budget."""
    mu = gaussian_mu(EPSILON, DELTA)
    ledger = Ledger.of([Charge("pairs", mu)], epsilon=EPSILON, delta=DELTA, unit=_PERSON)
    terms = [ColumnTerm(column, names=("a", "b"), buckets=1) for column in range(3)]
    shares = np.array([0, 0.5, 0.5, 0])
    basis = joined(
        [of_column(t, survey.BinShares(shares, shares), is_regression=True) for t in terms]
    )

    def objective(has_canary: bool) -> AdditiveTask:
        persons = _persons(has_canary)
        column = Column(persons % 2, ["a", "b"], np.full(2, np.nan), {})
        y = np.where(persons == _PERSONS - 1, _HUGE, 0.0)
        return AdditiveTask(encode(terms, [column] * 3), y, Units(_PERSONS, persons), _PERSONS)

    objectives = {has_canary: objective(has_canary) for has_canary in (True, False)}
    fitted = start(objectives[False], basis, np.zeros(1))

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        part = BudgetPart(key, mu)
        found = find_pairs(part, objectives[has_canary], basis, fitted, terms, [shares] * 3)
        return np.array([pair.terms for pair, _ in found]).ravel()

    return gaussian_target(ledger.guarantee, transcript.game(fit, [transcript.RATIO]))


def figures() -> AuditTarget:
    """The figures of a model, overall and by group, on the units that were held out."""
    mu = gaussian_mu(EPSILON, DELTA)
    ledger = Ledger.of([Charge("figures", mu)], epsilon=EPSILON, delta=DELTA, unit=_PERSON)
    linear = LinearModel(np.array([[-1.0], [1.0]]), np.zeros(1), np.zeros(1))
    model = AdditiveModel(("a",), (ColumnTerm(0, buckets=1),), linear, np.full(2, 0.5))

    def game(attack: str, is_regression: bool) -> Game:
        def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
            persons = _persons(has_canary)
            y = np.where(persons == _PERSONS - 1, _HUGE if is_regression else 0, persons % 2)
            found = paid_figures(
                RunningBudget(key, mu),
                model,
                sparse.csr_array(np.eye(2)[persons % 2]),
                y,
                Units(_PERSONS, persons),
                is_regression=is_regression,
                groups=0 * persons,
                group_names=["everyone"],
            )
            return np.array([score[2:] for score in found.scores], float)

        play = transcript.game(fit, [transcript.RATIO])
        return lambda key, has_canary: {attack: play(key, has_canary)[transcript.RATIO]}

    return gaussian_target(ledger.guarantee, game("scores", False), game("errors", True))


def _training_set(has_canary: bool, target: LabelSpec) -> TrainingTable:
    """A table whose canary has the wrong label for its cells, or in the neighbour a blank one."""
    persons = _persons(True)
    is_odd, wrong = persons % 2 == 1, -_HUGE if target.is_regression else 0
    table = pd.DataFrame(
        {
            "person": persons,
            "age": np.where(is_odd, 70.5, 20.5),
            "ward": np.where(is_odd, "east", "west"),
            "label": np.where(persons == _PERSONS - 1, wrong if has_canary else np.nan, is_odd),
        }
    )
    return TrainingTable.read(table, ColumnRoles(target, "person"), Dialect(), allows_blanks=True)


def _persons(has_canary: bool) -> np.ndarray:
    return np.append(_OTHERS, np.full(_CANARY_ROWS * has_canary, _PERSONS - 1))
