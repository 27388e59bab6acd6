"""The manual's commands are read from its Markdown and run, and its links are followed."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from convserve import Client
from shades import SHADES, export_shades
from support import CAT, CONVSERVE, ROOT, eventually, needs, serving, shade

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]\d+)?")


def blocks(page, language):
    found = FENCE.findall((ROOT / page).read_text())
    return [text.replace("\\\n", "") for kind, text in found if kind == language]


def transcript(page):
    """Each command of the console blocks, as words, with the lines that are shown under it."""
    for block in blocks(page, "console"):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            yield shlex.split(command), [line for line in shown if line not in ("", "...")]


def run(words, server):
    """Runs a command against `server` in place of the default ports, and returns its output."""
    if server:
        words = [word.replace("localhost:8080", server.http_target) for word in words]
        words = [word.replace("127.0.0.1:50051", server.target) for word in words]
    program, *arguments = words
    if program == "convserve":
        if arguments[0] in ("classify", "evaluate", "bench") and "--local" not in arguments:
            arguments += ["--target", server.target]
        if arguments[0] == "bench":
            arguments += ["--duration", "0.5", "--warmup", "0"]
    start = {
        "convserve": CONVSERVE,
        "python": [sys.executable],
        "curl": ["curl", "--silent", "--fail-with-body", "--noproxy", "*"],
    }[program]
    process = subprocess.run(
        [*start, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "COLUMNS": "100"},
    )
    assert process.returncode == 0, f"{shlex.join(words)}\n{process.stdout}"
    return process.stdout


def wording(line):
    """A line without what differs between machines: its numbers, and the widths of its columns."""
    return " ".join(re.sub("─+", "─", NUMBER.sub("#", line)).split())


def top1_in(report):
    return float(re.search(r"Top-1: ([\d.]+)%", report)[1])


def default_version(server):
    """The version that answers, once the server has caught up with the model's folder."""
    folder = Path("repository/digits")
    versions = {int(path.name) for path in folder.glob("[0-9]")}
    with Client(server.target) as client:

        def answering():
            return client.classify("val/seven/1200.png").version

        eventually(lambda: {model.version for model in client.list_models()} == versions)
        eventually(lambda: answering() == int((folder / "promoted").read_text()))
        return answering()


def test_the_walkthrough_runs_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script,) = blocks("docs/walkthrough.md", "python")
    Path("finetune.py").write_text(script)
    server, reports, defaults = None, [], []
    with contextlib.ExitStack() as stack:
        for words, shown in transcript("docs/walkthrough.md"):
            if words[1] == "serve":
                server = stack.enter_context(serving(*words[2:]))
                continue
            output = run(words, server)
            printed = iter(map(wording, output.splitlines()))
            for line in shown:  # `in` uses the iterator up, so the order counts too.
                assert wording(line) in printed, f"{shlex.join(words)} printed:\n{output}"
            if words[1] == "evaluate":
                reports.append(output)
            if server and words[1] in ("export", "promote"):
                defaults.append(default_version(server))

    first, second = map(top1_in, reports)
    assert 85 < first < second
    assert defaults == [1, 1, 2, 1]  # Pinned, still pinned beside version 2, promoted, rolled back.


@needs("curl")
def test_the_examples_of_the_readme_and_the_http_reply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CAT.parent, "examples")
    for index in range(SHADES):
        for folder in (Path("photos"), Path("labeled-photos", f"shade {index}")):
            folder.mkdir(parents=True, exist_ok=True)
            for width in (24, 25):
                (folder / f"{index}-{width}.png").write_bytes(shade(index, (width, 20)))
    # A folder of bundles is preferred to the zoo model of the same name.
    export_shades(Path("resnet50/1").absolute())

    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True) for line in lines if line.startswith(("convserve", "curl"))
    ]
    (_, subcommand, *options), *others = commands
    assert subcommand == "serve"
    (example,) = blocks("README.md", "python")
    with serving(*options) as server:
        classified, reply, load, _, report = (run(words, server) for words in others)
        printed = run(["python", "-c", example], server)

    reply = json.loads(reply)
    best = reply["predictions"][0]
    assert reply["model"] == "resnet50"
    assert best["label"] in classified
    label, probability = printed.rsplit(maxsplit=1)
    assert (label, float(probability)) == (best["label"], pytest.approx(best["probability"]))
    assert "concurrency 8" in load
    assert len(Path("answers.csv").read_text().splitlines()) == 1 + 2 * SHADES
    assert top1_in(report) == 100
    assert "Same answer: 100.0%" in report

    documented = json.loads(blocks("docs/protocols.md", "json")[0])
    assert documented.keys() == reply.keys()
    assert documented["timing"].keys() == reply["timing"].keys()
    assert documented["predictions"][0].keys() == best.keys()


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
