"""Decoded rows in bounded memory. Unlike the studies' cache, this leaves no copy of them behind."""

import itertools
import math
import tempfile
from collections.abc import Iterator

import numpy as np

from dpshift.data import cache, lazy
from dpshift.data.lazy import Inputs

_RESIDENT_BYTES = 2**30


def gathered(blocks: Iterator[np.ndarray], count: int) -> Inputs:
    """The `count` rows of `blocks`: in memory, or if they are many, in a file without a name."""
    first = next(blocks)
    shape, blocks = (count, *first.shape[1:]), itertools.chain([first], blocks)
    if math.prod(shape) * first.itemsize <= _RESIDENT_BYTES:
        return np.concatenate(list(blocks))
    with tempfile.TemporaryFile(dir=cache.folder("spill")) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)
        file.flush()
        return lazy.mapped(np.memmap(file, first.dtype, "r", shape=shape))
