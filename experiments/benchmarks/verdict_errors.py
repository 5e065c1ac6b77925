"""The error rates and the power of a study's primary verdict, on data whose truth is known.

    python experiments/benchmarks/verdict_errors.py --out verdicts.jsonl [--part 0/2] [--power]

Each study is `run_study` at its defaults, on new Gaussian data. Its truth is the lead over the best
ERM run on endless test rows: the same settings are trained with 16 other seeds, and a linear
model's scores on Gaussian classes have a closed form. Finished studies are kept in `--out`, so the
command goes on where it stopped, and several parts can share that file.
"""

import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from absl import app, flags
from scipy import optimize, special

import dpshift
from dpshift.cli import compile_cache
from dpshift.studies import plan
from dpshift.studies.shift.run import ShiftRun
from dpshift.training import loop

_OUT = flags.DEFINE_string("out", None, "the file of finished studies", required=True)
_PART = flags.DEFINE_string("part", "0/1", "K/N makes every Nth study, from the Kth")
_POWER = flags.DEFINE_bool("power", False, "also run other sizes of test set")
_TRAINING_ROWS, _TEST_ROWS, _OTHER_SEEDS = 5000, 3000, range(1000, 1016)
_SCORES = ("accuracy", "auc", "worst_group_accuracy")

# Three fragile features, four sturdy ones, and five faint ones that are learnt late.
_FRAGILE, _FAINT = np.arange(12) < 3, np.arange(12) >= 7
_SPREAD = np.where(_FAINT, 0.2, 1.0)
_SIGNAL = _SPREAD * np.where(_FRAGILE, 0.22, np.where(_FAINT, 0.27, 0.4))
# The learning rates at each target epsilon, which is -1 without noise.
Settings = dict[float, list[float]]


class World(NamedTuple):
    """A row of class y = ±1 is y * signal + offset + spread * noise."""

    signal: np.ndarray = _SIGNAL
    spread: np.ndarray = _SPREAD
    offset: np.ndarray = 0 * _SPREAD

    def split(self, seed: Sequence[int], rows: int) -> dpshift.Split:
        """Its four groups are the classes crossed with a coin, so that two tie for the worst."""
        rng = np.random.default_rng(seed)
        y, coin = rng.integers(2, size=(2, rows))
        x = (2 * y[:, None] - 1) * self.signal + self.spread * rng.normal(size=(rows, len(_SPREAD)))
        return dpshift.Split((x + self.offset).astype("float32"), y, 2 * y + coin)

    def scores(self, models: np.ndarray, score: str) -> np.ndarray:
        """The score on endless rows of linear models, whose last axis is weights and intercept."""
        weights = models[..., :-1]
        length = np.linalg.norm(weights * self.spread, axis=-1)
        margin = weights @ self.signal / length
        if score == "auc":
            return special.ndtr(np.sqrt(2) * margin)
        bias = (weights @ self.offset + models[..., -1]) / length
        by_class = special.ndtr([margin + bias, margin - bias])
        return by_class.mean(axis=0) if score == "accuracy" else by_class.min(axis=0)


# From a strength to the shifted worlds. Several worlds corrupt the home set's own rows.
_SHIFTS: dict[str, Callable[[float], list[World]]] = {
    "none": lambda _: [World()],
    "all noisier": lambda _: [World(spread=1.4 * _SPREAD)],
    "fade": lambda k: [World(signal=_SIGNAL * (1 - k * _FRAGILE))],
    "offset": lambda k: [World(offset=k * _FRAGILE)],
    "corruptions": lambda k: [World(spread=_SPREAD * (1 + k * s * _FRAGILE)) for s in (1, 2, 3)],
    "steep": lambda k: [World(signal=_SIGNAL * (2 * _FAINT + (2 - k) * _FRAGILE))],
}


