"""Draws a report's figures with Matplotlib. A curve maps each x to a value with its error bar."""

import base64
import functools
import io
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import blended_transform_factory

from dpshift.report.estimates import Estimate, interval_cell
from dpshift.studies.verdict.samples import Interval

Curve = Mapping[float, Estimate | Interval]

# Okabe and Ito's colours and Tol's wine, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255")
_MARKERS = "s^Dv<>pX"  # one more than the colours, so that the pairs take long to repeat
# Without dates, a report that is built again is the same.
_UNDATED: dict[str, Any] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None},
    "png": {},
}


class Plot:
    """A finished figure, which is drawn once for each format."""

    def __init__(self, figure: Figure) -> None:
        self._figure = figure
        self._files: dict[tuple[str, str], bytes] = {}

    def saved(self, kind: str, caveat: str = "") -> bytes:
        """The bytes of an "svg", "pdf" or "png" file, with `caveat` printed above the axes."""
        if (kind, caveat) not in self._files:
            file, axes = io.BytesIO(), self._figure.axes[0]
            if axes.get_title() != caveat or not self._files:
                axes.set_title(caveat, fontsize=9, color="#a04000")
                self._figure.set_layout_engine("constrained")
            # Publishers refuse the Type 3 fonts that are the default.
            with (
                mpl.rc_context({"svg.hashsalt": "dpshift", "pdf.fonttype": 42}),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables spell the name
                self._figure.savefig(file, format=kind, dpi=200, metadata=_UNDATED[kind])
            self._figure.set_layout_engine(None)  # laying out is most of the time
            self._files[kind, caveat] = file.getvalue()
        return self._files[kind, caveat]

    def data_uri(self, caveat: str = "") -> str:
        """The figure as an SVG that a page can embed."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.saved("svg", caveat)).decode()


@functools.cache
def _fonts() -> list[str]:
    """The usual font, then installed ones that cover more of the scripts in users' names."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    wide = (
        "Noto Sans CJK JP",
        "Arial Unicode MS",
        "Microsoft YaHei",
        "Malgun Gothic",
        "Nirmala UI",
    )
    return ["DejaVu Sans", *filter(installed.__contains__, wide)]


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 3.3), layout="constrained")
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
    return np.array([(x, e.mean, e.low, e.high) for x, e in curve.items()], float).reshape(-1, 4).T


def _draw(axes: Axes, label: str, curve: Curve, number: int | None, dashed: bool = False) -> None:
    (colour, marker), (x, mean, low, high) = _look(number), _points(curve)
    look: dict[str, Any] = (
        {"linestyle": "--", "linewidth": 1, "fillstyle": "none"} if dashed else {}
    )
    axes.plot(x, mean, marker=marker, markersize=4, color=colour, label=label, **look)
    axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)


