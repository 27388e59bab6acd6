"""Reads images with their labels, for `evaluate`, `bench` and `export --calibrate`."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convserve_proto.files.errors import DatasetError
from convserve_proto.files.images import find_images
from convserve_proto.files.label_table import read_label_table
from convserve_proto.files.text import lines_of, read_text

_TABLE, _LIST = "labels.csv", "labels.txt"
_REMEDY = f"Use one subfolder for each class, or add a {_TABLE} with each path and label."


@dataclass(frozen=True)
class ImageSet:
    place: Path  # As the user gave it.
    paths: list[Path]
    # As the label file has them. Without one, each is the image's subfolder, or "" if it has none.
    labels: list[str]
    label_file: Path | None

    def classes(self, names: Sequence[str] | None) -> list[int]:
        """Returns each image's class number. Without `names`, the labels must be numbers.

        Raises DatasetError unless every image has exactly one of the model's classes.
        """
        if not any(self.labels):
            raise DatasetError(f"The images in {self.place} have no labels. {_REMEDY}")
        if self.label_file:
            for path, label in zip(self.paths, self.labels, strict=True):
                if len(tags := _split(label, names or ())) != 1:
                    raise DatasetError(
                        f"{self.label_file} gives {path} {len(tags)} labels. Give each image one, "
                        "unless the model is a tagger, which is exported with --head sigmoid."
                    )
        self._check_in_subfolders()
        table = self._table(self.labels, names)
        return [table[label] for label in self.labels]

    def tags(self, names: Sequence[str]) -> list[frozenset[int]]:
        """Returns each image's classes for a model with a sigmoid head, or raises DatasetError."""
        self._check_in_subfolders()
        if len(names) == 1:  # A binary classifier: one label means yes, and the other no.
            found = set(map(_composed, self.labels))
            yes = "1" if found <= {"0", "1"} else _composed(names[0])
            if len(found - {yes}) > 1:
                listed = ", ".join(map(repr, sorted(found)))[:200]
                raise DatasetError(
                    f"The model predicts whether an image is {names[0]!r}, but the labels in "
                    f"{self.place} are {listed}. Use that name and one other, or 1 and 0."
                )
            return [frozenset([0] * (_composed(label) == yes)) for label in self.labels]
        split = [_split(label, names) for label in self.labels]
        table = self._table([tag for tags in split for tag in tags], names)
        return [frozenset(table[tag] for tag in tags) for tags in split]

    def _check_in_subfolders(self) -> None:
        if not (self.label_file or all(self.labels)):
            stray = self.paths[self.labels.index("")]
            raise DatasetError(f"{stray} is not in a subfolder, so it has no label. {_REMEDY}")

    def _table(self, written: Sequence[str], names: Sequence[str] | None) -> dict[str, int]:
        """Maps each label to its class number."""
        labels = dict.fromkeys(written)
        known = [_composed(name) for name in names or ()]
        indices = {name: n for n, name in enumerate(known)}
        counts = Counter(known)
        by_name = {label: indices[key] for label in labels if (key := _composed(label)) in indices}
        by_number = {
            label: int(label)
            for label in labels
            if label.isdecimal() and len(label) < 10 and (not names or int(label) < len(names))
        }
        # If class names are themselves numbers, the labels must be all names or all class numbers.
        if len(by_name) < len(labels) and len(by_number) == len(labels):
            return by_number
        table = by_name if any(map(str.isdecimal, known)) else by_number | by_name
        where = (
            f"{self.label_file} has the label"
            if self.label_file
            else f"{self.place} has the subfolder"
        )
        for label in labels:
            if label not in table:
                raise DatasetError(f"{where} {label[:100]!r}, {_not_among(names)}")
            if counts[_composed(label)] > 1:
                raise DatasetError(
                    f"{where} {label!r}, which is the name of several classes. Use its number."
                )
        return table


def read_image_set(place: Path) -> ImageSet:
    """`place` is a folder of images, or a CSV file that lists them."""
    if not place.is_dir():
        if place.suffix.lower() not in (".csv", ".tsv"):
            raise DatasetError(f"{place} is neither a folder of images nor a CSV file of labels.")
        table = read_label_table(place)
        return ImageSet(place, [*table], [*table.values()], place)

    paths = [Path(path) for path in find_images(place)]
    if (file := place / _TABLE).exists():
        table = read_label_table(file)
        listed = {os.path.realpath(path) for path in table}
        if left_out := [path for path in paths if os.path.realpath(path) not in listed]:
            raise DatasetError(
                f"{file} has no line for {len(left_out):,} of the images, such as {left_out[0]}. "
                "Add them or, to use only those listed, give that file instead of the folder."
            )
        return ImageSet(place, [*table], [*table.values()], file)
    if (file := place / _LIST).exists():
        if len(labels := lines_of(read_text(file), file)) != len(paths):
            raise DatasetError(
                f"{file} has {len(labels)} labels for {len(paths)} images. It needs one line for "
                f"each image, in the order of their sorted paths. Or use a {_TABLE} with each path "
                "and label, in any order."
            )
        return ImageSet(place, paths, labels, file)
    depth = len(place.parts)
    folders = [path.parts[depth] if len(path.parts) > depth + 1 else "" for path in paths]
    return ImageSet(place, paths, folders, None)


def _split(label: str, names: Sequence[str]) -> list[str]:
    """Splits a label into its tags, unless the whole label is a class name."""
    tags = [tag for part in re.split("[;|]", label) if (tag := part.strip())]
    return [label] if len(tags) > 1 and label in names else tags


def _composed(text: str) -> str:
    """Normalizes accents, which macOS stores separately from their letters in folder names."""
    return unicodedata.normalize("NFC", text)


def _not_among(names: Sequence[str] | None) -> str:
    if not names:
        return "but this protocol provides no class names. Label the images by class number."
    examples = ", ".join(map(repr, names[:3]))
    return (
        f"which is not one of the model's classes. Use their names, such as {examples}, or their "
        f"numbers from 0 to {len(names) - 1}."
    )
