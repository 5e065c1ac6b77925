"""Several devices, and several processes, give what one device gives."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from dpshift import DpshiftError

SCRIPT = Path(__file__).with_name("on_devices.py")


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    script = runpy.run_path(str(SCRIPT))
    found = script["results"](tmp_path_factory.mktemp("alone"), None, 0)
    return found, script["in_the_user_s_own_shard_map"](None)


def assert_equal(path, expected):
    with np.load(path) as found:
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_shard_map_that_would_sum_before_clipping_is_refused():
    with pytest.raises(DpshiftError, match="check_vma=False"):
        runpy.run_path(str(SCRIPT))["in_the_user_s_own_shard_map"](jax.devices(), check_vma=True)


def test_four_devices_and_two_processes_equal_one_device(on_one_device, processes, tmp_path):
    expected, own = on_one_device
    processes.finish(processes.start(SCRIPT, tmp_path, 4))
    assert_equal(tmp_path / "0.npz", expected | {"own": own})

    (tmp_path / "0.npz").unlink()
    address = processes.free_address()
    processes.finish(*[processes.start(SCRIPT, tmp_path, 1, address, n) for n in (0, 1)])
    with np.load(tmp_path / "0.npz") as first:
        expected = expected | {"secret": first["secret"]}
    for number in (0, 1):
        assert_equal(tmp_path / f"{number}.npz", expected)
        with np.load(tmp_path / f"{number}.npz") as found:
            assert "differ in their data" in found["refusals"][0]
            assert "differ in their plans or chunks" in found["refusals"][1]
