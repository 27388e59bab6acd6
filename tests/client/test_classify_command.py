import json

import pytest

from support import assert_refused, convserve, shade


@pytest.fixture
def classify(server):
    return lambda *args: convserve(
        "classify", "--target", server.target, "--model", "shades", *args
    )


def test_folders_are_walked_and_a_bad_file_does_not_stop_the_rest(classify, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    files = {
        "a.PNG": shade(1),
        "b.jpg": b"text",
        "sub/c.png": shade(3),
        "._a.png": b"",
        "notes.txt": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    process = classify(tmp_path, tmp_path / "gone.png", "--json", "--top-k", 2)
    first, bad, nested, gone = json.loads(process.stdout)
    assert first["file"] == str(tmp_path / "a.PNG")
    assert (first["model"], first["precision"], len(first["predictions"])) == ("shades", "fp32", 2)
    assert [r["predictions"][0]["label"] for r in (first, nested)] == ["shade 1", "shade 3"]
    assert "not a JPEG" in bad["error"]
    assert "No such file" in gone["error"]
    assert_refused(process, "Classified 2 of 4")


def test_the_table_shows_a_name_as_text(classify, tmp_path):
    (tmp_path / "[bold]\x1b[2J.png").write_bytes(shade(8))
    process = classify(tmp_path, "--top-k", 1)
    header, row = process.stdout.splitlines()
    assert (process.returncode, header.split()) == (0, ["File", "Probability", "Label"])
    assert r"[bold]\x1b[2J.png" in row
    assert row.endswith("%  shade 8")


def test_failures_of_the_whole_run(classify, tmp_path):
    assert_refused(classify(tmp_path), "contains no files")
    (tmp_path / "a.png").write_bytes(shade(1))
    process = classify(tmp_path, "--model", "other", "--json")
    assert_refused(process, "no model 'other'")
    assert json.loads(process.stdout) == []


def test_skipped_files_are_counted(shades_bundle, tmp_path):
    for name in ("a.hif", "b.CR2", "c.cr2", "notes", ".hidden"):
        (tmp_path / name).write_bytes(shade(3))
    process = convserve("classify", tmp_path, "--local", shades_bundle)
    assert "3 of the files, which are not images (.cr2, no suffix)." in process.stderr
    assert "Classified 1 of 1" in process.stderr
