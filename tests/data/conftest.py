import contextlib
import random
import warnings

import flax.linen as nn
import pytest
from hypothesis import strategies as st

from dpshift import DpshiftError, models

_PIECES = st.binary(max_size=6) | st.sampled_from(
    [b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b'"', b"\n", b",", b"-", b"9" * 12, b"1e999"]
)


@st.composite
def _damaged(draw, content):
    kind = draw(st.sampled_from(["overwritten"] * 4 + ["inserted", "removed", "cut", "other"]))
    # Hypothesis's own integers would stay near the start of the file.
    places = random.Random(draw(st.integers()))
    if kind == "other":
        return content[: places.choice([0, 4, 8, 16])] + draw(st.binary())
    if kind == "cut":
        return content[: places.randrange(len(content))]
    edited = bytearray(content)
    for piece in draw(st.lists(_PIECES, min_size=1, max_size=3)):
        start = places.randrange(len(content))
        end = start if kind == "inserted" else start + len(piece)
        edited[start:end] = b"" if kind == "removed" else piece
    return bytes(edited)


@pytest.fixture(scope="session")
def damaged():
    """From a file's bytes to a strategy for them cut short, edited or replaced."""
    return _damaged


@pytest.fixture(scope="session")
def read_or_refused():
    """A context in which the only failure allowed is a `DpshiftError` that names a fix."""

    @contextlib.contextmanager
    def context():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                yield
            except DpshiftError as error:
                refusal = str(error)
            else:
                return
        assert ";" in refusal  # a cause, and then a fix

    return context


class _SmallCNN(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(nn.tanh(nn.Conv(4, (2, 2), 4)(x)).mean(axis=(1, 2)))


@pytest.fixture
def small_models(monkeypatch):
    """One layer in place of each deep model, for a preset's test that is about its data."""
    for name in ("cifar_cnn", "resnet18"):
        monkeypatch.setitem(models.MODELS, name, _SmallCNN)
