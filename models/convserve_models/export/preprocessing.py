"""Determines the preprocessing, from the user's options and what is known about the weights."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.bundle.presets import PRESETS
from convserve_models.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """The options of `convserve export`. Each one that is given overrides the preset."""

    preset: str | None = None
    size: tuple[int, int] | None = None  # Height and width.
    shorter_side: int | None = None
    crop_rounding: str | None = None
    squash: bool = False
    interpolation: str | None = None
    channels: int | None = None
    mean: tuple[float, ...] | None = None  # This and `std` are in the network's channel order.
    std: tuple[float, ...] | None = None
    pixel_max: float = 1  # The value of white on the scale of `mean` and `std`.
    bgr: bool = False

    def resolve(self, known: Preprocessing | None, subject: str, hint: str = "") -> Preprocessing:
        """Applies the options to the preset, or else to the weights' `known` preprocessing.

        If there is neither, the options must be complete.
        """
        if self.preset and self.preset not in PRESETS:
            raise ModelError(
                f"There is no preset {self.preset!r}. Use one of {', '.join(PRESETS)}."
            )
        if not (base := PRESETS[self.preset] if self.preset else known):
            self._check_complete(subject, hint)
            base = PRESETS["unit"]

        channels = self.channels or base.channels
        if self.bgr and channels != 3:
            raise ModelError("--bgr needs three channels.")
        fields: dict[str, Any] = self._geometry(base) | {
            "channels": channels,
            "interpolation": self.interpolation or base.interpolation,
            "mean": self._per_channel(self.mean, base.mean, channels),
            "std": self._per_channel(self.std, base.std, channels),
        }
        if not all(0 <= value <= 1 for value in fields["mean"]):
            raise ModelError(
                "--mean must be from 0 to 1. If it is on a scale of 0 to 255, add --pixel-max 255."
            )
        if not all(0 < value < math.inf for value in fields["std"]):
            raise ModelError("--std must be greater than 0.")
        try:
            return msgspec.convert(fields, Preprocessing)
        except msgspec.ValidationError as error:
            raise ModelError(f"The preprocessing is not valid: {error}.") from error

    def _check_complete(self, subject: str, hint: str) -> None:
        needed = {
            "--size": self.size,
            "--shorter-side (or --squash)": self.shorter_side or self.squash,
            "--mean": self.mean,
            "--std": self.std,
        }
        if missing := [option for option, value in needed.items() if not value]:
            raise ModelError(
                f"The preprocessing of {subject} is not known. Give the one it was trained with, "
                "as "
                f"--preprocess PRESET ({', '.join(PRESETS)}). If none fits, give "
                f"{', '.join(missing)}. {hint}".strip()
            )

    def _geometry(self, base: Preprocessing) -> dict[str, Any]:
        height, width = self.size or (base.height, base.width)
        fit, shorter_side = base.fit, base.shorter_side
        if self.squash and self.shorter_side:
            raise ModelError("Give --squash or --shorter-side, not both.")
        if self.squash:
            fit, shorter_side = "squash", None
        elif self.shorter_side:
            fit, shorter_side = "crop", self.shorter_side
        elif shorter_side:  # The crop still covers the same share of the image.
            shorter_side = round(shorter_side * max(height, width) / max(base.height, base.width))
        rounding = (self.crop_rounding or base.crop_rounding) if shorter_side else "nearest"
        placing = {"fit": fit, "shorter_side": shorter_side, "crop_rounding": rounding}
        return {"height": height, "width": width, **placing}

    def _per_channel(
        self, given: tuple[float, ...] | None, otherwise: tuple[float, ...], channels: int
    ) -> tuple[float, ...]:
        values = tuple(value / self.pixel_max for value in given) if given else otherwise
        if len(set(values)) == 1:
            return values[:1] * channels
        return values[::-1] if given and self.bgr else values


def as_options(recipe: Preprocessing, bgr: bool = False) -> str:
    """Returns the command-line options that give exactly this preprocessing."""
    if recipe == PRESETS["digit"]:
        return "--preprocess digit"
    size = recipe.height if recipe.height == recipe.width else f"{recipe.height}x{recipe.width}"
    fit = {
        "crop": f"--shorter-side {recipe.shorter_side}",
        "squash": "--squash",
        "digit": "--preprocess digit",
    }[recipe.fit]
    fit += " --crop-rounding down" * (recipe.crop_rounding == "down")
    mean, std = (
        ",".join(repr(float(value)).removesuffix(".0") for value in values[:: -1 if bgr else 1])
        for values in (recipe.mean, recipe.std)
    )
    channels = " --channels 1" * (recipe.channels == 1) + " --bgr" * bgr
    return (
        f"--size {size} {fit} --interpolation {recipe.interpolation}{channels} --mean {mean} "
        f"--std {std}"
    )
