"""What the commands ask of JAX: its other processes, their GPUs, and its cache of programs."""

import os
import signal

import jax
import pytest
from jax._src.lru_cache import LRUCache

from dpshift.cli import arguments, cluster, compile_cache, study

STEP = dict.fromkeys(("SLURM_JOB_ID", "SLURM_PROCID", "SLURM_LOCALID"), "0")
STEP |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "4", "SLURM_PTY_PORT": "1"}


@pytest.fixture
def joined(monkeypatch):
    """The options with which a command line would connect, if it would."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"):
        monkeypatch.delenv(name, raising=False)

    def join(*flags, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        cluster.join(arguments.parse("label", study.command("label"), flags))
        return calls.pop() if calls else None

    return join


def test_sigterm_ends_a_worker(processes):
    code = (
        "import os, signal, sys, time; from dpshift.cli import arguments as a, cluster;"
        "cluster.join(a.parse('', a.Command('', cluster.FLAGS, print), sys.argv[1:]));"
        "os.kill(os.getpid(), signal.SIGTERM); time.sleep(5)"
    )
    job = ["-c", code, f"--coordinator={processes.free_address()}", "--processes=2"]
    workers = [processes.start(*job, f"--process_id={number}") for number in (0, 1)]
    assert workers[0].wait(60) == -signal.SIGTERM


def test_processes_on_one_host_take_a_gpu_each_unless_told_otherwise(joined):
    job = ("--coordinator=localhost:1", "--processes=4", "--process_id=2")
    assert joined(*job)["local_device_ids"] == [2]
    assert joined(*job, CUDA_VISIBLE_DEVICES="4,5")["local_device_ids"] is None


def test_an_interactive_shell_is_one_process_and_an_srun_from_it_is_several(
    joined, monkeypatch, tmp_path
):
    monkeypatch.setattr(os, "ctermid", lambda: str(tmp_path / "terminal"))
    assert joined(**STEP)["cluster_detection_method"] == "slurm"
    (tmp_path / "terminal").touch()
    assert joined(**STEP) is None
    assert joined(**STEP, SLURM_TASK_PID=str(os.getpid()))  # `srun --pty dpshift ...`


def test_a_cut_write_does_not_stop_later_ones(tmp_path, monkeypatch):
    settings = {}
    monkeypatch.setenv("DPSHIFT_CACHE", str(tmp_path))
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    compile_cache.enable()
    cache = LRUCache(settings["jax_compilation_cache_dir"], max_size=1000)
    cache.put("whole", b"program")
    (cache.path / "cut-cache").write_bytes(b"pro")
    compile_cache.enable()
    for name in ("next", "cut"):
        cache.put(name, b"program")
    assert [cache.get(name) for name in ("whole", "next", "cut")] == [b"program"] * 3
