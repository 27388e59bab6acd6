"""The input to export: a network, with the preprocessing and labels of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from convserve_models.bundle import sha256_of
from convserve_models.bundle.manifest import HeadName, Preprocessing, Provenance
from convserve_models.cost.layers import sides
from convserve_models.errors import ModelError, first_few, summary
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.inference.session import Floats

NOT_STATED = "not stated"
USUAL_ADVICE = "Look for randomness, or for steps that depend on the batch size or on its values."


class Network(Protocol):
    """A source network. It takes normalized floats, [batch, channels, height, width]."""

    @property
    def reference(self) -> str:
        """The name that messages use for whatever computes `run`, such as "PyTorch"."""

    @property
    def advice(self) -> str:
        """What the user can do if the exported network's output differs from that of `run`."""

    def run(self, image: Floats) -> Floats:
        """Returns the source's own output for a batch of one image."""

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        """Returns a graph for any batch size, with one output and one input named "input"."""

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        """Writes layers.json, if the source knows more about its layers than the graph shows."""


@dataclass(frozen=True)
class Classifier:
    network: Network
    preprocessing: Preprocessing
    labels: list[str]
    source: Provenance
    bgr: bool = False  # The network takes BGR. The bundle still takes RGB.
    head: HeadName | None = None  # The head that the source's configuration specifies, if any.
    from_timm: bool = False  # If so, its classes may be in timm's folder order.
    # These are set only if they were made for exactly these weights and this preprocessing.
    int8_recipe_file: Path | None = None
    draft_file: Path | None = None

    def scores(self, image: Floats) -> Floats:
        """Returns the source's own output for one normalized RGB image."""
        return self.network.run((image[::-1].copy() if self.bgr else image)[np.newaxis]).ravel()


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The user's options for loading a model."""

    weights: Path | None = None
    weights_key: str = ""
    labels: Sequence[str] | None = None
    preprocessing: PreprocessingOptions = field(default_factory=PreprocessingOptions)

    def classifier(
        self,
        network: Network,
        recipe: Preprocessing,
        source: Provenance,
        known_labels: Sequence[str] | None = None,
    ) -> Classifier:
        """Runs the network on one image to count its classes, and checks the label count."""
        classes = _count_classes(network, recipe)
        labels = known_labels if self.labels is None else self.labels
        names = [str(name) for name in (range(classes) if labels is None else labels)]
        if len(names) != classes:
            raise ModelError(
                f"There are {len(names)} labels ({first_few(names)[:200] or 'none'}), but the "
                f"network has {classes} classes. Give one name for each class, in class order."
            )
        return Classifier(network, recipe, names, source, self.preprocessing.bgr)


def own_source(architecture: str, weights: Path) -> Provenance:
    checksum = sha256_of(weights)
    return Provenance(
        architecture=architecture, weights=weights.name, weights_sha256=checksum, licence=NOT_STATED
    )


def _count_classes(network: Network, recipe: Preprocessing) -> int:
    try:
        scores = network.run(np.zeros((1, recipe.channels, *recipe.shape[:2]), np.float32))
    except ModelError:
        raise
    except Exception as error:  # The user's code, or a library's, may raise anything.
        raise ModelError(
            f"The network can't take images of {recipe.height}x{recipe.width}x{recipe.channels}: "
            f"{summary(error)}. Check --preprocess, --size and --channels."
        ) from error
    if not scores.size or scores.size not in (1, *scores.shape):
        raise ModelError(
            f"The network's output for one image has the shape {sides(scores.shape)}. convserve "
            "serves only classifiers, which give one score for each class."
        )
    return scores.size
