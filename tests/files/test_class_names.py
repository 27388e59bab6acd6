import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve_proto.files.class_names import read_class_names
from convserve_proto.files.errors import DatasetError


@pytest.mark.parametrize(
    "text", [b"a\nb c\nd", b"\xef\xbb\xbfa\r\nb c\r\nd\r\n\r\n", b" a \rb c\t\rd\r"]
)
def test_lines_as_people_save_them(tmp_path, text):
    (tmp_path / "labels").write_bytes(text)
    assert read_class_names(tmp_path / "labels") == ["a", "b c", "d"]


@given(st.lists(st.text("019 aé[", min_size=1), min_size=1, max_size=12, unique=True), st.data())
def test_every_json_form_gives_the_names_in_class_order(tmp_path_factory, names, data):
    pairs = data.draw(st.permutations(list(enumerate(names))))
    file = tmp_path_factory.getbasetemp() / data.draw(st.sampled_from(["names.json", "names.txt"]))
    for content in (
        names,
        dict(pairs),
        {name: n for n, name in pairs},
        {n: [f"n{n:08}", name] for n, name in pairs},
        {"model_type": "resnet", "id2label": dict(pairs)},
    ):
        text = json.dumps(content, indent=2, ensure_ascii=False)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert read_class_names(file) == names


def test_a_folder_gives_torchvisions_order(tmp_path):
    import torchvision

    for name in ("ant", "Bee", "10", "2", "é"):
        (tmp_path / name).mkdir()
    (tmp_path / "notes.txt").touch()
    assert read_class_names(tmp_path) == torchvision.datasets.folder.find_classes(tmp_path)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a\n\nb", "Line 2"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        (b"{0: 'a',\n 1: 'b'}", "not valid JSON"),
        (b'{"1": "a", "2": "b"}', "no name for class 0"),
        (b'{"a": 0, "b": 0}', "no name for class 1"),
        (b'{"a": "b"}', "no class names"),
        (b'["a", null]', "no class names"),
    ],
)
def test_unusable_files(tmp_path, text, message):
    (tmp_path / "labels").write_bytes(text)
    with pytest.raises(DatasetError, match=message):
        read_class_names(tmp_path / "labels")
