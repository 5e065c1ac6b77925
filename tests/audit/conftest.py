import gc
import runpy
from pathlib import Path

import jax
import pytest

PLANTED = runpy.run_path(str(Path(__file__).with_name("planted.py")))
_UNOPTIMISED = "jax_disable_most_optimizations"


@pytest.fixture(scope="module", autouse=True)
def no_collection():
    """Tracing makes many objects, and each collection would walk all of JAX's."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def bugs():
    return PLANTED


@pytest.fixture
def plant(monkeypatch):
    """Plants the bug of that name until the test ends."""
    return lambda name: PLANTED[name](monkeypatch)


@pytest.fixture
def short_run(monkeypatch):
    """A few trials take less time than optimising their machine code would."""
    before = jax.config.values[_UNOPTIMISED]
    monkeypatch.setenv(_UNOPTIMISED.upper(), "1")
    jax.config.update(_UNOPTIMISED, True)
    yield
    jax.config.update(_UNOPTIMISED, before)
