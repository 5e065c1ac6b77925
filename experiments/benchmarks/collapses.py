"""How often a fit at epsilon 1 falls far below its usual AUC, as a Markdown table.

python experiments/benchmarks/collapses.py --data_dir DIR --out runs/tables

Each table has one split, from `real_tables.py`, so only the noise varies.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from scipy import sparse
from sklearn.metrics import roc_auc_score

import dpshift
from real_tables import TABLES, splits

_DATA_DIR = flags.DEFINE_string("data_dir", None, "the folder of the datasets", required=True)
_OUT = flags.DEFINE_string("out", None, "the folder of the splits", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 200, "fits of each case")
_ONLY = flags.DEFINE_string("only", "", "text that the names of the cases to run must hold")
_ROWS = {"telco": 300, "pima": 614, "swiss labour": 697, "german": 800}


def of_estimator(train: tuple, test: tuple, seed: int) -> float:
    model = dpshift.AdaptiveMarginClassifier(classes=[False, True], random_state=seed).fit(*train)
    return roc_auc_score(test[1], model.decision_function(test[0]))


def of_table(train: pd.DataFrame, test: pd.DataFrame, label: str, seed: int) -> float:
    classes = sorted(train[label].unique())
    model = dpshift.fit_table(train, label=label, classes=classes, epsilon=1, seed=seed)
    return roc_auc_score(test[label] == classes[1], model.predict_proba(test)[:, 1])


def cases(data: Path, out: Path) -> Iterator[tuple[str, int, Callable[[int], float]]]:
    x = np.random.default_rng(0).normal([50, 2005, 40_000], [15, 5, 20_000], size=(10_000, 3))
    rows = x, x[:, 0] + 3 * x[:, 1] > 6065
    yield "The example of margin.md", len(x), functools.partial(of_estimator, rows, rows)
    for name, count in _ROWS.items():
        train, test = (pd.read_csv(path, na_values=" ") for path in splits(name, data, out)[0])
        train, label = train.sample(count, random_state=0), TABLES[name].label
        yield f"{name}, `fit_table`", count, functools.partial(of_table, train, test[:500], label)
        if name == "telco":
            both = pd.concat([train, test]).fillna(0)
            y = (both.pop(label) == "Yes").to_numpy()
            hot = sparse.csr_array(pd.get_dummies(both).to_numpy(float))
            parts = (hot[:count], y[:count]), (hot[count:], y[count:])
            yield "telco, one-hot array", count, functools.partial(of_estimator, *parts)


def main(_: Sequence[str]) -> None:
    warnings.filterwarnings("ignore", "--seed voids")
    print("| Case | Rows | Median AUC | Lowest | Fits 0.1 below the median |\n" + "|---" * 5 + "|")
    for name, rows, auc in cases(Path(_DATA_DIR.value), Path(_OUT.value)):
        if _ONLY.value not in name:
            continue
        aucs = np.array([auc(seed) for seed in range(_SEEDS.value)])
        median = np.median(aucs)
        cells = f"{median:.3f} | {aucs.min():.3f} | {np.sum(aucs < median - 0.1)} of {len(aucs)}"
        print(f"| {name} | {rows:,} | {cells} |", flush=True)


if __name__ == "__main__":
    app.run(main)
