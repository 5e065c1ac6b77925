"""The time of the whole grid of `configs/cifar10_c.py`, projected from timed steps and scoring."""

import functools
import runpy
from pathlib import Path
from typing import Any

import numpy as np

import dpshift
import meters
from dpshift.studies import metrics, plan, schedule
from dpshift.studies.base import PlannedRun
from dpshift.studies.shift import scoring
from dpshift.training.problem import Problem
from dpshift.training.trained import Trained
from stack_cells import Stacked
from step_cells import Effort
from workload import WORKLOADS

WORKERS = (1, 8, 64)
_PRESET = Path(__file__).resolve().parents[2] / "configs" / "cifar10_c.py"
_TEST_ROWS, _TIMED_ROWS = 10_000, 2_000


def _runs() -> list[PlannedRun]:
    """The preset's, on synthetic images of CIFAR-10's size."""
    x, y = WORKLOADS["cifar_cnn"].data
    train, test = dpshift.Split(x, y), dpshift.Split(x[:_TEST_ROWS], y[:_TEST_ROWS])
    config = runpy.run_path(str(_PRESET))["get_config"]().to_dict() | {"study": "covariate"}
    dataset = dpshift.Dataset("synthetic", train, test, [str(number) for number in range(10)])
    return plan.prepare(config, None, dataset).runs


def _scoring_seconds_a_row(run: Any) -> float:
    workload = WORKLOADS["cifar_cnn"]
    x, y = (part[:_TIMED_ROWS] for part in workload.data)
    trained = Trained(
        Problem.of(workload.model, (x, y)).network, {"params": workload.params}, run.plan, ()
    )

    def score(count: int) -> int:
        for name in metrics.chosen_metrics((), run.scenario.dataset) * count:
            metrics.measure(name, outputs if name != "accuracy" else trained.outputs(x), y)
        return count * len(y)

    outputs = trained.outputs(x)
    return meters.seconds_a_row([score], 3, 0.2)[0]


def project(effort: Effort, timed_batches: tuple[int, ...]) -> dict[str, Any]:
    """With no early stop. A batch size takes the rate of the largest timed one that it reaches."""
    runs = _runs()

    @functools.cache
    def seconds_a_row(batch: int) -> float:
        stacked = Stacked(WORKLOADS["cifar_cnn"], batch, 315)
        return meters.seconds_a_row([stacked.steps], effort.rounds, effort.turn_seconds)[0]

    def seconds(run: Any) -> tuple[float, float]:
        """ERM's few runs are counted at the private rate."""
        batch = max(size for size in timed_batches if size <= run.plan.batch_size)
        held = len(run.scenario.dataset.validation)
        tested = held + scoring.scored_rows(run.scenario)
        scored = run.models_scored * tested + held * run.config.train.epochs
        return run.training_work * seconds_a_row(batch), scored * a_scored_row

    a_scored_row = _scoring_seconds_a_row(runs[0].source)
    hours = np.array([seconds(run.source) for run in runs]) / 3600
    return {
        "runs": len(runs),
        "examples": sum(run.source.training_work for run in runs),
        "rates": {batch: 1 / seconds_a_row(batch) for batch in timed_batches},
        "scoring_share": hours[:, 1].sum() / hours.sum(),
        "hours": {
            workers: max(
                hours[share].sum() for share in schedule.deal(runs, range(len(runs)), workers)
            )
            for workers in WORKERS
        },
    }
