"""Fixtures that several areas share. The settings of the whole suite are in ../conftest.py."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from dpshift import hardware
from dpshift.cli import main
from dpshift.models import pretrained
from dpshift.models.pretrained.texts import checked_texts
from dpshift.report.figures import Plot
from dpshift.studies import store
from dpshift.training import loop

ROOT = Path(__file__).resolve().parents[1]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(params=hardware.KINDS)
def tolerance(request, monkeypatch):
    """Runs a test on each kind of device's code, and gives how near its arithmetic must come."""
    monkeypatch.setenv(hardware.VARIABLE, request.param)
    is_cpu = request.param == "cpu"
    with jax.default_matmul_precision("highest" if is_cpu else "default"):
        yield 1e-4 if is_cpu else 5e-3


@pytest.fixture(scope="session")
def quick():
    """Settings for a shift study of a second or two. Full batches keep the accountant quick."""
    return {
        "seeds": (0, 1),
        "data": {"train_examples": 200},
        "train": {"epochs": 20},
        "sl": {"batch_size": 180, "learning_rate": 0.5, "noise_multipliers": (0.1, 5.0)},
    }


@pytest.fixture(autouse=True)
def figures_drawn_once(request, monkeypatch):
    """Drawing each figure again as PDF and PNG is a third of a report's time."""
    if not request.node.get_closest_marker("exported_figures"):
        saved = Plot.saved
        monkeypatch.setattr(Plot, "saved", lambda plot, _, caveat="": saved(plot, "svg", caveat))


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in a shared folder beside the checkout")
    return folder


@pytest.fixture
def trainings(monkeypatch):
    """The problem and the run of every model that starts to train."""
    started, start = [], loop.start

    def recording(problem, kernel, run):
        started.append((problem, run))
        return start(problem, kernel, run)

    monkeypatch.setattr(loop, "start", recording)
    return started


@pytest.fixture
def run_preset(tmp_path, capsys):
    """Runs a preset's own command on one point of its grid, and gives the results and the page."""

    def run(name, data_dir, **settings):
        path, out = ROOT / "configs" / f"{name}.py", tmp_path / "study"
        (study,) = re.findall(r"dpshift (\w+) --config", runpy.run_path(str(path))["__doc__"])
        small = {"seeds": 0, "train.epochs": 1, "sl.noise_multipliers": 1.5, "sl.clip_norm": 1}
        methods = settings.get("methods", "erm,sl").split(",")
        small = small if "sl" in methods else {"seeds": 0, "train.epochs": 1}
        for method in methods:
            small |= {f"{method}.learning_rate": 0.01, f"{method}.batch_size": 16}
        small |= {name.replace("__", "."): value for name, value in settings.items()}
        flags = [f"--config.{name}={value}" for name, value in small.items()]
        status = main.run(
            [study, f"--config={path}", f"--data_dir={data_dir}", f"--out={out}", *flags]
        )
        assert status == 0, capsys.readouterr().err
        return store.load(out), (out / "report.html").read_text(encoding="utf-8")

    return run


class _Letters:
    """Stands in for a pretrained text encoder. A text's features tell its first letter."""

    width = 8

    def __init__(self, folder, image_size):
        self.digest = (Path(folder) / "weights").read_text()

    def tokens(self, texts, length):
        return np.array([[ord(text[:1] or " ")] for text in checked_texts(texts)], np.int32)

    def features(self, tokens):
        return np.eye(self.width, dtype=np.float32)[tokens[:, 0] % self.width]


@pytest.fixture
def text_model(tmp_path, monkeypatch):
    """The folder of a text encoder that needs no Keras."""
    (folder := tmp_path / "encoder").mkdir()
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "weights").write_text("1")
    monkeypatch.setattr(pretrained, "load", _Letters)
    return str(folder)
