"""The results. `dataclasses.asdict` gives the JSON that docs/evaluation.md lists."""

from dataclasses import dataclass, field

from convserve_proto.statistics import Interval


@dataclass(frozen=True)
class Ran:
    name: str
    version: int
    precision: str
    device: str
    draft: bool
    head: str

    def __str__(self) -> str:
        draft = ", with a draft" if self.draft else ""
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
    """Over all tags of all pictures, if a tag counts as present from this probability."""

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
    """What is left if answers under this confidence are set aside."""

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
    model: Ran
    same_class_names: bool
    agreement: float
    agreement_interval: Interval
    changed: list[Change]  # Every picture on which the two differ.
    # The rest need labels.
    top1: float | None = None
    mended: list[Change] = field(default_factory=list)  # Only the evaluated model is right.
    broken: list[Change] = field(default_factory=list)
    difference: float | None = None
    difference_interval: Interval | None = None
    p_value: float | None = None
    significant: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    model: Ran
    data: str
    labels_from: str | None
    images: int  # Those that were answered, which all figures are of.
    unreadable: list[Unreadable]
    against: Comparison | None
    # The rest need labels.
    top1: float | None = None
    top1_interval: Interval | None = None
    top5: float | None = None
    top5_interval: Interval | None = None
    balanced_top1: float | None = None  # The mean of the classes' recalls.
    calibration_error: float | None = None
    classes: list[ClassFigures] = field(default_factory=list)  # Those labelled or predicted.
    confusions: list[Confusion] = field(default_factory=list)  # The commonest first.
    thresholds: list[Threshold] = field(default_factory=list)
    reliability: list[ConfidenceBin] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)  # The most confident first.
    # With a sigmoid head. A class, above, is then a combination of tags.
    mean_average_precision: float | None = None
    tags: list[TagFigures] = field(default_factory=list)
    tag_thresholds: list[TagThreshold] = field(default_factory=list)
