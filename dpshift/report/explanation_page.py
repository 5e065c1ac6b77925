"""Draws an explanation as one HTML file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker

from dpshift.margin.additive.effects import TermEffects
from dpshift.report import templates
from dpshift.storage import files

_MARK = b'<meta name="generator" content="dpshift explain">'
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555e66")
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 440, 8, 168  # of a curve's frame
_MOST_ENTRIES, _MOST_TERMS = 24, 300


class _Curve(NamedTuple):
    """Lines and ticks in the picture's coordinates. `stripes` show where the units lie."""

    lines: list[tuple[str, str]]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    stripes: list[tuple[float, float, float]]


class _Card(NamedTuple):
    """One term: the scores that are drawn, its curve, and the entries that are listed."""

    term: TermEffects
    scores: list[int]
    curve: _Curve | None
    entries: list[int]
    unlisted: int
    grid: list[tuple[str, list[float]]]


def write(path: Path, explanation: Any, reasons: Any) -> None:
    """Writes the page of an `Explanation`, and of the `Reasons` of one row if there are any."""
    files.require_parent(path)
    files.refuse_foreign(path, _MARK)
    terms = explanation.terms[:_MOST_TERMS]
    # One scale for all, so that a weak column looks weak.
    reach = max(np.abs(t.effects[_drawn(t)]).max(initial=1e-12) for t in terms)
    page = templates.environment().get_template("explanation.html.jinja")
    content = page.render(
        explanation=explanation,
        importances=list(explanation.importances[:_MOST_TERMS].items()),
        cards=[_card(term, reach) for term in terms],
        reasons=reasons,
        reach=reach,
        colours=_COLOURS,
        frame=(_LEFT, _RIGHT, _TOP, _BOTTOM),
    )
    files.write_text(path, content)


def _drawn(term: TermEffects) -> np.ndarray:
    """Marks the entries to show: not a curve's ends, where it has hardly any units."""
    is_common = term.shares[len(term.knots) :] >= (0.002 if term.sides else 0)
    return np.append(term.is_inside, is_common)


def _card(term: TermEffects, reach: float) -> _Card:
    scores = np.argsort(-term.variance, kind="stable")[: len(_COLOURS)].tolist()
    if term.sides:
        (_, first), (_, second) = term.sides
        shares = term.shares.reshape(len(first), len(second))
        rows, columns = (np.flatnonzero(shares.sum(axis) > 0.01).tolist() for axis in (1, 0))
        effects = term.effects[:, scores[0]].reshape(shares.shape)
        grid = [(first[row], effects[row, columns].tolist()) for row in rows]
        return _Card(term, scores[:1], None, columns, 0, grid)
    named = np.arange(len(term.knots), len(term.labels))
    weight = np.abs(term.effects[named]).max(axis=1) * np.sqrt(term.shares[named])
    entries = np.sort(named[np.argsort(-weight, kind="stable")[:_MOST_ENTRIES]]).tolist()
    if not term.title.endswith("(weekday)"):
        entries.sort(key=lambda entry: -term.effects[entry, scores[0]])
    curve = _curve(term, scores, reach) if len(term.knots) else None
    return _Card(term, scores, curve, entries, len(named) - len(entries), [])


def _curve(term: TermEffects, scores: list[int], reach: float) -> _Curve:
    drawn = np.flatnonzero(_drawn(term)[: len(term.knots)])
    xs = np.interp(term.knots[drawn], term.knots[drawn[[0, -1]]], [_LEFT, _RIGHT])

    def height(effects: Any) -> Any:
        return np.interp(effects, [-reach, reach], [_BOTTOM, _TOP]).round(1)

    lines = [
        (colour, " ".join(map("{:.1f},{}".format, xs, height(term.effects[drawn, score]))))
        for colour, score in zip(_COLOURS, scores, strict=False)
    ]
    across: list[tuple[float, str]] = []
    for x, label in zip(xs.round(1).tolist(), (term.labels[i] for i in drawn), strict=True):
        room = 7 * len(label) + 14
        if x == _RIGHT or not across or min(x - across[-1][0], _RIGHT - x) > room:
            across.append((x, label))
    ticks = np.asarray(ticker.MaxNLocator(6, symmetric=True).tick_values(-reach, reach))
    up = [(height(tick), f"{tick + 0.0:.6g}") for tick in ticks[np.abs(ticks) <= reach]]
    edges = np.concatenate([[_LEFT], (xs[1:] + xs[:-1]) / 2, [_RIGHT]])
    density = term.shares[drawn] / np.maximum(np.diff(edges), 2)
    shades = np.sqrt(density / max(density.max(), 1e-300)).round(2)
    stripes = list(zip(edges[:-1].round(1), np.diff(edges).round(1), shades, strict=True))
    return _Curve(lines, across, up, stripes)
