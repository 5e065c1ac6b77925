"""Figures, as SVG that a page can embed."""

import base64
import io
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpshift.report.tables import Estimate

Curve = Mapping[float, Estimate]

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "s^Dv<>p"


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 4.0), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return figure, axes


def _look(number: int | None) -> tuple[str, str]:
    """A private method's colour and marker; None gives the black of a non-private one."""
    if number is None:
        return "black", "o"
    return _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]


def _points(curve: Curve) -> np.ndarray:
    return np.array([(x, e.mean, e.std) for x, e in curve.items()], float).reshape(-1, 3).T


def _draw(axes: Axes, label: str, curve: Curve, number: int | None, dashed: bool = False) -> None:
    (colour, marker), (x, mean, std) = _look(number), _points(curve)
    look: dict[str, Any] = (
        {"linestyle": "--", "linewidth": 1, "fillstyle": "none"} if dashed else {}
    )
    axes.plot(x, mean, marker=marker, markersize=4, color=colour, label=label, **look)
    axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.12, linewidth=0)


def _data_uri(figure: Figure, legend_columns: int = 1) -> str:
    figure.legend(loc="outside lower center", frameon=False, fontsize=9, ncols=legend_columns)
    svg = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "dpshift"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def against_severity(ylabel: str, erm: Curve, private: Mapping[str, Curve]) -> str:
    figure, axes = _axes("Shift severity", ylabel)
    if erm:
        _draw(axes, "ERM, not private", erm, None)
    for number, (label, curve) in enumerate(private.items()):
        _draw(axes, label, curve, number)
    severities = sorted({severity for curve in (erm, *private.values()) for severity in curve})
    axes.set_xticks(
        severities, [f"{severity:g}" if severity else "none" for severity in severities]
    )
    return _data_uri(figure)


def by_category(
    label: str, names: Mapping[int, str], erm: Curve, private: Mapping[str, Curve]
) -> str:
    """A row of points for each category. They have no order, so no line joins them."""
    figure, axes = _axes(label, "")
    curves: list[tuple[str, Curve, int | None]] = [("ERM, not private", erm, None)] if erm else []
    curves += [(name, curve, number) for number, (name, curve) in enumerate(private.items())]
    figure.set_figheight(min(1.8 + len(names) * (0.2 + 0.08 * len(curves)) + 0.1 * len(curves), 40))
    for place, (name, curve, number) in enumerate(curves):
        (colour, marker), (y, mean, std) = _look(number), _points(curve)
        y += 0.6 * ((place + 0.5) / len(curves) - 0.5)
        axes.errorbar(mean, y, xerr=std, fmt=marker, markersize=4, color=colour, label=name)
    shown = [textwrap.fill(name[:60], 22) for name in names.values()]
    axes.set_yticks(list(names), shown, parse_math=False)
    axes.set_ylim(max(names) + 0.5, min(names) - 0.5)
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.grid(False)
    axes.xaxis.grid(alpha=0.25)
    return _data_uri(figure)


def _log_ticks(axes: Axes, curves: Iterable[Mapping[float, Any]]) -> None:
    """A tick at each measured value, on a scale that is linear from 0 to the least above it."""
    values = sorted({value for curve in curves for value in curve})
    if 0 in values:
        least = min(filter(None, values), default=1)
        axes.set_xscale("symlog", linthresh=least, linscale=0.5)
        axes.set_xlim(-least / 5, 1.2 * max(values[-1], least))
    else:
        axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.minorticks_off()


def against_epsilon(
    ylabel: str, curves: Mapping[str, Curve], references: Mapping[str, float]
) -> str:
    figure, axes = _axes("Epsilon", ylabel)
    for number, (label, curve) in enumerate(curves.items()):
        _draw(axes, label, curve, number)
    for (label, value), style in zip(references.items(), ("--", ":"), strict=False):
        axes.axhline(value, color="black", linestyle=style, linewidth=1, label=label)
    _log_ticks(axes, curves.values())
    return _data_uri(figure, 2)


def error_beside_rate(
    xlabel: str, methods: Mapping[str, tuple[Curve, Curve]], rate: Mapping[float, float]
) -> str:
    """`methods` holds each one's test and training error."""
    figure, axes = _axes(xlabel, "Error")
    for number, (label, (test, train)) in enumerate(methods.items()):
        _draw(axes, f"{label}, test", test, number)
        _draw(axes, f"{label}, training", train, number, dashed=True)
    label = "Stated rate, no constants or logs"
    axes.plot(list(rate), list(rate.values()), "k.:", linewidth=1, label=label)
    axes.set_ylim(0, 1.03 if max(rate.values()) > 0.55 else 0.55)
    _log_ticks(axes, [rate])
    return _data_uri(figure, 2)


def margin_against_outliers(pairs: Mapping[str, tuple[Curve, Curve]]) -> str:
    """`pairs` holds each one's margins with true labels and with shuffled ones."""
    figure, axes = _axes("Outliers removed", "Margin on the kept rows")
    for number, (label, (true, _)) in enumerate(pairs.items()):
        _draw(axes, label, true, number)
    for number, (_, shuffled) in enumerate(pairs.values()):
        _draw(axes, "with shuffled labels", shuffled, number, dashed=True)
    return _data_uri(figure, 2)
