"""The CPU time, peak memory and model size of `dpshift fit` on many classes and on many rows."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

_ROWS = flags.DEFINE_list("rows", "3000000,30000000", "of the tables of two cells")


def measure(name: str, table: Path, classes: int) -> None:
    labels, model = ",".join(map(str, range(classes))), table.with_suffix(".json")
    given = f"--label y --classes {labels} --epsilon 1 --delta 1e-9 --overwrite --out {model}"
    command = [sys.executable, "-m", "dpshift", "fit", str(table), *given.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the fit of {name} failed")
    sizes = (f"{path.stat().st_size / 1e6:.2f} MB" for path in (table, model))
    seconds, peak = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9  # Linux counts KiB
    print(f"| {name} | {' | '.join(sizes)} | {seconds:.0f} s | {peak:.2f} GB |", flush=True)


def main(_: Sequence[str]) -> None:
    print("| Table | File | Model | CPU time | Peak memory |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path, x = Path(folder, "table.csv"), np.random.default_rng(0).normal(size=(2000, 5))
        pd.DataFrame(x.round(3)).assign(y=np.arange(2000) % 1000).to_csv(path, index=False)
        measure("1,000 classes on 2,000 x 5 cells", path, 1000)
        block = "".join(f"{digit},{int(digit > 4)}\n" for digit in range(10))
        for rows in map(int, _ROWS.value):
            path.write_text("x,y\n" + block * (rows // 10))
            measure(f"{rows:,} rows of two cells", path, 2)


if __name__ == "__main__":
    app.run(main)
