"""The schema of a bundle's manifest.json, which docs/bundles.md describes.

Released bundles must keep opening: add fields with defaults, or raise FORMAT_VERSION and migrate.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# The latest format. Export writes the earliest one whose readers serve the bundle correctly.
FORMAT_VERSION = 2

# The rule for file and model names. It allows no path separators, so no name can escape a folder.
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,99}\Z"
NAME_RULE = "Use up to 100 letters, digits, '.', '_' and '-', starting with a letter or a digit."
Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
HeadName = Literal["softmax", "sigmoid"]
Side = Annotated[int, Meta(ge=1, le=4096)]


class Preprocessing(Struct, frozen=True, kw_only=True):
    """How an image becomes the network's input, (pixel / 255 - mean) / std."""

    height: Side
    width: Side
    channels: Literal[1, 3]
    # crop: scale the shorter side to `shorter_side`, then take a center crop.
    # squash: scale the whole image, without keeping its aspect ratio.
    # digit: find the ink, and frame it as MNIST does.
    fit: Literal["crop", "squash", "digit"]
    shorter_side: Side | None = None
    # How the crop's offset is rounded. torchvision rounds half to even, and transformers down.
    crop_rounding: Literal["nearest", "down"] = "nearest"
    interpolation: Literal["bilinear", "bicubic"]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError("mean and std need one value for each channel")
        if self.fit == "crop" and (self.shorter_side or 0) < max(self.height, self.width):
            raise ValueError("shorter_side must be at least the height and the width")
        if self.fit == "digit" and self.channels != 1:
            raise ValueError("the digit preprocessing needs exactly one channel")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one preprocessed image."""
        return self.height, self.width, self.channels


class GateResult(Struct, frozen=True, kw_only=True):
    """How a variant compared with FP32, on images that were not used to calibrate it."""

    images: int
    same_top1: int
    # These are None if the images had no labels.
    fp32_correct: int | None = None
    correct: int | None = None
    broken: int | None = None  # Images that only FP32 classified correctly.


class Variant(Struct, frozen=True, kw_only=True):
    """One precision of the network: small graph files that share one weights file."""

    plain_graph: Name  # Normalized float32 NCHW "input" to "logits".
    pixels_graph: Name  # uint8 NHWC "pixels" to "logits".
    cpu_graph: Name | None = None  # Replaces `pixels_graph` on CPUs, where it is faster.
    weights: Name
    known_logits: Name
    tolerance: float  # The largest `logit_distance` from the known logits that a server accepts.
    gate: GateResult | None = None

    def graph_for(self, device: str) -> str:
        """Returns the name of the pixel-input graph to run on this device."""
        return self.cpu_graph if self.cpu_graph and device == "cpu" else self.pixels_graph


class Provenance(Struct, frozen=True, kw_only=True):
    """Where the network came from."""

    architecture: str
    weights: str
    weights_sha256: str
    licence: str


class DraftChoice(Struct, frozen=True, kw_only=True):
    """The draft's confidence threshold, and the gate's result for the two networks together."""

    threshold: float  # The draft answers if its two highest logits are at least this far apart.
    passed_on: int  # How many of the gate's images the draft passed on to the main network.
    gate: GateResult


class Draft(DraftChoice, frozen=True, kw_only=True):
    """A small network with the same classes. Releases that predate drafts ignore it."""

    name: Name
    source: Provenance
    preprocessing: Preprocessing
    precision: str
    pixels_graph: Name
    weights: Name
    known_pixels: Name
    known_logits: Name
    tolerance: float


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int
    name: Name
    source: Provenance
    preprocessing: Preprocessing
    variants: dict[str, Variant]  # By precision. "fp32" is always present.
    head: HeadName = "softmax"  # Always softmax in format 1.
    draft: Draft | None = None
    known_pixels: Name
    sha256: dict[Name, str]  # The checksum of every other file in the bundle.
    labels: list[str]

    def __post_init__(self) -> None:
        if "fp32" not in self.variants:
            raise ValueError("the fp32 variant is missing")
        named = {self.known_pixels}
        for variant in self.variants.values():
            named |= {variant.plain_graph, variant.pixels_graph, variant.graph_for("cpu")}
            named |= {variant.weights, variant.known_logits}
        if draft := self.draft:
            named |= {draft.pixels_graph, draft.weights, draft.known_pixels, draft.known_logits}
        if unchecked := named - self.sha256.keys():
            raise ValueError(f"no checksum for {', '.join(sorted(unchecked))}")
