"""What is to be exported: a network, with the preprocessing and labels of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from convserve_models.bundle import sha256_of
from convserve_models.bundle.manifest import HeadName, Preprocessing, Provenance
from convserve_models.errors import ModelError, summary
from convserve_models.export.preprocessing import PreprocessingOptions
from convserve_models.inference.session import Floats

NOT_STATED = "not stated"
USUAL_ADVICE = "Look for randomness, or for steps that depend on the batch size or on its values."


class Network(Protocol):
    """Takes normalised floats, [batch, channels, height, width]."""

    @property
    def reference(self) -> str:
        """What gives the answers of `run`, for messages."""

    @property
    def advice(self) -> str:
        """What to do if the exported network does not give those answers."""

    def run(self, image: Floats) -> Floats:
        """The source's own answer for a batch of one."""

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        """For any batch size, with one output, and one input named "input"."""

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        """Writes what `inspect` could not learn from the graph, where that is known."""


@dataclass(frozen=True)
class Classifier:
    network: Network
    preprocessing: Preprocessing
    labels: list[str]
    source: Provenance
    bgr: bool = False  # The network takes blue first. The bundle takes RGB all the same.
    head: HeadName | None = None  # As the source's own configuration states it.
    from_timm: bool = False  # So it may have learned folders in timm's order.
    # Both were made for these very weights and this preprocessing.
    int8_recipe_file: Path | None = None
    draft_file: Path | None = None

    def scores(self, image: Floats) -> Floats:
        """The source's own answer for one normalised RGB image."""
        return self.network.run((image[::-1].copy() if self.bgr else image)[np.newaxis]).ravel()


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What the user says about a model, beside its name."""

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
        """Tries the network on one image, which shows how many classes it has."""
        classes = _count_classes(network, recipe)
        labels = known_labels if self.labels is None else self.labels
        names = [str(name) for name in (range(classes) if labels is None else labels)]
        if len(names) != classes:
            raise ModelError(
                f"There are {len(names)} labels, and the network has {classes} classes. Give one "
                f"name for each class, in class order. They start with {str(names[:3])[:200]}."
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
            f"The network gives values of shape {list(scores.shape)} for one image. convserve "
            "serves classifiers, which give one score for each class."
        )
    return scores.size
