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


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "2 10 cents\n1 no\n0 red"),
        ("txt", "0: red\n1: no\n2: 10 cents"),
        ("txt", "1. red\n3. 10 cents\n2. no"),
        ("txt", "- red\n- no\n- 10 cents"),
        ("txt", "['red',\n 'no', \"10 cents\",]"),
        ("txt", "{1: 'no',\n 0: 'red', 2: '10 cents'}"),
        ("py", "CLASSES = ('red', 'no', '10 cents')"),
        ("csv", "2,10 cents\n0,red\n1,no"),
        ("csv", 'Class name;ID;Notes\n"no";1;a, b\nred;0;\n10 cents;2;c'),
        ("csv", "label\nred\nno\n10 cents"),
        ("csv", "My classes,\n,\nid,name\n0,red\n\n1,no\n2,10 cents"),
        ("csv", "red, no, 10 cents"),
        ("tsv", "nr\tnaam\n0\tred\n1\tno\n2\t10 cents"),
        ("yaml", "0: red\n1: no\n2: 10 cents"),
        ("yaml", "path: data\nnames:\n  1: no\n  0: red\n  2: 10 cents"),
        ("yml", "nc: 3\nnames: [red, no, 10 cents]"),
    ],
)
def test_forms_that_tools_write(tmp_path, suffix, text):
    (file := tmp_path / f"names.{suffix}").write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert read_class_names(file) == ["red", "no", "10 cents"]


@pytest.mark.parametrize("suffix", ["txt", "csv"])
@pytest.mark.parametrize(
    "names",
    [
        ["0 stars", "1 star", "2 stars"],
        ["1 euro", "2 cents"],
        ["10 cents", "5 pounds"],
        ["0-9", "10-19"],
        ["0.5 litre", "1.5 litres"],
        ["1", "0", "2"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
    ],
)
def test_names_that_only_look_like_more_stay_whole(tmp_path, suffix, names):
    (file := tmp_path / f"names.{suffix}").write_text("\n".join(names))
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
        (b"{0: 'a',\n 1: print('b')}", "not valid JSON or Python"),
        (b"2 dog\n1 cat", "class numbers or parts of the names"),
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
