import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpshift import hardware
from dpshift.studies import store
from dpshift.training import kernel


@pytest.mark.parametrize("cores", [1, 3, 64])
@pytest.mark.parametrize("count", [0, 1, 7, 20])
def test_every_chunk_is_added_once_on_any_number_of_cores(cores, count, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: cores)
    add = jax.jit(lambda number, sums: sums.at[number].add(1), donate_argnums=1)
    sums = list(kernel.partial_sums(add, lambda: jnp.zeros(20), count, longest=3))
    np.testing.assert_array_equal(sum(sums), np.arange(20) < count)
    assert max(part.sum() for part in sums) <= 3


def test_threads_keep_the_caller_s_float64(monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 2)
    with jax.enable_x64(True):
        total = sum(kernel.partial_sums(lambda _, sums: sums + jnp.asarray(0.1), lambda: 0, 4, 4))
        assert float(total) == pytest.approx(0.4, rel=1e-14)


def test_a_task_with_one_of_the_host_s_cores_uses_and_records_one(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5}, raising=False)
    monkeypatch.setattr(hardware, "cores", hardware.cores.__wrapped__)
    threads = set()
    list(kernel.partial_sums(lambda *_: threads.add(threading.get_ident()), lambda: None, 20, 20))
    assert threads == {threading.get_ident()}
    assert store.environment()["hardware"]["cpu_cores"] == 1
