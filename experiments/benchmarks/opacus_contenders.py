"""The same step in each of Opacus's modes."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn

from workload import CLIP_NORM, LEARNING_RATE, MOMENTUM, Contender, Workload

_DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"


def _model(params: Any) -> Any:
    """`CifarCNN`, with its weights."""
    weights = jax.tree.map(np.array, params["params"])
    layers = []

    def add(layer: Any, name: str, kernel: np.ndarray) -> None:
        layer.weight.data = torch.from_numpy(np.ascontiguousarray(kernel))
        layer.bias.data = torch.from_numpy(weights[name]["bias"])
        layers.append(layer)

    for number in range(6):
        kernel = weights[f"Conv_{number}"]["kernel"].transpose(3, 2, 0, 1)
        add(nn.Conv2d(kernel.shape[1], kernel.shape[0], 3, padding=1), f"Conv_{number}", kernel)
        layers += [nn.MaxPool2d(2), nn.Tanh()] if number % 2 else [nn.Tanh()]
    layers.append(nn.Flatten())
    channels_first = weights["Dense_0"]["kernel"].reshape(4, 4, 128, 128).transpose(3, 2, 0, 1)
    add(nn.Linear(2048, 128), "Dense_0", channels_first.reshape(128, 2048))
    layers.append(nn.Tanh())
    add(nn.Linear(128, 10), "Dense_1", weights["Dense_1"]["kernel"].T)
    return nn.Sequential(*layers).to(_DEVICE)


def _opacus(workload: Workload, mode: str, chunk_size: int) -> Callable[[float], np.ndarray]:
    images = np.ascontiguousarray((workload.images.transpose(0, 3, 1, 2) - 0.45) / 0.225)
    x, y = (
        torch.from_numpy(images).to(_DEVICE),
        torch.from_numpy(workload.labels).long().to(_DEVICE),
    )
    network, criterion = _model(workload.params), nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), LEARNING_RATE, MOMENTUM, nesterov=True),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(y)),
        criterion=criterion,
        noise_multiplier=1.0,
        max_grad_norm=CLIP_NORM,
        grad_sample_mode=mode,
        poisson_sampling=False,
    )
    criterion = rest[0] if mode == "ghost" else criterion
    initial = np.asarray(workload.params["params"]["Dense_1"]["kernel"])

    def step(sigma: float) -> np.ndarray:
        optimizer.noise_multiplier = sigma
        for start in range(0, len(y), chunk_size):
            rows = slice(start, start + chunk_size)
            optimizer.signal_skip_step(rows.stop < len(y))  # as BatchMemoryManager does
            optimizer.zero_grad()
            criterion(model(x[rows]), y[rows]).backward()
            optimizer.step()
        return network[-1].weight.detach().cpu().numpy().T - initial

    return step


def build(workload: Workload, chunk_sizes: list[int]) -> Iterator[Contender]:
    warnings.filterwarnings("ignore", message="Secure RNG|Full backward hook")
    # JAX uses TF32 on a GPU by default.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    for mode in ("hooks", "ew", "ghost"):
        for size in chunk_sizes:
            yield Contender(f"Opacus {mode}", size, _opacus(workload, mode, size))
