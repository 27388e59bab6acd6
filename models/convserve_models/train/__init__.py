"""Training LeNet-5 on MNIST."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convserve_models.checkpoint import write_checkpoint
from convserve_models.imaging import RawImage, prepare
from convserve_models.presets import PRESETS
from convserve_models.progress import Progress
from convserve_models.train.mnist import read_mnist
from convserve_models.zoo.lenet import LeNet5

_PRESET = "digit"
_BATCH = 128


def train_lenet5(data: Path, out: Path, epochs: int, seed: int, progress: Progress) -> float:
    """Writes the weights to `out`, and returns their accuracy on the test digits.

    The test digits are used for nothing else: the weights are those after the last step.
    """
    test_images, test_labels = _load(data, "t10k", progress)
    images, labels = _load(data, "train", progress)
    torch.manual_seed(seed)
    network = LeNet5()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps = epochs * math.ceil(len(images) / _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=6e-3, total_steps=steps)
    for _ in progress.track(range(epochs), "Training"):
        for batch in torch.randperm(len(images)).split(_BATCH):
            logits = network(_normalised(_distorted(images[batch])))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
            schedule.step()

    write_checkpoint(out, network.state_dict(), _PRESET)
    with torch.inference_mode():
        answers = network(_normalised(test_images)).argmax(dim=1)
    return float((answers == test_labels).float().mean())


def _load(data: Path, part: Literal["train", "t10k"], progress: Progress) -> tuple[Tensor, Tensor]:
    """Digits framed by the code that serving uses, from 0 to 1, and their labels."""
    digits, labels = read_mnist(data, part)
    _, height, width = digits.shape
    framed = [
        prepare(RawImage(height, width, 1, digits[n].tobytes()), PRESETS[_PRESET])
        for n in progress.track(range(len(digits)), f"Reading the {part} digits")
    ]
    images = torch.from_numpy(np.stack(framed)).permute(0, 3, 1, 2) / 255
    return images.contiguous(), torch.from_numpy(labels.astype(np.int64))


def _normalised(images: Tensor) -> Tensor:
    return (images - PRESETS[_PRESET].mean[0]) / PRESETS[_PRESET].std[0]


def _distorted(images: Tensor) -> Tensor:
    """Other hands and other pens: a random affine map, then thinner or bolder strokes."""
    count = len(images)
    reach = torch.tensor([[0.2, 0.3, 0.1], [0.2, 0.12, 0.1]])
    affine = torch.eye(2, 3) + reach * (torch.rand(count, 2, 3) - torch.rand(count, 2, 3))
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, align_corners=False)
    # Blurring gives each stroke a sloping edge, and the cut through it sets the stroke's width.
    soft = (images + 2 * functional.avg_pool2d(images, 3, stride=1, padding=1)) / 3
    soft /= soft.amax(dim=(2, 3), keepdim=True).clamp(min=1e-3)
    cut = 0.6 * torch.rand(count, 1, 1, 1)
    redrawn = ((soft - cut) / 0.4).clamp(0, 1)
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, images, redrawn)
