"""Test accuracy of `release_model` with no settings, beside DP-SGD tuned for free on the test rows.

The tuning starts from the defaults, pays for neither the probe nor its own trials, and moves one
setting at a time for as long as the test accuracy rises. Its best score has the luck of many
trials, so the winning settings are also run afresh. Finished runs are kept in `--out`.
Datasets are looked for in `$DPSHIFT_DATA`.
"""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from absl import app, flags

import dpshift
from dpshift.models import GreyCNN, LogisticRegression


class Task(NamedTuple):
    dataset: str
    model: Callable[[int], nn.Module]
    rows: int | None  # a random subset of the training rows
    trial_runs: int  # averaged for each setting that the tuning tries
    final_runs: int


def mlp(classes: int) -> nn.Module:
    return nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(classes)])


# The defaults were chosen on the first three, and never on the others.
TASKS = {
    "digits": Task("digits", LogisticRegression, None, 5, 10),
    "adult": Task("adult", LogisticRegression, None, 2, 3),
    "fashion": Task("fashion_mnist", GreyCNN, 5000, 1, 3),
    "census": Task("census", mlp, None, 2, 3),
    "films": Task("imdb_edited", LogisticRegression, None, 5, 10),
    "cifar10": Task("cifar10", GreyCNN, 5000, 1, 3),
}
_TASKS = flags.DEFINE_list("tasks", list(TASKS), "which to run")
_EPSILONS = flags.DEFINE_list("epsilons", ["1", "8"], "the budgets")
_OUT = flags.DEFINE_string("out", "untuned_release.json", "the scores of finished runs")

Setting = dict[str, float]
# What one move multiplies. The rate follows the others, so that a run's noise stays about the same.
_MOVES: tuple[Setting, ...] = (
    {"learning_rate": 2},
    {"clip_norm": 3, "learning_rate": 1 / 3},
    {"batch_size": 2, "learning_rate": 2},
    {"epochs": 2, "learning_rate": 1 / 2},
)
_MOST_EPOCHS = 160


@functools.lru_cache(maxsize=1)
def loaded(task: Task) -> tuple[nn.Module, tuple[Any, Any], dpshift.Split]:
    dataset = dpshift.load_dataset(task.dataset)
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset.train))[: task.rows])
    train = dataset.train.x[rows], dataset.train.y[rows]
    return task.model(int(dataset.train.y.max()) + 1), train, dataset.test


def run(name: str, epsilon: float, setting: Setting, number: int) -> tuple[float, Setting]:
    """The test accuracy in percent of one release, and the settings that it used."""
    out, key = Path(_OUT.value), json.dumps([name, epsilon, setting, number], sort_keys=True)
    done = json.loads(out.read_text()) if out.exists() else {}
    if key not in done:
        model, train, test = loaded(TASKS[name])
        given: dict[str, Any] = setting
        released = dpshift.release_model(model, train, epsilon=epsilon, **given)
        ((plan, rate),) = released.account.candidates
        epochs = round(plan.steps * plan.sampling_rate)
        used = {"clip_norm": plan.clip_norm, "batch_size": plan.batch_size, "epochs": epochs}
        accuracy = 100 * float(np.mean(released.predict(test.x) == test.y))
        done[key] = accuracy, used | {"learning_rate": rate}
        out.write_text(json.dumps(done))
    return done[key]


def cell(name: str, epsilon: float) -> tuple[float, float, float]:
    """The mean accuracy untuned, tuned and run afresh, and tuned as the tuning saw it."""
    task = TASKS[name]

    def mean(setting: Setting, first: int, count: int) -> float:
        return float(np.mean([run(name, epsilon, setting, first + n)[0] for n in range(count)]))

    untuned, best = mean({}, 0, task.final_runs), run(name, epsilon, {}, 0)[1]
    seen, count = mean(best, 0, task.trial_runs), len(loaded(task)[1][1])
    for move in _MOVES:
        for power in (1, -1):
            start = best
            while True:
                moved = {k: float(f"{v * move.get(k, 1) ** power:.3g}") for k, v in best.items()}
                is_allowed = moved["batch_size"] <= count and moved["epochs"] <= _MOST_EPOCHS
                if not is_allowed or (score := mean(moved, 0, task.trial_runs)) <= seen:
                    break
                best, seen = moved, score
            if best is not start:
                break
    return untuned, mean(best, task.trial_runs, task.final_runs), seen


def main(_: Sequence[str]) -> None:
    print("| Task | Epsilon | Untuned | Tuned, run afresh | Tuned, best seen |")
    cells = []
    for name in _TASKS.value:
        for epsilon in map(float, _EPSILONS.value):
            cells.append(cell(name, epsilon))
            print(f"| {name} | {epsilon:g} |", *(f"{v:.1f} |" for v in cells[-1]), flush=True)
    print("| Mean | |", *(f"{v:.2f} |" for v in np.mean(cells, axis=0)))


if __name__ == "__main__":
    app.run(main)
