"""Kills a study at random moments, fills its disk once, and compares it with an unbroken run.

    python experiments/crash_drill.py WORK_DIR [--small_disk DIR] [-- a study's command line]

`--small_disk` names a file system of a few megabytes, such as a tmpfs, which the drill fills.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

STUDY = [
    "label",
    "--config.train.epochs=200",
    "--config.train.patience=0",
    "--config.seeds=0,1,2,3",
    "--config.sl.learning_rate=0.03,0.3",
]
_MOST_BALLAST = 2**28


def start(study: list[str], folder: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "dpshift", *study, f"--out={folder}"],
        env=os.environ | {"DPSHIFT_CHECKPOINT_SECONDS": "0"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def saved(folder: Path) -> set[tuple[str, int]]:
    """The state of its runs and checkpoints."""
    found = set()
    for path in folder.glob("finished-runs/[0-9a-f]*"):
        with contextlib.suppress(FileNotFoundError):
            found.add((path.name, path.stat().st_mtime_ns))
    return found


def at_work(study: list[str], folder: Path) -> subprocess.Popen[str]:
    """A process that has started to save, so that no kill is wasted on its imports."""
    before, process = saved(folder), start(study, folder)
    while process.poll() is None and saved(folder) == before:
        time.sleep(0.005)
    return process


def finish(study: list[str], folder: Path) -> bytes:
    process = start(study, folder)
    printed = process.communicate()[1]
    if process.returncode:
        sys.exit(printed)
    return (folder / "results.csv").read_bytes()


def fill(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as ballast:
        while ballast.tell() < _MOST_BALLAST:
            ballast.write(bytes(4096))
        sys.exit(f"{path.parent} is not a small disk; remove {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--small_disk", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--longest_wait", type=float, default=1.5, help="seconds before a kill")
    arguments, rest = parser.parse_known_args()
    study, rng = [word for word in rest if word != "--"] or STUDY, random.Random(0)
    expected = finish(study, arguments.work / "unbroken")
    folder = (arguments.small_disk or arguments.work) / "broken"

    for kill in range(1, arguments.kills + 1):
        process = at_work(study, folder)
        time.sleep(rng.uniform(0, arguments.longest_wait))
        if process.poll() is not None:
            sys.exit(f"the study ended before kill {kill}; make it longer, or the wait shorter")
        process.kill()
        process.communicate()
        ends = [Path(name).suffix for name, _ in saved(folder)]
        print(
            f"kill {kill}: {ends.count('.gz')} runs, {ends.count('.npz')} checkpoints", flush=True
        )
        if arguments.small_disk and kill == arguments.kills // 2:
            process, ballast = at_work(study, folder), arguments.small_disk / "ballast"
            while process.poll() is None:
                fill(ballast)
            print(f"full disk: status {process.returncode},", process.communicate()[1].strip())
            ballast.unlink()

    is_same = finish(study, folder) == expected
    print(f"results.csv is {'the same, byte for byte' if is_same else 'DIFFERENT'}")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
