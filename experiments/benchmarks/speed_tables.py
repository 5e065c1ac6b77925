"""The benchmark's cells as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dpshift import hardware
from jax_contenders import PLAIN
from step_cells import OURS, OURS_BFLOAT16, OURS_SEEDED, PLAIN_BFLOAT16

Cells = Sequence[tuple[tuple[Any, ...], Any]]
_MISSING = "not measured"
_FIELDS = {
    "step_ms": "Milliseconds a step",
    "compile_s": "Seconds of compilation",
    "peak_mb": "Peak megabytes",
}


def _text(value: Any) -> str:
    if value is None:
        return _MISSING
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.05 else "0"


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _ratios(rows: list[dict[str, Any]]) -> list[Any]:
    ran = {row["contender"]: row for row in rows if "failed" not in row}
    ours = ran.get(OURS, {})

    def fastest(*starts: str) -> dict[str, Any]:
        found = [row for name, row in ran.items() if name.startswith(starts)]
        return min(found, key=lambda row: row["step_ms"], default={})

    def ratio(top: dict[str, Any], bottom: dict[str, Any], field: str = "step_ms") -> str:
        return (
            f"{top[field] / bottom[field]:.2f}"
            if top.get(field) and bottom.get(field)
            else _MISSING
        )

    peer, plain = fastest("vmap", "jax_privacy", "Opacus"), fastest(PLAIN)
    errors = [row["error"] for name, row in ran.items() if not name.startswith(OURS)]
    return [
        f"{ratio(peer, ours)} ({peer['contender']})" if peer else _MISSING,
        ratio(fastest("Opacus"), ours),
        ratio(fastest("jax_privacy"), ours),
        ratio(ours, plain),
        ratio(ours, plain, "peak_mb"),
        f"{max(errors):.0e}" if peer else _MISSING,
        ratio(ours, fastest(OURS_SEEDED)),
        *[ratio(fastest(OURS_BFLOAT16), fastest(PLAIN_BFLOAT16))] * (not hardware.is_cpu()),
    ]


def _steps(cells: Cells) -> Iterator[str]:
    ratios = ("Times as fast as the best peer", "As Opacus", "As jax_privacy")
    against = ("Time over non-private", "Memory over non-private", "Gradients agree to")
    half = ["Time over non-private, bfloat16"] * (not hardware.is_cpu())
    header = ("Model", "Batch", *ratios, *against, "Secret key over seeded", *half)
    yield _table(header, [(*name, *_ratios(rows)) for name, rows in cells])
    names = list(dict.fromkeys(row["contender"] for _, rows in cells for row in rows))

    def line(rows: list[dict[str, Any]], field: str) -> list[Any]:
        found = {row["contender"]: row.get(field, "fails") for row in rows}
        return [found.get(name, _MISSING) for name in names]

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


def _compiling(cells: Cells) -> Iterator[str]:
    header = ("Seconds of compilation", "`jax.grad`", "`clipped_grad_sum`", "Ratio")
    yield _table(header, [(*name, *cell, f"{cell[1] / cell[0]:.1f}") for name, cell in cells])


def _sampling(cells: Cells) -> Iterator[str]:
    header = ("Rows", *(f"{rows:,}" for (rows,), _ in cells))
    yield _table(header, [("Milliseconds for 400 steps of 256", *(1e3 * s for _, s in cells))])


def _checks(cells: Cells) -> Iterator[str]:
    for _, found in cells:
        lines = [(name, f"{value:.7g}", f"{most:.7g}") for name, value, most in found]
        yield _table(("Check", "Found", "At most"), lines)


def tables(cells: Cells) -> Iterator[str]:
    """A cell that was not run is None."""
    for render in (_checks, _steps, _compiling, _sampling, _stacks, _small, _memory, _grid):
        own = [(name, cell) for name, cell in cells if f"_{name[0]}" == render.__name__]
        if ran := [(name[1:], cell or []) for name, cell in own if cell or render is _steps]:
            yield from render(ran)
        if render is not _steps:
            yield from (f"{' '.join(map(str, name))}: {_MISSING}" for name, cell in own if not cell)
