"""How the tests and the docstrings' examples run: compiler effort, folders and processes."""

import functools
import gc
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import jax
import pytest
from jax._src import compiler
from jax._src.interpreters import mlir

TESTS = Path(__file__).resolve().parent / "tests"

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
    # JAX's caches keep millions of objects alive, and every full collection walks all of them.
    gc.set_threshold(50_000, 10, 10)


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


def pytest_ignore_collect(collection_path):
    """`--doctest-modules` would import the tests' helper scripts, some of which configure JAX."""
    is_script = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return (is_script and collection_path.is_relative_to(TESTS)) or None


@pytest.fixture(autouse=True)
def examples_in_an_empty_folder(request):
    """A docstring's example may write files where it runs."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads or writes the user's datasets or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DPSHIFT_CACHE", "DPSHIFT_DATA", "TFDS_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_mlir_context_a_thread():
    """JAX makes one for each program, which takes 6 ms and holds on to over a megabyte."""
    make = mlir.make_ir_context
    of_thread = functools.cache(lambda _: make())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlir, "make_ir_context", lambda: of_thread(threading.get_ident()))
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
