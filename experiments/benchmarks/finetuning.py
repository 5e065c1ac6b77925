"""Fine-tuning pretrained models: the time of a LoRA step, and accuracy beside `dpshift fit`.

    python experiments/benchmarks/finetuning.py step MODEL --length 32
    python experiments/benchmarks/finetuning.py tables DATA_FOLDER OUT_FOLDER

The second writes the tables on which docs/pretrained.md runs its commands.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from flax import nnx

import dpshift
from dpshift.training.objective import cross_entropy

_TEST_SENTENCES = 600


def _stepper(model: Any, x: np.ndarray, is_private: bool, frozen: Any) -> Callable[[], None]:
    """One step on all of `x`, so that every contender does the same work."""
    structure, state = nnx.split(model)
    params, constants = nnx.split_state(state, nnx.Param, ...)

    def loss(variables: Any, row: jax.Array) -> jax.Array:
        output = nnx.merge(structure, variables["params"], variables["fixed"])(row[None])[0]
        return cross_entropy(output, jax.numpy.int32(0)) if output.ndim else output

    sigma, clip = (1.0, 1.0) if is_private else (0.0, math.inf)
    plan = dpshift.Plan(
        num_examples=len(x), batch_size=len(x), steps=10**6, noise_multiplier=sigma, clip_norm=clip
    )
    step = dpshift.PrivateStep(loss, optax.adam(0.01), plan, frozen=frozen, donate=True)
    key, states = dpshift.secret_key(), [step.init({"params": params, "fixed": constants})]

    def take() -> None:
        states[0] = jax.block_until_ready(step(key, states[0], x)[0])

    return take


def time_steps(args: argparse.Namespace) -> None:
    """Prints the medians of processor time, over rounds in which each contender takes one step."""
    base = dpshift.load_pretrained(args.model, image_size=args.image_size)
    if side := base.image_size:
        x = np.random.default_rng(0).integers(256, size=(args.batch, side, side, 3), dtype=np.uint8)
    else:
        x = base.tokens(["a fine film " * args.length] * args.batch, args.length)
    lora = base.tunable(None if "causal" in base.kind else 2)
    first = min(name for name in lora.lora if ".0." in name)

    def is_base(path: str) -> bool:
        return path.startswith("fixed")

    contenders = {
        "private": _stepper(lora, x, True, is_base),
        "not private": _stepper(lora, x, False, is_base),
        # Little more than the passes forward and back, which any way to write LoRA needs.
        "not private, one adapter": _stepper(lora, x, False, lambda path: first not in path),
    }
    times = np.zeros((1 + args.rounds, len(contenders)))
    for row in times:
        for column, take in enumerate(contenders.values()):
            start = time.process_time()
            take()
            row[column] = time.process_time() - start
    for name, own in zip(contenders, times[1:].T, strict=True):
        ratio = np.median(times[1:, 0] / own)
        print(f"{name:26}{np.median(own):7.2f} s   the private step takes {ratio:.2f} times that")


def write_tables(args: argparse.Namespace) -> None:
    """Splits the sentiment sentences at random, and the film reviews as their authors did."""
    files = sorted((args.data / "sentiment_sentences").glob("*_labelled.txt"))
    lines = [line for file in files for line in file.read_bytes().decode().split("\n") if line]
    rows = pd.DataFrame([line.rsplit("\t", 1) for line in lines], columns=["text", "label"])
    rows = rows.assign(text=rows.text.str.strip()).drop_duplicates("text")
    rows = rows.sample(frac=1, random_state=0)
    tables = {"sentences_test": rows[:_TEST_SENTENCES], "sentences_train": rows[_TEST_SENTENCES:]}
    for part in ("train", "test"):
        read = pd.read_csv(args.data / f"imdb_edited/orig_{part}.tsv.gz", sep="\t")
        labels = (read.Sentiment == "Positive").astype(int)
        tables[f"reviews_{part}"] = pd.DataFrame({"text": read.Text, "label": labels})
    for name, table in tables.items():
        table.to_csv(args.out / f"{name}.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    step, tables = parts.add_parser("step"), parts.add_parser("tables")
    step.add_argument("model")
    for name, default in {"length": 32, "image_size": None, "batch": 64, "rounds": 5}.items():
        step.add_argument(f"--{name}", type=int, default=default)
    step.set_defaults(run=time_steps)
    for name in ("data", "out"):
        tables.add_argument(name, type=Path)
    tables.set_defaults(run=write_tables)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
