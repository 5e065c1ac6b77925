import pytest

from dpshift.report.figures import Plot


@pytest.fixture
def nothing_drawn(monkeypatch):
    """For tests that read a report's text, or only need one to be written."""
    monkeypatch.setattr(Plot, "saved", lambda *_, **__: b"")
