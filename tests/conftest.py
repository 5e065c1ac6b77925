import re
import runpy
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from dpshift.cli import main
from dpshift.studies import store

ROOT = Path(__file__).resolve().parents[1]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
# An accelerator's TF32 would blur the equivalence tests.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def quick():
    """Settings for a shift study of a second or two. Full batches keep the accountant quick."""
    return {
        "seeds": (0, 1),
        "data": {"train_examples": 200},
        "train": {"epochs": 20},
        "sl": {"batch_size": 180, "learning_rate": 0.5, "noise_multipliers": (0.1, 5.0)},
    }


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads or writes the user's datasets or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DPSHIFT_CACHE", "DPSHIFT_DATA", "TFDS_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in a shared folder beside the checkout")
    return folder


@pytest.fixture
def run_preset(tmp_path, capsys):
    """Runs a preset's own command on one point of its grid, and gives the results and the page."""

    def run(name, data_dir, **settings):
        path, out = ROOT / "configs" / f"{name}.py", tmp_path / "study"
        (study,) = re.findall(r"dpshift (\w+) --config", runpy.run_path(str(path))["__doc__"])
        small = {"seeds": 0, "train.epochs": 1, "sl.noise_multipliers": 1.5, "sl.clip_norm": 1}
        for method in ("erm", "sl"):
            small |= {f"{method}.learning_rate": 0.01, f"{method}.batch_size": 16}
        small |= {name.replace("__", "."): value for name, value in settings.items()}
        flags = [f"--config.{name}={value}" for name, value in small.items()]
        status = main.run(
            [study, f"--config={path}", f"--data_dir={data_dir}", f"--out={out}", *flags]
        )
        assert status == 0, capsys.readouterr().err
        return store.load(out), (out / "report.html").read_text(encoding="utf-8")

    return run
