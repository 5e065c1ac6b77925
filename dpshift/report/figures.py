"""Figures, as SVG that a page can embed."""

import base64
import io
from collections.abc import Mapping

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


def _draw(axes: Axes, label: str, curve: Curve, number: int | None) -> None:
    """`number` picks a private method's look; None is the black of a non-private one."""
    colour = "black" if number is None else _COLOURS[number % len(_COLOURS)]
    marker = "o" if number is None else _MARKERS[number % len(_MARKERS)]
    x = list(curve)
    mean, std = (np.array([e[i] for e in curve.values()], float) for i in (0, 1))
    axes.plot(x, mean, marker=marker, markersize=4, color=colour, label=label)
    axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.12, linewidth=0)


def _data_uri(figure: Figure) -> str:
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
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


def against_epsilon(curve: Curve, references: Mapping[str, float]) -> str:
    figure, axes = _axes("Epsilon", "Test accuracy")
    _draw(axes, "Adaptive margin", curve, 0)
    for (label, value), style in zip(references.items(), ("--", ":"), strict=False):
        axes.axhline(value, color="black", linestyle=style, linewidth=1, label=label)
    axes.set_xscale("log")
    axes.set_xticks(list(curve), [f"{epsilon:g}" for epsilon in curve])
    axes.minorticks_off()
    return _data_uri(figure)
