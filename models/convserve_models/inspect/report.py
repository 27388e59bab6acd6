"""All that `convserve inspect` finds. Encoded, it is the output of `--json`."""

from typing import Literal

from msgspec import Struct

from convserve_models.bundle.manifest import Draft, GateResult, Preprocessing, Provenance
from convserve_models.cost.layers import Layer, Shape


class Timing(Struct, frozen=True, kw_only=True):
    """Milliseconds for an image on one CPU core. Each part is a median, and they add up."""

    runs: int
    total_ms: float
    layers_ms: dict[str, float]  # By name. A layer that has no kernel of its own is left out.
    other_ms: dict[str, float]  # Kernels that are no layer's, by operator.
    overhead_ms: float  # Between kernels, much of it the profiler's own.


class VariantFacts(Struct, frozen=True, kw_only=True):
    weights_bytes: int
    gate: GateResult | None


class BundleFacts(Struct, frozen=True, kw_only=True):
    source: Provenance
    classes: int
    preprocessing: Preprocessing
    variants: dict[str, VariantFacts]  # By precision.
    draft: Draft | None


class Report(Struct, frozen=True, kw_only=True):
    model: str
    counted_from: Literal["definition", "graph"]
    input_shape: Shape
    parameters: int
    multiply_adds: int
    layers: list[Layer]
    timings: dict[str, Timing]  # By precision.
    bundle: BundleFacts | None
    notes: list[str]  # What a reader must know to read the figures rightly.
