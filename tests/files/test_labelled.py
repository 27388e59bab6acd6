import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve_proto.files.errors import DatasetError
from convserve_proto.files.labelled import read_image_set

NAMES = ["cat", "café, noir", "dog"]
TRUTH = {"a b.jpg": 2, "day/1.png": 0, "day-2/1.png": 1}


def touch(folder, paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return folder


def labels_in(place, folder, names=NAMES):
    images = read_image_set(place)
    paths = (path.relative_to(folder).as_posix() for path in images.paths)
    return dict(zip(paths, images.classes(names), strict=True))


parts = st.text("a-._ Zé0", min_size=1, max_size=3).map(lambda part: "x" + part)


@given(
    st.sets(st.lists(parts, min_size=1, max_size=3).map(lambda p: "/".join(p) + ".png"), min_size=1)
)
def test_labels_txt_follows_the_paths_as_a_c_locale_sorts_them(paths):
    truth = {path: n for n, path in enumerate(sorted(paths, key=os.fsencode))}
    with tempfile.TemporaryDirectory() as scratch:
        folder = touch(Path(scratch), paths)
        (folder / "labels.txt").write_text("\n".join(map(str, truth.values())))
        assert labels_in(folder, folder, None) == truth


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nday-2/1.png,"café, noir"\nday/1.png,cat\na b.jpg,dog',
        "a b.jpg,2\n./day/1.png, 0\nday-2\\1.png,1\n\nday/1.png,0\n",
        "\ufeffMy labels;;\r\n;Class;File name\r\n0;dog;a b.jpg\r\n1;cat;day/1.png\r\n"
        "2;café, noir;day-2/1.png\r\n;;\r\n",
        "foto\tart\na b.jpg\tdog\nday/1.png\tcat\nday-2/1.png\tcafe\u0301, noir\n",
    ],
    ids=["plain", "no header", "spreadsheet", "tabs"],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    folder = touch(tmp_path / "val", TRUTH)
    for file in (folder / "labels.csv", tmp_path / "val.csv"):
        file.write_bytes(text.encode())
        assert labels_in(file, folder) == TRUTH
    assert labels_in(folder, folder) == TRUTH


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b.jpg,cat\nday/1.png,cat", "no line for 1 of the images"),
        ("a b.jpg,cat\na b.jpg,dog", "Line 2 .* earlier line"),
        ("path,label\ngone.png,cat", "Line 2 .* no such file"),
        ("path,label\n,cat", "Line 2 .* needs both"),
        ("path,label\na b.jpg,café, noir", "Line 2 .* quotes"),
        ("a b.jpg,cat,0.9", "columns .* not clear"),
        ("path,label", "lists no images"),
        ("a b.jpg,cat\nday/1.png,3\nday-2/1.png,cat", "'3', which is not one of"),
    ],
)
def test_a_csv_that_cannot_be_used(tmp_path, text, message):
    (touch(tmp_path, TRUTH) / "labels.csv").write_text(text)
    with pytest.raises(DatasetError, match=message):
        labels_in(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["1", "2"], ["2", "1", "3"], [1, 0]),
        (["0", "1", "2"], ["1", "2", "3"], [0, 1, 2]),
        (["2", "cat"], NAMES, [2, 0]),
        (["0", "3"], ["1", "2", "3"], "subfolder '0'"),
        (["cat", "may"], NAMES, "subfolder 'may'"),
        (["cat", "."], NAMES, "not in a subfolder"),
        (["crane"], ["crane", "crane"], "several classes"),
    ],
)
def test_subfolders_by_name_or_by_number(tmp_path, folders, names, expected):
    images = read_image_set(touch(tmp_path, [f"{folder}/x.png" for folder in folders]))
    if isinstance(expected, str):
        with pytest.raises(DatasetError, match=expected):
            images.classes(names)
    else:
        assert images.classes(names) == expected
