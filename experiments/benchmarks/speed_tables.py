"""The benchmark's cells as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax_contenders import PLAIN
from step_cells import OURS

Cells = Sequence[tuple[tuple[Any, ...], Any]]
_FIELDS = {
    "step_ms": "Milliseconds a step",
    "epoch_s": "Seconds an epoch of 50,000 rows",
    "compile_s": "Seconds of compilation",
    "peak_mb": "Peak megabytes",
}


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.05 else "0"


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _ratios(rows: list[dict[str, Any]]) -> list[Any]:
    ran = {row["contender"]: row for row in rows if "failed" not in row}
    ours = ran[OURS]

    def fastest(*starts: str) -> dict[str, Any]:
        found = [row for name, row in ran.items() if name.startswith(starts)]
        return min(found, key=lambda row: row["step_ms"], default={})

    def ratio(top: dict[str, Any], bottom: dict[str, Any], field: str = "step_ms") -> str:
        return f"{top[field] / bottom[field]:.2f}" if top and bottom else "not run"

    peer, plain = fastest("vmap", "jax_privacy", "Opacus"), fastest(PLAIN)
    return [
        f"{ratio(peer, ours)} ({peer.get('contender')})",
        ratio(fastest("Opacus"), ours),
        ratio(fastest("jax_privacy"), ours),
        ratio(ours, plain),
        ratio(ours, plain, "peak_mb"),
        f"{max(row['error'] for name, row in ran.items() if not name.startswith(OURS)):.0e}",
    ]


def _steps(cells: Cells) -> Iterator[str]:
    ratios = ("Times as fast as the best peer", "As Opacus", "As jax_privacy")
    against = ("Time over non-private", "Memory over non-private", "Gradients agree to")
    header = ("Model", "Batch", *ratios, *against)
    yield _table(header, [(*name, *_ratios(rows)) for name, rows in cells])
    names = list(dict.fromkeys(row["contender"] for _, rows in cells for row in rows))

    def line(rows: list[dict[str, Any]], field: str) -> list[Any]:
        found = {row["contender"]: row.get(field, "fails") for row in rows}
        return [found.get(name, "not run") for name in names]

    for field, title in _FIELDS.items():
        lines = [(f"{model}, {batch}", *line(rows, field)) for (model, batch), rows in cells]
        yield _table((title, *names), lines)
    for (model, batch), rows in cells:
        for row in rows:
            if "failed" in row:
                yield f"{row['contender']} fails on {model} at batch {batch}: {row['failed']}"


def _stacks(cells: Cells) -> Iterator[str]:
    def line(seconds: dict[str, float]) -> list[Any]:
        ours = seconds["stacked"]
        return [ours, *(f"{seconds[way] / ours:.1f}" for way in ("train", "step"))]

    columns = ("Times as fast as `train`", "As a `PrivateStep` loop")
    yield _table(
        ("Rows", "Features", "Classes", "Batch", "Seconds", *columns, "With compiling", *columns),
        [(*task, *line(cell["warm_s"]), *line(cell["first_s"])) for task, cell in cells],
    )


def _small(cells: Cells) -> Iterator[str]:
    def line(width: int, rates: dict[str, float]) -> list[Any]:
        theirs = max(rate for name, rate in rates.items() if name != OURS)
        return [width, rates[OURS], theirs, f"{rates[OURS] / theirs:.2f}"]

    header = ("CIFAR-10 CNN, batch", "Runs in a stack", "Examples a second", "Opacus's", "Ratio")
    yield _table(header, [(*batch, *line(**cell)) for batch, cell in cells])


def _memory(cells: Cells) -> Iterator[str]:
    for (model,), peaks in cells:
        yield _table((f"{model}, batch", *peaks), [("Peak megabytes", *peaks.values())])


def _grid(cells: Cells) -> Iterator[str]:
    for _, cell in cells:
        rates, hours = cell["rates"], cell["hours"]
        yield (
            f"The CIFAR-10 grid: {cell['runs']:,} runs and {cell['examples']:.3g} examples; "
            f"scoring takes {cell['scoring_share']:.0%} of its time. The hours leave out "
            "compiling, and that stacks are narrower when many devices share the runs."
        )
        yield _table(("Batch", *rates), [("Examples a second", *rates.values())])
        yield _table(("Devices like this one", *hours), [("Hours", *hours.values())])


def tables(cells: Cells) -> Iterator[str]:
    parts = {"steps": _steps, "stacks": _stacks, "small": _small, "memory": _memory, "grid": _grid}
    for part, render in parts.items():
        if own := [(name[1:], cell) for name, cell in cells if name[0] == part]:
            yield from render(own)
