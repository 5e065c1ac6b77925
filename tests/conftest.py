import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler

from dpshift import hardware
from dpshift.cli import main
from dpshift.report.figures import Plot
from dpshift.studies import store
from dpshift.training.stack import Stack

ROOT = Path(__file__).resolve().parents[1]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
# An accelerator's TF32 would blur the equivalence tests.
jax.config.update("jax_default_matmul_precision", "highest")

# Most tests compile for longer than they run. The markers in `pytest_configure` name the others.
OPTIMISED = {"xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):  # later ones have dropped the quicker code generator
    OPTIMISED["xla_cpu_use_fusion_emitters"] = False
UNOPTIMISED = OPTIMISED | {"xla_backend_optimization_level": 0}


def pytest_configure(config):
    for marker in (
        "optimised: runs for longer than it compiles",
        "default_compiler: checks rounding, so needs the very machine code that users get",
        "exported_figures: needs a report's PDF and PNG files, and not only the page's figures",
    ):
        config.addinivalue_line("markers", marker)
    if config.getoption("numprocesses", None):  # the workers fill the cores already
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Sets the compiler's effort for a test and its fixtures. `XLA_FLAGS` is read only once."""
    chosen = OPTIMISED if item.get_closest_marker("optimised") else UNOPTIMISED
    usual = compiler.get_compile_options

    def with_chosen(*arguments, env_options_overrides=None, **options):
        overrides = chosen | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **options)

    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu" and not item.get_closest_marker("default_compiler"):
            patch.setattr(compiler, "get_compile_options", with_chosen)
        return (yield)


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


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads or writes the user's datasets or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DPSHIFT_CACHE", "DPSHIFT_DATA", "TFDS_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """Many tests compile the same programs, so all workers share one cache.

    `JAX_COMPILATION_CACHE_DIR` names one that outlives the run.
    """
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    kept = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    jax.config.update("jax_compilation_cache_dir", kept or str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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
    """The job and the run of every model that starts to train."""
    started, begin = [], Stack.seat

    def recording(stack, seat, run):
        started.append((stack._job, run))
        begin(stack, seat, run)

    monkeypatch.setattr(Stack, "seat", recording)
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


class Processes:
    """Python processes that meet on the loopback address, and end with the test."""

    def __init__(self):
        self.started = []

    @staticmethod
    def free_address():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{probe.getsockname()[1]}"

    def start(self, *arguments, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        flags = " ".join(f"--{name}={value}".lower() for name, value in UNOPTIMISED.items())
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.started.append(process)
        return process

    @staticmethod
    def finish(*processes):
        printed = [process.communicate(timeout=400)[0] for process in processes]
        assert not any(process.returncode for process in processes), "\n".join(printed)
        return printed


@pytest.fixture
def processes():
    yield (made := Processes())
    for process in made.started:
        with process:
            process.kill()
