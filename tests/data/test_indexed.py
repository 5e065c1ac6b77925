"""Sources that give a row by its index train as arrays do, and are read no more than is needed."""

import collections
import itertools
import threading
import time

import h5py
import jax
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError
from dpshift.data import indexed
from dpshift.models import LogisticRegression
from plain_loop import flat, normal

ROWS = 200
X, Y = normal(ROWS, 3), np.arange(ROWS) % 2
PLAN = dpshift.Plan(num_examples=ROWS, batch_size=10, steps=3, noise_multiplier=1.0)


class Source:
    """The least that a source needs. It takes one plain integer, and counts its reads."""

    def __init__(self, row, count=ROWS):
        self.row, self.count, self.reads = row, count, collections.Counter()

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        assert type(number) is int
        self.reads[number] += 1
        return self.row(number)


def train(data, model=None, **options):
    options = {"plan": PLAN, "optimizer": optax.sgd(1.0)} | options
    return dpshift.train(jax.random.key(0), model or LogisticRegression(2), data, **options)


def hdf5(folder):
    with h5py.File(folder / "rows.h5", "w") as file:
        file["x"], file["y"] = X, Y
    file = h5py.File(folder / "rows.h5")
    return file["x"], file["y"]


def from_grain(_):
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(ROWS).map(lambda row: {"features": X[row], "label": Y[row]})


LAYOUTS = {
    "whole": lambda _: Source(lambda row: (X[row], Y[row])),
    "dicts of lists": lambda _: Source(lambda row: {"x": X[row].tolist(), "label": int(Y[row])}),
    "list of pairs": lambda _: list(zip(X, Y, strict=True)),
    "inputs": lambda _: (Source(X.__getitem__), Y),
    "labels": lambda _: (X, Source(Y.__getitem__)),
    "hdf5": hdf5,
    "grain": from_grain,
}


@pytest.fixture(scope="module")
def from_arrays():
    return train((X, Y))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_source_gives_the_model_that_arrays_do(layout, from_arrays, tmp_path):
    trained = train(LAYOUTS[layout](tmp_path))
    np.testing.assert_allclose(flat(trained.variables), flat(from_arrays.variables), atol=1e-6)
    np.testing.assert_array_equal(trained.predict(Source(X.__getitem__)), from_arrays.predict(X))


@pytest.mark.parametrize("kind", ["cpu", "accelerator"])
def test_after_one_pass_each_drawn_row_is_read_once_for_all_its_parts(kind, monkeypatch):
    """Row n adds 1 to weight n, so the weights count how often each row was drawn."""
    monkeypatch.setenv("DPSHIFT_TUNE_FOR", kind)
    eye = np.eye(ROWS, dtype=np.float32)
    source = Source(lambda row: ({"a": eye[row], "b": eye[row]}, -eye[row]))
    plan = dpshift.Plan(num_examples=ROWS, batch_size=10, steps=8, noise_multiplier=0, clip_norm=9)
    model = (lambda weights, a, b: a * b * weights), np.zeros(ROWS, np.float32)

    trained = train(source, model, plan=plan, loss=lambda out, y: out @ y)

    drawn = np.round(10 * flat(trained.variables))
    assert 50 < drawn.sum() < 110
    source.reads[0] -= 1  # for the shapes
    reads = np.array([source.reads[row] - 1 for row in range(ROWS)])
    np.testing.assert_array_equal(reads > 0, drawn > 0)
    assert 0 <= reads.sum() - drawn.sum() <= plan.steps  # a last chunk is padded with a drawn row


def test_the_next_batch_is_read_while_a_step_is_still_running():
    plan = dpshift.Plan(num_examples=ROWS, batch_size=10, steps=2, noise_multiplier=1.0)
    whole, source = (Source(lambda row: (X[row], Y[row])) for _ in range(2))
    train(whole, plan=plan)

    def hold_until_all_is_read(done):
        deadline = time.monotonic() + 20
        while source.reads != whole.reads:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    train(source, plan=plan, on_step=hold_until_all_is_read)


