"""Trains LeNet-5 on MNIST."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from convserve_models.bundle.presets import PRESETS
from convserve_models.imaging import assemble
from convserve_models.progress import Progress
from convserve_models.train.augment import distorted, printed, with_serifs
from convserve_models.train.mnist import read_mnist
from convserve_models.weights.checkpoint import write_checkpoint
from convserve_models.zoo.networks.lenet import LeNet5

_PRESET = "digit"
_RECIPE = PRESETS[_PRESET]
_BATCH = 128
_SERIF_SHARE = 0.3
_PRINTED_SHARE = 0.01


def train_lenet5(data: Path, out: Path, epochs: int, seed: int, progress: Progress) -> float:
    """Writes the weights to `out`, and returns their accuracy on the test digits.

    The test digits do not influence the weights, which are always those after the last step.
    """
    test_digits, test_labels = read_mnist(data, "t10k")
    digits, train_labels = read_mnist(data, "train")
    rng = random.Random(seed)
    varied = [
        with_serifs(digit, rng) if label == 1 and rng.random() < _SERIF_SHARE else digit
        for digit, label in zip(digits, train_labels, strict=True)
    ]
    printed_labels = [n % 10 for n in range(round(_PRINTED_SHARE * len(digits)))]
    images = _framed(varied + [printed(digit, rng) for digit in printed_labels])
    labels = torch.tensor(train_labels.tolist() + printed_labels)

    torch.manual_seed(seed)
    network = LeNet5()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps = epochs * math.ceil(len(images) / _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=6e-3, total_steps=steps)
    for _ in progress.track(range(epochs), "Training"):
        for batch in torch.randperm(len(images)).split(_BATCH):
            logits = network(_normalized(distorted(images[batch])))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
            schedule.step()

    write_checkpoint(out, network.state_dict(), _PRESET)
    with torch.inference_mode():
        answers = network(_normalized(_framed(list(test_digits)))).argmax(dim=1)
    return float((answers.numpy() == test_labels).mean())


def _framed(digits: Sequence[NDArray[np.uint8]]) -> Tensor:
    """Preprocesses the digits as the server does, and scales their pixels from 0 to 1."""
    framed = [
        assemble([digit[..., np.newaxis] for digit in digits[first : first + _BATCH]], _RECIPE)
        for first in range(0, len(digits), _BATCH)
    ]
    return (torch.from_numpy(np.concatenate(framed)).permute(0, 3, 1, 2) / 255).contiguous()


def _normalized(images: Tensor) -> Tensor:
    return (images - _RECIPE.mean[0]) / _RECIPE.std[0]