class Blind(nn.Module):
    """Logistic regression that cannot see the fragile features."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01))(x * ~_FRAGILE)


_METHODS: dict[str, dict[str, Any]] = {
    "sl": {},
    "reweighting": {},
    "erm_again": {"erm_again": {"like": "erm"}},
    "blind": {"blind": {"like": "sl", "model": Blind}},
}


class Case(NamedTuple):
    """One study: a method beside ERM, under a shift at which it should lead by `points`."""

    method: str
    shift: str
    points: int
    number: int
    test_rows: int = _TEST_ROWS


def _cases() -> Iterator[Case]:
    counts = {("sl", "none", 0): 40, ("reweighting", "none", 0): 20}
    counts |= {("sl", "all noisier", 0): 20, ("erm_again", "offset", 0): 20}
    for shift, small, large in (
        ("fade", 20, 8),
        ("offset", 20, 8),
        ("corruptions", 20, 7),
        ("steep", 10, 7),
    ):
        counts |= {("blind", shift, 3): small, ("blind", shift, 10): large}
    for number in range(max(counts.values())):
        yield from (Case(*kind, number) for kind, count in counts.items() if number < count)
    sizes = ((400, 3), (400, 10), (1000, 3), (1000, 10), (10_000, 3)) if _POWER.value else ()
    for number in range(10):
        for rows, points in sizes:
            yield from (Case("blind", shift, points, number, rows) for shift in ("fade", "offset"))


def _study(case: Case, worlds: Sequence[World]) -> tuple[dict[str, Any], dpshift.Dataset]:
    seed = list(repr(tuple(case)).encode())
    own_rows = 1 if len(worlds) > 1 else 2
    shifted = [
        dpshift.ShiftedSet(
            f"shift {n}",
            n,
            functools.cache(functools.partial(world.split, [*seed, own_rows], case.test_rows)),
            origin="natural",
        )
        for n, world in enumerate(worlds, start=1)
    ]
    train, test = (
        World().split([*seed, 0], _TRAINING_ROWS),
        World().split([*seed, 1], case.test_rows),
    )
    dataset = dpshift.Dataset(
        "gaussian", train, test, ("no", "yes"), shifted=shifted, group_names=tuple("abcd")
    )
    return {"study": "covariate", "methods": ("erm", case.method)} | _METHODS[case.method], dataset


class Reference:
    """The same runs as a study's, with other seeds. Each is trained when it is first wanted."""

    def __init__(self, config: dict[str, Any], dataset: dpshift.Dataset) -> None:
        self._method = config["methods"][1]
        self._runs = plan.prepare(config | {"seeds": _OTHER_SEEDS}, None, dataset).runs
        self._models = functools.cache(self._train)

    def _train(self, *wanted: Any) -> np.ndarray:
        """The linear models of a method, epsilon and learning rate, as (point, seed, weight)."""
        alike: list[ShiftRun] = [
            run.source
            for run in self._runs
            if (run.key.method, run.key.target_epsilon, run.key.learning_rate) == wanted
        ]
        first, found, stacked = alike[0], [], [run.stacked for run in alike]
        for _, trained in loop.run(first.problem(), first.optimizer, stacked):
            along = [trained.checkpoints.get(step) for step in first.checkpoint_steps[1:]]
            found.append([_linear(one or trained.variables, wanted[0]) for one in (*along, None)])
        return np.stack(found, axis=1)

    def leads(self, erm: Settings, own: Settings, worlds: Sequence[World], score: str) -> Any:
        """The lead over the best and over the worst ERM model of equal home score."""

        def place(models: np.ndarray) -> np.ndarray:
            home = World().scores(models, score.removeprefix("worst_group_"))
            away = np.mean([world.scores(models, score) for world in worlds], axis=0)
            return np.stack([home, away]).mean(axis=-1)

        curves, leads = [place(self._models("erm", -1, rate)) for rate in erm[-1]], []
        for level, (rate,) in own.items():
            x, y = place(self._models(self._method, level, rate)[-1])
            met = []
            for home, away in curves:
                at = np.flatnonzero((home[:-1] > x) != (home[1:] > x))
                met += list(away[at] + np.diff(away)[at] * (x - home[at]) / np.diff(home)[at])
            if not met:  # just past ERM's best, whose gap between its two scores then goes on
                home, away = np.concatenate(curves, axis=1)
                met = [(away + x - home)[np.abs(home - x).argmin()]]
            leads.append((y - max(met), y - min(met)))
        return np.mean(leads, axis=0)


def _rates(table: pd.DataFrame, method: str) -> Settings:
    runs = table[table.method == method]
    by_level = runs.groupby(runs.target_epsilon.fillna(-1)).learning_rate.unique()
    return {level: list(rates) for level, rates in by_level.items()}


