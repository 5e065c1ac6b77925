"""Accuracy of `dpshift fit` on the raw Adult and Diabetes-130 files, as a Markdown table.

python experiments/benchmarks/raw_tables.py --data_dir DIR

DIR holds adult/adult.data.gz, adult/adult.test.gz and diabetes130/diabetic_data.csv.gz.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from sklearn.model_selection import GroupShuffleSplit

_DATA_DIR = flags.DEFINE_string("data_dir", None, "the folder of both datasets", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 5, "fits for each row of the table", lower_bound=2)

_ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,"
    "sex,capital-gain,capital-loss,hours-per-week,native-country,income"
)


def adult(folder: Path) -> list[str]:
    files = [str(folder / "adult.data.gz"), "--test", str(folder / "adult.test.gz")]
    return [*files, "--columns", _ADULT_COLUMNS, "--label", "income", "--classes", "<=50K,>50K"]


def diabetes(folder: Path, scratch: Path) -> list[str]:
    """Holds out 20% of the patients. Every cell is written as it was read."""
    table = pd.read_csv(folder / "diabetic_data.csv.gz", dtype=str, keep_default_na=False)
    splitter = GroupShuffleSplit(1, test_size=0.2, random_state=0)
    train, test = str(scratch / "train.csv"), str(scratch / "test.csv")
    parts = next(splitter.split(table, groups=table.patient_nbr))
    for path, rows in zip((train, test), parts, strict=True):
        table.iloc[rows].to_csv(path, index=False)
    labels = ["--label", "readmitted", "--classes", "NO,>30,<30", "--positive", "<30"]
    return [train, "--test", test, *labels]


def measure(arguments: Sequence[str]) -> list[float]:
    """Accuracy, balanced accuracy and AUC as the command prints them, and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "dpshift", "fit", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    line = next(line for line in done.stdout.splitlines() if "this model" in line)
    return [*map(float, line.split()[-3:]), time.perf_counter() - start]


def main(_: Sequence[str]) -> None:
    data = Path(_DATA_DIR.value).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        census, visits = adult(data / "adult"), diabetes(data / "diabetes130", Path(scratch))
        print(f"Mean and standard deviation over {_SEEDS.value} seeds, delta = 1e-5.\n")
        print("| Table | Unit | Epsilon | Accuracy | Balanced accuracy | AUC | Seconds |")
        print("|---|---|---|---|---|---|---|")
        for name, unit, epsilon, arguments in (
            ("Adult", "row", "1", census),
            ("Adult", "row", "0.1", census),
            ("Diabetes-130", "row", "1", visits),
            ("Diabetes-130", "patient", "1", [*visits, "--unit", "patient_nbr"]),
        ):
            fixed = [
                *arguments,
                "--epsilon",
                epsilon,
                "--out",
                f"{scratch}/model.json",
                "--overwrite",
            ]
            runs = np.array([measure([*fixed, f"--seed={seed}"]) for seed in range(_SEEDS.value)])
            *scores, seconds = runs.T
            cells = [f"{score.mean():.4f} ± {score.std(ddof=1):.4f}" for score in scores]
            print("|", " | ".join([name, unit, epsilon, *cells, f"{seconds.mean():.0f} |"]))


if __name__ == "__main__":
    app.run(main)
