"""An evaluation's results. `dataclasses.asdict` gives the JSON that docs/evaluation.md lists."""

from dataclasses import dataclass, field

from convserve_proto.statistics import Interval


@dataclass(frozen=True)
class EvaluatedModel:
    name: str
    version: int
    precision: str
    device: str
    draft: bool
    head: str

    def __str__(self) -> str:
        draft = ", with a draft network" if self.draft else ""
        return f"{self.name} v{self.version} ({self.precision} on {self.device}{draft})"


@dataclass(frozen=True)
class Unreadable:
    file: str
    error: str


@dataclass(frozen=True)
class ClassFigures:
    index: int
    label: str
    images: int
    predicted: int
    correct: int
    precision: float | None  # None for a class that was never predicted.
    recall: float | None  # None for a class with no images.


@dataclass(frozen=True)
class TagFigures(ClassFigures):
    average_precision: float | None


@dataclass(frozen=True)
class TagThreshold:
    """The precision and recall over all tags and images, at this probability threshold."""

    threshold: float
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Confusion:
    index: int
    label: str
    predicted_index: int
    predicted: str
    images: int


@dataclass(frozen=True)
class Threshold:
    """The figures that remain if the answers below this confidence are discarded."""

    confidence: float
    images: int
    kept: float
    top1: float | None


@dataclass(frozen=True)
class ConfidenceBin:
    images: int
    confidence: float  # The mean.
    top1: float


@dataclass(frozen=True)
class Mistake:
    file: str
    label: str
    predicted: str
    probability: float


@dataclass(frozen=True)
class Change:
    file: str
    label: str | None
    predicted: str
    against: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    model: EvaluatedModel
    same_class_names: bool
    agreement: float
    agreement_interval: Interval
    changed: list[Change]  # Every image on which the two models differ.
    # The rest need labels.
    top1: float | None = None
    mended: list[Change] = field(default_factory=list)  # Only the evaluated model is correct.
    broken: list[Change] = field(default_factory=list)  # Only the other model is correct.
    difference: float | None = None
    difference_interval: Interval | None = None
    p_value: float | None = None
    significant: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    model: EvaluatedModel
    data: str
    labels_from: str | None
    images: int  # How many images were classified. Every figure covers only these.
    unreadable: list[Unreadable]
    against: Comparison | None
    # The rest need labels.
    top1: float | None = None
    top1_interval: Interval | None = None
    top5: float | None = None
    top5_interval: Interval | None = None
    balanced_top1: float | None = None  # The mean of the classes' recalls.
    calibration_error: float | None = None
    classes: list[ClassFigures] = field(default_factory=list)  # Those labeled or predicted.
    confusions: list[Confusion] = field(default_factory=list)  # The most common first.
    thresholds: list[Threshold] = field(default_factory=list)
    reliability: list[ConfidenceBin] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)  # The most confident first.
    # These are set for a sigmoid head. A class in the fields above is then a combination of tags.
    mean_average_precision: float | None = None
    tags: list[TagFigures] = field(default_factory=list)
    tag_thresholds: list[TagThreshold] = field(default_factory=list)
