"""The report of `convserve inspect`. These classes are also the schema of its `--json` output."""

from typing import Literal

from msgspec import Struct

from convserve_models.bundle.manifest import Draft, GateResult, Preprocessing, Provenance
from convserve_models.cost.layers import Layer, Shape


class Timing(Struct, frozen=True, kw_only=True):
    """Milliseconds per image on one CPU core. Each part is a median, and the total is their sum."""

    runs: int
    total_ms: float
    layers_ms: dict[str, float]  # By name. A layer that has no kernel of its own is left out.
    other_ms: dict[str, float]  # Kernels that belong to no layer, by operator.
    overhead_ms: float  # The time between kernels, much of which the profiler itself causes.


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
    notes: list[str]  # Caveats about the figures, as sentences.
