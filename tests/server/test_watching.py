"""A folder of bundles that changes under a running server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from convserve import Client, ModelNotFoundError
from shades import SHADES
from support import (
    SERVER_ENV,
    assert_refused,
    convserve,
    eventually,
    serving,
    shade,
    top1,
    under_load,
)


@pytest.fixture
def repository(shades_bundle, tmp_path):
    shutil.copytree(shades_bundle, tmp_path / "repository/reds/1")
    return tmp_path / "repository"


def loaded(client):
    return [(model.name, model.version) for model in client.list_models()]


def test_versions_come_and_go_under_load(repository, shades_bundle):
    with serving(repository) as server, Client(server.target, retries=0) as client:

        def call(n):
            result = client.classify(shade(n % SHADES), "reds")
            assert top1([result]) == [n % SHADES]
            return result.version

        with under_load(call) as versions:
            eventually(lambda: versions)
            shutil.copytree(shades_bundle, repository / "reds/2")
            shutil.copytree(shades_bundle, repository / "more/7")
            eventually(lambda: loaded(client) == [("more", 7), ("reds", 1), ("reds", 2)])
            assert client.classify(shade(1), "reds", version=1).version == 1
            shutil.rmtree(repository / "reds/1")
            shutil.rmtree(repository / "more")
            eventually(lambda: loaded(client) == [("reds", 2)])
        assert (versions[0], versions[-1]) == (1, 2)
        assert server.metric("convserve_model_info") == 1
        with pytest.raises(ModelNotFoundError, match="Its versions are: 2"):
            client.classify(shade(1), "reds", version=1)


def test_a_half_copied_version_waits_while_the_old_one_serves(repository, shades_bundle):
    with serving(repository) as server, Client(server.target) as client:
        partial = shutil.copytree(shades_bundle, repository / "reds/2")
        (partial / "model.weights").write_bytes(b"half")
        shutil.rmtree(repository / "reds/1")
        eventually(lambda: "model.weights does not match" in server.log)
        assert server.metric("convserve_rejected_bundles") == 1
        shutil.copytree(shades_bundle, repository / "other/1")
        eventually(lambda: ("other", 1) in loaded(client))  # So it has looked again since.
        assert client.classify(shade(1), "reds").version == 1

        shutil.copy(shades_bundle / "model.weights", partial)
        eventually(lambda: loaded(client) == [("other", 1), ("reds", 2)])
        assert server.metric("convserve_rejected_bundles") == 0
        assert server.log.count("does not match") == 1


def test_a_version_that_is_overwritten_in_place(repository):
    manifest = repository / "reds/1/manifest.json"
    with serving(repository) as server, Client(server.target) as client:
        text = manifest.read_text()
        manifest.write_text(json.dumps({"format_version": 99}))
        eventually(lambda: "Upgrade convserve" in server.log)
        assert client.classify(shade(1)).predictions[0].label == "shade 1"
        manifest.write_text(text.replace("shade 1", "dark 1"))
        eventually(lambda: client.classify(shade(1)).predictions[0].label == "dark 1")

        shutil.copytree(manifest.parent, repository / "blues")
        eventually(lambda: "blues is a bundle with no version" in server.log)
        repository.rename(repository.with_name("unmounted"))
        eventually(lambda: "can't be read" in server.log)
        assert top1([client.classify(shade(2))]) == [2]


def test_at_start_a_bad_version_is_fatal_only_if_nothing_can_be_served(repository, shades_bundle):
    (shutil.copytree(shades_bundle, repository / "reds/2") / "model.onnx").unlink()
    for stray in ("reds/2.bak", "unversioned", "bad name/1"):
        shutil.copytree(shades_bundle, repository / stray)
    shutil.copytree(repository / "reds/2", repository / "broken/1")
    with serving(repository) as server, Client(server.target) as client:
        assert loaded(client) == [("reds", 1)]
        assert server.metric("convserve_rejected_bundles") == 5
        assert "model.onnx is missing" in server.log
    shutil.rmtree(repository / "reds/1")
    assert_refused(convserve("serve", repository, env=SERVER_ENV), "model.onnx is missing")


def test_a_vanished_folder_does_not_freeze_the_others(repository, shades_bundle, tmp_path):
    shutil.copytree(shades_bundle, tmp_path / "blues/1")
    with serving(tmp_path / "blues", repository) as server, Client(server.target) as client:
        (tmp_path / "blues").rename(tmp_path / "unmounted")
        eventually(lambda: "blues can't be read" in server.log)
        shutil.copytree(shades_bundle, repository / "reds/2")
        eventually(lambda: loaded(client) == [("blues", 1), ("reds", 1), ("reds", 2)])


def test_an_emptied_repository_is_not_ready_and_a_restart_waits(repository, shades_bundle):
    with serving(repository) as server, ThreadPoolExecutor() as thread:
        shutil.rmtree(repository / "reds")
        eventually(lambda: server.http("/readyz")[0] == 503)
        server.process.terminate()
        server.process.wait(30)

        def refill():
            with Client(server.target, retries=10) as client:
                assert eventually(lambda: client.list_models() == [])
            shutil.copytree(shades_bundle, repository / "reds/3")

        refilled = thread.submit(refill)
        with serving(repository, "--port", server.port) as again:
            refilled.result()
            assert again.http("/readyz")[0] == 200


def test_an_unloaded_model_frees_its_memory_though_a_stream_stays_open(repository, tmp_path):
    import torch

    from networks import export_network

    wide = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(768, 30_000), torch.nn.Linear(30_000, SHADES)
    )
    export_network(wide, tmp_path / "wide")  # 100 MB.
    with serving(repository) as server, Client(server.target) as client:

        def megabytes():
            return psutil.Process(server.process.pid).memory_info().rss / 1e6

        before = megabytes()
        shutil.copytree(tmp_path / "wide", repository / "reds/2")
        eventually(lambda: len(loaded(client)) == 2)
        stream = client.classify_many([shade(1)] * 3)
        assert next(stream).version == 2
        assert megabytes() > before + 90
        shutil.rmtree(repository / "reds/2")
        eventually(lambda: megabytes() < before + 40)
