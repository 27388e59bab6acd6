"""Data augmentation for MNIST, which makes up for its narrow range of handwriting and pens."""

import math
import random

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional


def with_serifs(one: NDArray[np.uint8], rng: random.Random) -> NDArray[np.uint8]:
    """Adds serifs to a 1. Most in MNIST are bare strokes, unlike print and much handwriting."""
    zoom, margin = 4, 6
    canvas = Image.fromarray(np.pad(one, margin))
    canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.BILINEAR)
    rows, columns = np.nonzero(np.asarray(canvas) >= 0.5 * one.max())
    height = rows[-1] - rows[0] + 1
    width = max(1, round(len(rows) / height * rng.uniform(0.6, 1)))
    top_x, top_y = columns[rows <= rows[0] + zoom].mean(), rows[0] + width / 2
    foot_x, foot_y = columns[rows >= rows[-1] - zoom].mean(), rows[-1] - width / 2

    pen = ImageDraw.Draw(canvas)
    angle = math.radians(rng.uniform(15, 60))
    length = height * rng.uniform(0.2, 0.5)
    flag_end = top_x - length * math.cos(angle), top_y + length * math.sin(angle)
    pen.line([(top_x, top_y), flag_end], 255, width)
    if rng.random() < 0.4:
        reach = height * rng.uniform(0.2, 0.35)
        pen.line([(foot_x - reach, foot_y), (foot_x + reach, foot_y)], 255, width)
    return np.asarray(canvas.reduce(zoom))


def printed(digit: int, rng: random.Random) -> NDArray[np.uint8]:
    """Draws a digit in Pillow's default font. Print is rounder and more upright than MNIST."""
    canvas = Image.new("L", (100, 100))
    font = ImageFont.load_default(80)
    boldness = rng.randint(0, 4)
    ImageDraw.Draw(canvas).text((50, 50), str(digit), 255, font, "mm", stroke_width=boldness)
    return np.asarray(canvas.resize((rng.randint(44, 60), 50)))


def distorted(images: Tensor) -> Tensor:
    """Applies a random affine transform, and makes the strokes thinner or bolder."""
    count = len(images)
    reach = torch.tensor([[0.2, 0.3, 0.1], [0.2, 0.12, 0.1]])
    affine = torch.eye(2, 3) + reach * (torch.rand(count, 2, 3) - torch.rand(count, 2, 3))
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, align_corners=False)
    # Blurring gives each stroke a sloping edge, and a threshold then sets the stroke's width.
    soft = (images + 2 * functional.avg_pool2d(images, 3, stride=1, padding=1)) / 3
    soft /= soft.amax(dim=(2, 3), keepdim=True).clamp(min=1e-3)
    cut = 0.6 * torch.rand(count, 1, 1, 1)
    redrawn = ((soft - cut) / 0.4).clamp(0, 1)
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, images, redrawn)
