"""`convserve classify --csv`, and stopping in mid-run."""

import csv
import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve import InvalidImageError, Prediction, Result, Timing
from convserve.cli.classify_csv import CsvReport
from convserve_proto.files.cells import from_cell, to_cell
from shades import SHADES
from support import CONVSERVE, assert_refused, convserve, eventually, shade


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("many"), [shade(n) for n in range(SHADES)]
    for n in range(6000):
        (folder / f"{n:04}.png").write_bytes(images[n % SHADES] if n % 1000 else b"bad")
    return folder


@pytest.fixture(params=["local", "remote"])
def where(request, server, shades_bundle):
    remote = ["--target", server.target, "--model", "shades"]
    return ["--local", str(shades_bundle)] if request.param == "local" else remote


def rows(file):
    with file.open(newline="", encoding="utf-8") as text:
        return list(csv.DictReader(text))


def started(*arguments, **options):
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*CONVSERVE, "classify", *map(str, arguments)]
    return subprocess.Popen(command, preexec_fn=as_in_a_terminal, **options)


def test_resuming_after_each_kind_of_stop_gives_every_file_once(where, many, tmp_path):
    file, size = tmp_path / "out.csv", 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        # Nobody reads its JSON, so it can't finish before it is stopped.
        with started(
            many, *where, "--csv", file, "--resume", "--json", stdout=subprocess.PIPE
        ) as process:
            eventually(lambda size=size: file.exists() and file.stat().st_size > size + 999)
            process.send_signal(number)
            process.communicate()
        assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
        size = file.stat().st_size
    assert len(rows(file)) < 6000
    process = convserve(
        "classify", ".", many / "0007.png", *where, "--csv", file, "--resume", cwd=many
    )
    assert_refused(process, "6 could not be classified")
    assert [(Path(row["file"]).name, row["label"], bool(row["error"])) for row in rows(file)] == [
        (f"{n:04}.png", f"shade {n % SHADES}" if n % 1000 else "", not n % 1000)
        for n in range(6000)
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_json_valid(where, many, number):
    with started(many, *where, "--json", stdout=subprocess.PIPE) as process:
        first = process.stdout.read(50_000)
        process.send_signal(number)
        listed = json.loads(first + process.stdout.read())
    assert process.returncode == 128 + number
    assert [each["file"] for each in listed] == [f"{many}/{n:04}.png" for n in range(len(listed))]


def test_nothing_is_overwritten_without_force(shades_bundle, reds, tmp_path):
    (image := tmp_path / "a.png").write_bytes(shade(3))
    (file := tmp_path / "out.csv").write_text("mine\n")

    def classify(*options, model=shades_bundle):
        return convserve("classify", tmp_path, "--local", model, "--csv", file, *options)

    assert_refused(classify(), "--resume", "--force")
    assert_refused(classify("--resume"), "different columns")
    assert_refused(classify("--force", model="nothing"), "not a zoo model")
    assert file.read_text() == "mine\n"

    assert classify("--force", "--top-k", 2).returncode == 0
    ((row,), before) = rows(file), file.read_bytes()
    assert (row["file"], row["label"], row["index"]) == (str(image), "shade 3", "3")
    assert float(row["probability"]) == pytest.approx(0.564, abs=1e-3)
    assert row["label_2"] in ("shade 2", "shade 4")
    (tmp_path / "b.png").write_bytes(shade(4))
    assert_refused(classify("--resume"), "--top-k 2")
    assert_refused(
        classify("--resume", "--top-k", 2, model=reds), "shades version 1", "reds version 2"
    )
    assert file.read_bytes() == before


def test_one_command_writes_at_a_time(tmp_path):
    first = CsvReport(tmp_path / "out.csv", 1, resume=False, replace=False)
    first.add("a.png", InvalidImageError("bad"))
    with pytest.raises(Exception, match="Another command"):
        CsvReport(tmp_path / "out.csv", 1, resume=True, replace=False)
    first.close()
    with pytest.raises(click.UsageError):
        CsvReport(tmp_path / "out.csv", 1, resume=False, replace=False)


awkward = st.text("a=+-@'\" ,;\t\r\né\ufeff\udcff", min_size=1, max_size=6)


@given(st.lists(awkward, min_size=1, max_size=5, unique=True), st.data())
def test_a_file_cut_at_any_byte_resumes_to_the_same_file(tmp_path_factory, names, data):
    file = tmp_path_factory.getbasetemp() / "cut.csv"

    def run():
        report = CsvReport(file, 1, resume=True, replace=False)
        for name in report.missing(names):
            result = Result([Prediction(0, name, 0.5)], "m", 1, "fp32", "cpu", 1, Timing(0, 0, 0))
            report.add(name, result if len(name) % 2 else InvalidImageError(name))
        report.close()
        return file.read_bytes()

    file.unlink(missing_ok=True)
    whole = run()
    os.truncate(file, data.draw(st.integers(0, len(whole))))
    assert run() == whole
    for row in rows(file):
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row.values())


@given(awkward)
def test_a_cell_gives_its_text_back(text):
    assert from_cell(to_cell(text)) == text


def test_options_that_do_not_go_together(shades_bundle):
    for options, message in (
        (["--resume"], "needs --csv"),
        (["--force"], "needs --csv FILE or --embeddings"),
        (["--precision", "fast"], "needs --local"),
        (["--local", shades_bundle, "--target", "127.0.0.1:1"], "can't be used with --local"),
        (["--csv", "missing/out.csv"], "not a writable folder"),
    ):
        assert_refused(convserve("classify", "a.png", *options), message)
