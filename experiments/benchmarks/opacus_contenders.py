"""The same step in each of Opacus's modes."""

import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from torch_models import Twin
from workload import CLIP_NORM, IS_CPU, LEARNING_RATE, MOMENTUM, SIGMA, Workload

MODES = ("hooks", "functorch", "ew", "ghost")
_DEVICE = "cpu" if IS_CPU else "cuda"


@functools.lru_cache(maxsize=1)
def _on_device(workload: Workload) -> tuple[Any, Any]:
    x, y = map(torch.from_numpy, workload.data)
    x = (
        x.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
        if x.ndim == 4
        else x.long()
    )
    return x.to(_DEVICE), y.long().to(_DEVICE)


class Opacus:
    """Opacus's own sampler indexes data on the device, which spares it a `DataLoader`."""

    def __init__(self, mode: str, workload: Workload, batch_size: int, chunk_size: int) -> None:
        warnings.filterwarnings("ignore", message="Secure RNG|Full backward hook|In CPU autocast")
        # JAX uses TF32 on a GPU by default. Poisson batches would have cuDNN tune every new size.
        torch.backends.cuda.matmul.allow_tf32 = True
        self._data, self._chunk_size = _on_device(workload), chunk_size
        self._twin = Twin(workload).to(_DEVICE)
        self._criterion, self._is_ghost = torch.nn.CrossEntropyLoss(), mode == "ghost"
        rows = torch.utils.data.TensorDataset(self._data[1][:batch_size])
        self._model, self._optimizer, *rest = PrivacyEngine().make_private(
            module=self._twin,
            optimizer=torch.optim.SGD(
                [p for p in self._twin.parameters() if p.requires_grad],
                LEARNING_RATE,
                MOMENTUM,
                nesterov=True,
            ),
            data_loader=torch.utils.data.DataLoader(rows, batch_size),  # it sets the divisor
            criterion=self._criterion,
            noise_multiplier=SIGMA,
            max_grad_norm=CLIP_NORM,
            grad_sample_mode=mode,
            poisson_sampling=False,
        )
        self._criterion = rest[0] if self._is_ghost else self._criterion
        sampler = UniformWithReplacementSampler(
            num_samples=workload.rows, sample_rate=batch_size / workload.rows
        )
        self._draws = itertools.chain.from_iterable(itertools.repeat(sampler))

    def _step(self, rows: Any, sigma: float) -> None:
        (x, y), optimizer = self._data, self._optimizer
        optimizer.noise_multiplier = sigma
        # Even chunks and skipped steps, as Opacus's BatchMemoryManager makes them.
        chunks = torch.tensor(rows, device=_DEVICE).tensor_split(-(-len(rows) // self._chunk_size))
        for chunk in chunks:
            optimizer.signal_skip_step(chunk is not chunks[-1])
            self._loss(self._model(x[chunk]), y[chunk]).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    def _loss(self, logits: Any, labels: Any) -> Any:
        # Ghost clipping must be told which of the flattened tokens are one example's.
        shape = {"shape": logits.shape} if self._is_ghost and logits.ndim == 3 else {}
        return self._criterion(logits.flatten(0, -2), labels.flatten(), **shape)

    def first_gradient(self, rows: np.ndarray) -> Any:
        self._step(rows, 0.0)
        return self._twin.as_flax(lambda p: self._optimizer.state[p]["momentum_buffer"].clone())

    def steps(self, count: int) -> int:
        drawn = 0
        for rows in itertools.islice(self._draws, count):
            self._step(rows, SIGMA)
            drawn += len(rows)
        if not IS_CPU:
            torch.cuda.synchronize()
        return drawn
