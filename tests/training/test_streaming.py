import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError, Plan, PrivateStep, Split
from dpshift.data.lazy import LazyRows

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)


def test_streamed_training_equals_training_in_memory(tmp_path):
    np.save(tmp_path / "x.npy", X)
    plan = Plan(num_examples=300, batch_size=60, steps=8, noise_multiplier=1.0)

    def outputs(x):
        data, model = (x, (X[:, 0] > 0).astype(int)), dpshift.models.LogisticRegression(2)
        return dpshift.train(
            KEY, model, data, plan=plan, optimizer=optax.sgd(1), validation=data
        ).outputs(x)

    np.testing.assert_array_equal(outputs(np.load(tmp_path / "x.npy", mmap_mode="r")), outputs(X))


def test_a_step_reads_only_its_poisson_draw():
    read = []

    def source(rows):
        read.extend(rows.tolist())
        return X[rows]

    rows = LazyRows(source, np.arange(100), (5,), X.dtype)
    plan = Plan(num_examples=100, batch_size=10, steps=600, noise_multiplier=1.0)
    step = PrivateStep(lambda w, x: w @ x, optax.sgd(0.1), plan, chunk_size=8)
    state, sizes = step.init(np.zeros(5, np.float32)), []
    with pytest.raises(DpshiftError, match="under jit"):
        jax.jit(lambda state: step(KEY, state, rows))(state)
    for _ in range(plan.steps):
        read.clear()
        state, info = step(KEY, state, rows)
        sizes.append(len(set(read)))
        assert sizes[-1] == info.batch_size
    assert (np.mean(sizes), np.var(sizes)) == (pytest.approx(10, abs=0.5), pytest.approx(9, abs=2))


@pytest.mark.skipif(
    not Path("/proc/self/smaps").exists(), reason="reads Linux's account of mappings"
)
def test_rows_that_were_read_do_not_stay_mapped(tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones((2000, 1000), np.float32))
    split = Split(np.load(path, mmap_mode="r"), np.zeros(2000, int))
    assert split.x[:].sum() == 2_000_000
    maps = Path("/proc/self/smaps").read_text()
    assert re.search(r"Rss: +(\d+)", maps[maps.index(str(path)) :])[1] == "0"


def test_edits_to_a_private_mapping_are_kept(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[:] = 7
    split = Split(x, np.zeros(300, int))
    assert (split.x[:].min(), split.x[:].min()) == (7, 7)