def _finished(figure: Figure, legend_columns: int = 1) -> Plot:
    legend = figure.legend(
        loc="outside lower center", frameon=False, fontsize=9, ncols=legend_columns
    )
    for text in legend.get_texts():
        text.set_fontfamily(_fonts())
        text.set(
            text=textwrap.fill(text.get_text()[:150], 68 // legend_columns + 4), parse_math=False
        )
    lines = sum(text.get_text().count("\n") + 1 for text in legend.get_texts())
    figure.set_figheight(figure.get_figheight() + 0.19 * lines / legend_columns)
    return Plot(figure)


def against_severity(ylabel: str, erm: Curve, private: Mapping[str, Curve]) -> Plot:
    """A line for ERM and for each `private` method, by its label, over the shift's severity."""
    figure, axes = _axes("Shift severity", ylabel)
    if erm:
        _draw(axes, "ERM, not private", erm, None)
    for number, (label, curve) in enumerate(private.items()):
        _draw(axes, label, curve, number)
    severities = sorted({severity for curve in (erm, *private.values()) for severity in curve})
    axes.set_xticks(
        severities, [f"{severity:g}" if severity else "none" for severity in severities]
    )
    return _finished(figure)


def by_category(
    label: str, names: Mapping[int, str], erm: Curve, private: Mapping[str, Curve]
) -> Plot:
    """A row of points for each of the categories in `names`, which no line joins."""
    figure, axes = _axes(label, "")
    curves: list[tuple[str, Curve, int | None]] = [("ERM, not private", erm, None)] if erm else []
    curves += [(name, curve, number) for number, (name, curve) in enumerate(private.items())]
    figure.set_figheight(min(1.2 + len(names) * (0.15 + 0.06 * len(curves)), 40))
    for place, (name, curve, number) in enumerate(curves):
        (colour, marker), (y, mean, low, high) = _look(number), _points(curve)
        y += 0.6 * ((place + 0.5) / len(curves) - 0.5)
        bars = np.abs([mean - low, high - mean])
        axes.errorbar(mean, y, xerr=bars, fmt=marker, markersize=4, color=colour, label=name)
    shown = [textwrap.fill(name[:60], 22) for name in names.values()]
    axes.set_yticks(list(names), shown, parse_math=False, family=_fonts())
    axes.set_ylim(max(names) + 0.5, min(names) - 0.5)
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.grid(False)
    axes.xaxis.grid(alpha=0.25)
    return _finished(figure)


class ForestRow(NamedTuple):
    """One line of a forest plot. One that `is_part` is a single result under its method's."""

    label: str
    interval: Interval
    verdict: str
    is_part: bool = False


def forest(xlabel: str, rows: Sequence[ForestRow], margin: float) -> Plot:
    """Each row's interval under its label, over a band of the values that count as equal."""
    figure, axes = _axes(xlabel, "")
    lines = [textwrap.wrap(row.label[:120], 74) or [""] for row in rows]
    heights = [
        1.0 if row.is_part else 1.3 + 0.8 * len(own) for row, own in zip(rows, lines, strict=True)
    ]
    figure.set_figheight(min(0.85 + 0.2 * sum(heights), 40))
    axes.axvspan(-margin, margin, color="#e3e7ea", linewidth=0, label=f"Equal within {margin:g}")
    axes.axvline(0, color="grey", linewidth=0.8)
    text: dict[str, Any] = {"parse_math": False, "family": _fonts(), "va": "center", "size": 9}
    text["transform"] = axes.get_yaxis_transform()
    from_the_edge: dict[str, Any] = {
        "transform": blended_transform_factory(figure.transFigure, axes.transData)
    }
    for row, own, end in zip(rows, lines, np.cumsum(heights), strict=True):
        (mean, low, high), y = row.interval, end - 0.5
        colour = {"more robust": _COLOURS[0], "less robust": _COLOURS[1]}.get(row.verdict, "black")
        axes.plot([low, high], [y, y], color=colour, linewidth=1 if row.is_part else 2.2)
        axes.plot(
            mean, y, "o" if row.is_part else "D", color=colour, markersize=6 - 3 * row.is_part
        )
        axes.text(
            1.02, y, row.verdict, color=colour, weight=None if row.is_part else "bold", **text
        )
        if row.is_part:
            axes.text(-0.02, y, textwrap.shorten(row.label, 34), ha="right", **text)
        else:
            title = axes.text(
                0.01,
                y - 0.6 - 0.4 * len(own),
                "\n".join(own),
                weight="bold",
                **text | from_the_edge,
            )
            title.set(in_layout=False, bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
            axes.text(-0.02, y, interval_cell(row.interval, signed=True), ha="right", **text)
    axes.set_ylim(sum(heights) + 0.2, 0)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
    return _finished(figure)


def beside_checkpoints(
    xlabel: str,
    ylabel: str,
    curves: Mapping[str, np.ndarray],
    erm: np.ndarray,
    others: Mapping[str, np.ndarray],
) -> Plot:
    """Shifted against in-distribution scores. A method above ERM's lines is more robust than ERM.

    Args:
      xlabel: the in-distribution score's name.
      ylabel: the shifted score's name.
      curves: the points of each ERM run during training, by label.
      erm: the chosen ERM's final point.
      others: each other method's point, by label.
    """
    figure, axes = _axes(xlabel, ylabel)
    dashes = ("-", "--", ":", "-.")
    for number, (label, points) in enumerate(curves.items()):
        look: dict[str, Any] = {"linestyle": dashes[number % len(dashes)], "linewidth": 1}
        name = label if len(curves) <= len(dashes) else "" if number else "ERM's checkpoints"
        axes.plot(*points.T, marker=".", color="grey", label=name, **look)
    for number, (label, point) in enumerate({"ERM, not private": erm, **others}.items()):
        colour, marker = _look(number - 1 if number else None)
        axes.plot(*point, marker, color=colour, label=label)
    # The first checkpoints would squeeze all that matters into a corner.
    shown = np.array([erm, *others.values()])
    if len(shown := shown[np.isfinite(shown).all(axis=1)]):
        line = np.concatenate(list(curves.values()))
        line = line[np.isfinite(line).all(axis=1)]
        line = line[np.argsort(line[:, 0])]
        kept = np.concatenate(
            [shown, line[max(line[:, 0].searchsorted(shown[:, 0].min()) - 4, 0) :]]
        )
        low, high = kept.min(axis=0), kept.max(axis=0)
        margin = np.maximum((high - low) / 12, 0.002)
        (left, bottom), (right, top) = low - margin, high + margin
        axes.set(xlim=(left, right), ylim=(bottom, top))
    return _finished(figure)


def against_noise(xlabel: str, ylabel: str, curves: Mapping[str, Curve]) -> Plot:
    """Curves over sigma or epsilon, on a logarithmic axis. The first is drawn in black."""
    figure, axes = _axes(xlabel, ylabel)
    for number, (label, curve) in enumerate(curves.items()):
        _draw(axes, label, curve, number - 1 if number else None)
    axes.axhline(0, color="grey", linewidth=0.8)
    _log_ticks(axes, curves.values())
    return _finished(figure, 2)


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
) -> Plot:
    """Curves over epsilon, and a level line for each of up to two non-private `references`."""
    figure, axes = _axes("Epsilon", ylabel)
    for number, (label, curve) in enumerate(curves.items()):
        _draw(axes, label, curve, number)
    for (label, value), style in zip(references.items(), ("--", ":"), strict=False):
        axes.axhline(value, color="black", linestyle=style, linewidth=1, label=label)
    _log_ticks(axes, curves.values())
    return _finished(figure, 2)


def error_beside_rate(
    xlabel: str, methods: Mapping[str, tuple[Curve, Curve]], rate: Mapping[float, float]
) -> Plot:
    """Each method's (test, training) error, beside the `rate` that theory predicts."""
    figure, axes = _axes(xlabel, "Error")
    for number, (label, (test, train)) in enumerate(methods.items()):
        _draw(axes, f"{label}, test", test, number)
        _draw(axes, f"{label}, training", train, number, dashed=True)
    label = "Stated rate, no constants or logs"
    axes.plot(list(rate), list(rate.values()), "k.:", linewidth=1, label=label)
    axes.set_ylim(0, 1.03 if max(rate.values()) > 0.55 else 0.55)
    _log_ticks(axes, [rate])
    return _finished(figure, 2)


def margin_against_outliers(pairs: Mapping[str, tuple[Curve, Curve]]) -> Plot:
    """The margin as outliers are removed. Each pair is (true labels, shuffled labels)."""
    figure, axes = _axes("Outliers removed", "Margin on the kept rows")
    for number, (label, (true, _)) in enumerate(pairs.items()):
        _draw(axes, label, true, number)
    for number, (_, shuffled) in enumerate(pairs.values()):
        _draw(axes, "with shuffled labels", shuffled, number, dashed=True)
    return _finished(figure, 2)