def test_a_source_is_never_called_from_two_threads_and_may_reuse_its_buffer():
    buffer, busy = np.zeros(3, np.float32), threading.Lock()

    def row(number):
        assert busy.acquire(blocking=False)
        buffer[:] = X[number]
        time.sleep(1e-4)
        busy.release()
        return buffer

    rows, found = indexed.as_tree("x", Source(row)), {}
    parts = np.array_split(np.arange(ROWS), 4)
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: rows[parts[n]]})) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(np.concatenate([found[n] for n in range(4)]), X)


def test_a_source_that_draws_its_rows_anew_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(DpshiftError, match="other rows when it was read again"):
        train(Source(lambda _: (X[row := rng.integers(ROWS)], Y[row])))


def test_a_checkpoint_tells_sources_apart_by_any_row(tmp_path):
    train(Source(lambda row: (X[row], Y[row])), checkpoint=tmp_path / "run.npz")
    other = Source(lambda row: (X[row] + (row == 77), Y[row]))
    with pytest.raises(DpshiftError, match="the data"):
        train(other, checkpoint=tmp_path / "run.npz")


def test_a_search_and_a_study_take_sources():
    source = Source(lambda row: {"x": X[row], "label": ["no", "yes"][int(X[row, 0] > 0)]})
    settings = {"epsilon": 8, "epochs": 5, "learning_rate": [0.1, 0.2], "clip_norm": 1}
    released = dpshift.release_model(
        LogisticRegression(2), source, classes=["no", "yes"], **settings
    )
    assert ((released.predict(X) == "yes") == (X[:, 0] > 0)).mean() > 0.9
    lazily, whole = (dpshift.Split(x, Source(Y.__getitem__)) for x in (Source(X.__getitem__), X))
    np.testing.assert_array_equal(lazily.take(np.arange(5, 9)).x[:], whole.x[5:9])
    np.testing.assert_array_equal(lazily.y, Y)


class Loader:
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([(X, Y)] * 3)


def changed(row, to):
    return Source(lambda number: to if number == row else (X[number], Y[number]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Loader(), "a Loader has no __getitem__. The guarantee needs Poisson batches"),
        ((itertools.cycle(X), Y), "inputs of data cannot be indexed"),
        (Source(X.__getitem__, 2**62), "as after repeat"),
        (Source(X.__getitem__, 0), "no rows"),
        (Source(lambda row: {"a": X[row], "b": Y[row]}), "one of label, labels, y, target"),
        (
            Source(lambda row: {"x": X[row], "note": "Ann", "y": 0}),
            r"inputs of data \(note\) hold text",
        ),
        (changed(150, (X[0, :2], 0)), "row 150 of data differs from row 0"),
        (changed(150, (X[0] * np.nan, 0)), "hold NaN, inf .* first in row 150"),
        (changed(150, (np.zeros(3, np.uint8), 0)), "uint8 in some rows only"),
        (changed(0, ([0, 0, 0], 0)), "floats in some rows only"),
        (changed(150, None), "row 150 of data is None"),
        (([X, X], Y), "several inputs as a tuple or dict"),
    ],
)
def test_a_bad_source_is_refused_before_the_first_step(data, message):
    with pytest.raises(DpshiftError, match=message) as raised:
        train(data, on_step=pytest.fail)
    assert "Ann" not in str(raised.value)


def test_a_grain_pipeline_that_repeats_its_records_is_refused():
    rows = pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True)))
    assert len(indexed.as_pair("data", rows.shuffle(0).map(tuple)[2:])[1]) == len(Y) - 2
    for repeating in (rows.repeat(2), rows.repeat()[: 3 * len(Y)].shuffle(0)):
        with pytest.raises(DpshiftError, match="epsilon would not hold for a record"):
            indexed.as_pair("data", repeating)


def test_a_step_of_one_s_own_loop_refuses_a_source_and_quotes_no_row():
    plan = dpshift.Plan(num_examples=len(X), batch_size=2, steps=1, noise_multiplier=1.0)
    step = dpshift.PrivateStep(lambda weights, row: weights.sum(), optax.sgd(1.0), plan)
    with pytest.raises(DpshiftError, match="give a source to `train`"):
        step(jax.random.key(0), step.init(np.ones(2)), Source(X.__getitem__, len(X)))
