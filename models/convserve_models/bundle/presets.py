"""The preprocessing presets, by the names that `--preprocess` takes."""

from msgspec.structs import replace

from convserve_models.bundle.manifest import Preprocessing

_IMAGENET = Preprocessing(
    height=224,
    width=224,
    channels=3,
    fit="crop",
    shorter_side=256,
    interpolation="bilinear",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
_UNIT = replace(_IMAGENET, fit="squash", shorter_side=None, mean=(0.0,) * 3, std=(1.0,) * 3)

PRESETS = {
    "imagenet": _IMAGENET,
    "imagenet-bicubic": replace(_IMAGENET, interpolation="bicubic"),
    "imagenet-235": replace(_IMAGENET, shorter_side=235, interpolation="bicubic"),
    "imagenet-squash": replace(_IMAGENET, fit="squash", shorter_side=None),
    "unit": _UNIT,
    "signed": replace(_UNIT, mean=(0.5,) * 3, std=(0.5,) * 3),
    "raw": replace(_UNIT, std=(1 / 255,) * 3),
    "digit": Preprocessing(
        height=32,
        width=32,
        channels=1,
        fit="digit",
        interpolation="bilinear",
        mean=(0.1,),
        std=(0.28,),
    ),
}
