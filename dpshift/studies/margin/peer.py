"""diffprivlib's logistic regression, as a baseline.

It needs an older scikit-learn than dpshift does, so it runs in another Python that the user names.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Split
from dpshift.margin.model import LinearModel
from dpshift.studies.margin.baselines import BaselineSetting, TrainedGrid

SETTING = "margin.comparison.diffprivlib_python"
_CS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
_CHECK = """
import diffprivlib, sklearn
diffprivlib.models.LogisticRegression(data_norm=1).fit([[0.0], [1.0]], [0, 1])
print(f"diffprivlib {diffprivlib.__version__} with scikit-learn {sklearn.__version__}")
"""
_FIT = """
import sys
import numpy as np
from diffprivlib.models import LogisticRegression

job = dict(np.load(sys.argv[1]))
x, epsilon = job["x"].astype(float), float(job["epsilon"])

def fit(c, seed):
    model = LogisticRegression(epsilon=epsilon, data_norm=1, C=c, random_state=seed)
    model.fit(x, job["y"])
    return np.append(model.coef_, model.intercept_)

np.save(sys.argv[2], [[fit(c, seed) for c in job["cs"].tolist()] for seed in job["seeds"].tolist()])
"""


def diffprivlib(seeds: list[int], train: Split, epsilon: float, python: str) -> list[TrainedGrid]:
    """Fits every value of C in `python`, and returns a grid for each seed."""
    with tempfile.TemporaryDirectory(prefix="dpshift-") as folder:
        job, answer = Path(folder, "job.npz"), Path(folder, "weights.npy")
        np.savez(job, x=train.x, y=train.y, epsilon=epsilon, cs=_CS, seeds=seeds)
        _run(python, _FIT, job, answer)
        fits = np.load(answer)
    guarantee = {
        "epsilon": epsilon,
        "delta": 0.0,
        "unit": "one row",
        "relation": "replace-one",
        "accountant": "objective perturbation",
    }
    settings = [BaselineSetting(f"C {c:g}", guarantee, c in (_CS[0], _CS[-1])) for c in _CS]
    return [
        TrainedGrid(settings, LinearModel.of_hyperplanes(fit[:, :-1], fit[:, -1])) for fit in fits
    ]


def versions(python: str) -> str:
    """Returns the versions that `python` has, after checking that it can fit a model."""
    return _run(python, _CHECK)


def _run(python: str, program: str, *arguments: Path) -> str:
    # -I keeps this environment's packages out of that one.
    command = [str(Path(python).expanduser()), "-I", "-c", program, *map(str, arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise DpshiftError(
            f"cannot run {python} ({error.strerror}); set {SETTING} to a Python, or leave it empty"
        ) from error
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise DpshiftError(
            f"diffprivlib failed in {python} ({cause}); that environment needs diffprivlib 0.6.6, "
            "scikit-learn 1.7.2 and a SciPy below 1.18"
        )
    return done.stdout.strip()