def _linear(variables: Any, method: str) -> np.ndarray:
    bias, kernel = map(np.asarray, jax.tree.leaves(variables["params"]))
    seen = ~_FRAGILE if method == "blind" else 1
    return np.r_[(kernel[:, 1] - kernel[:, 0]) * seen, bias[1] - bias[0]]


def _strength(case: Case, reference: Reference) -> float:
    """That of the shift at which the blind method leads by `case.points`, at usual settings."""
    usual = ({-1.0: [0.003, 0.03, 0.3]}, {epsilon: [0.1] for epsilon in (1.0, 3.0, 8.0)})

    def shortfall(strength: float) -> float:
        worlds = _SHIFTS[case.shift](strength)
        return reference.leads(*usual, worlds, "accuracy")[0] - case.points / 100

    if not case.points:
        return 1.0
    return optimize.brentq(shortfall, 0, 6) if shortfall(0) < 0 else 0.0


def _measure(case: Case) -> dict[str, Any]:
    reference = Reference(*_study(case, [World()]))
    worlds = _SHIFTS[case.shift](_strength(case, reference))
    (config, dataset), start = _study(case, worlds), time.monotonic()
    results = dpshift.run_study(config, dataset=dataset)
    found: dict[str, Any] = {"case": case, "seconds": time.monotonic() - start, "scores": {}}
    is_main = case.test_rows == _TEST_ROWS
    for score in _SCORES if is_main else _SCORES[:1]:
        judged = results.judged(score)
        (row,) = dpshift.verdicts(judged, primary=True).to_dict("records")
        kept = ("verdict", "effective", "effective_low", "effective_high", "seeds")
        found["scores"][score] = {name: row[name] for name in kept}
        if is_main:
            settings = _rates(results.table, "erm"), _rates(judged.validated, case.method)
            least, most = reference.leads(*settings, worlds, score)
            found["scores"][score] |= {"truth": least, "most": most}
    return found


def _tables(lines: Sequence[dict[str, Any]]) -> Iterator[pd.DataFrame]:
    rows = pd.DataFrame(
        Case(*line["case"])._asdict() | {"score": score} | found
        for line in lines
        for score, found in line["scores"].items()
    )
    more, less = (rows.verdict == f"{word} robust" for word in ("more", "less"))
    # With no shift the truth is 0, but for rounding.
    low, high = rows.effective_low - 1e-9, rows.effective_high + 1e-9
    rows = rows.assign(
        studies=1,
        more=more,
        less=less,
        equal=rows.verdict == "equal",
        wrong=(more & (rows.truth <= 1e-9)) | (less & (rows.most >= -1e-9)),
        covered=(low <= rows.truth) & (rows.truth <= high),
        half_width=50 * (high - low),
        true_points=100 * rows.truth,
    )
    ways = dict.fromkeys(("studies", "more", "less", "equal", "wrong", "covered"), "sum")
    ways |= dict.fromkeys(("true_points", "half_width", "seeds"), "mean")
    main = rows[rows.test_rows == _TEST_ROWS]
    yield main[main.score == "accuracy"].groupby(["points", "method", "shift"]).agg(ways)
    yield main.groupby(["score", "points"]).agg(ways)
    gentle = rows[(rows.score == "accuracy") & rows["shift"].isin(["fade", "offset"])]
    sized = gentle[gentle.points > 0].groupby(["points", "test_rows"]).agg(ways)
    yield sized[["studies", "more", "half_width", "seeds"]]


def main(_: list[str]) -> None:
    """Runs the studies that `--out` lacks, and prints the counts of all that it holds."""
    compile_cache.enable()
    out, (part, parts) = Path(_OUT.value), map(int, _PART.value.split("/"))

    def stored() -> list[dict[str, Any]]:
        return list(map(json.loads, out.read_text().splitlines())) if out.is_file() else []

    for case in list(_cases())[part::parts]:
        if list(case) not in [line["case"] for line in stored()]:
            line = json.dumps(_measure(case))
            with out.open("a") as file:
                file.write(line + "\n")
    for table in _tables(stored()):
        print(table.round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    app.run(main)
