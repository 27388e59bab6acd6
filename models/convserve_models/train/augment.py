"""Variations on MNIST's digits, which make up for its narrow range of writers and pens."""

import math
import random

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional


def with_serifs(one: NDArray[np.uint8], chance: random.Random) -> NDArray[np.uint8]:
    """MNIST's ones are nearly all bare strokes. Print, and much of the world, adds a flag."""
    zoom, margin = 4, 6
    canvas = Image.fromarray(np.pad(one, margin))
    canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.BILINEAR)
    rows, columns = np.nonzero(np.asarray(canvas) >= 0.5 * one.max())
    height = rows[-1] - rows[0] + 1
    width = max(1, round(len(rows) / height * chance.uniform(0.6, 1)))
    top_x, top_y = columns[rows <= rows[0] + zoom].mean(), rows[0] + width / 2
    foot_x, foot_y = columns[rows >= rows[-1] - zoom].mean(), rows[-1] - width / 2

    pen = ImageDraw.Draw(canvas)
    angle, length = math.radians(chance.uniform(15, 60)), height * chance.uniform(0.2, 0.5)
    flag_end = top_x - length * math.cos(angle), top_y + length * math.sin(angle)
    pen.line([(top_x, top_y), flag_end], 255, width)
    if chance.random() < 0.4:
        reach = height * chance.uniform(0.2, 0.35)
        pen.line([(foot_x - reach, foot_y), (foot_x + reach, foot_y)], 255, width)
    return np.asarray(canvas.reduce(zoom))


def printed(digit: int, chance: random.Random) -> NDArray[np.uint8]:
    """In Pillow's own typeface, at some weight. Print is rounder and more upright than MNIST."""
    canvas = Image.new("L", (100, 100))
    font, boldness = ImageFont.load_default(80), chance.randint(0, 4)
    ImageDraw.Draw(canvas).text((50, 50), str(digit), 255, font, "mm", stroke_width=boldness)
    return np.asarray(canvas.resize((chance.randint(44, 60), 50)))


def distorted(images: Tensor) -> Tensor:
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
