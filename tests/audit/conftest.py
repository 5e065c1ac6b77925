import runpy
from pathlib import Path

import pytest

PLANTED = runpy.run_path(str(Path(__file__).with_name("planted.py")))


@pytest.fixture
def plant(monkeypatch):
    """Plants the bug of that name until the test ends."""
    return lambda name: PLANTED[name](monkeypatch)
