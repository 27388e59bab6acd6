"""`convserve serve` as a process: what it takes, where it listens, and how it fails."""

import shutil
import subprocess
import sys

import psutil
import pytest

from convserve import Client, ConvserveError, UnavailableError
from convserve_models.export.destination import staged
from convserve_models.zoo import ZOO
from convserve_models.zoo.cache import cache_folder
from support import (
    ROOT,
    SERVER_ENV,
    SEVEN,
    assert_refused,
    convserve,
    has_cuda_provider,
    serving,
    shade,
    top1,
)


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    addresses = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


def test_telemetry_is_off_before_onnxruntime_is_imported():
    script = """
import os, sys
seen = []
sys.addaudithook(lambda event, args: event == "import" and args[0] == "onnxruntime"
                 and seen.append(os.environ["ORT_DISABLE_TELEMETRY"]))
os.environ["ORT_DISABLE_TELEMETRY"] = "0"
import convserve_server.app
print(seen, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['1'] False\n"


def test_a_zoo_name_is_exported_once_by_another_process(tmp_path):
    for first_use in (True, False):
        with (
            serving("lenet5", env={"CONVSERVE_CACHE": str(tmp_path)}) as server,
            Client(server.target) as client,
        ):
            assert client.classify(SEVEN).predictions[0].label == "7"
            assert ("Exporting" in server.log) == first_use
            if sys.platform == "linux":
                mapped = [part.path for part in psutil.Process(server.process.pid).memory_maps()]
                assert any("onnxruntime" in path for path in mapped)
                assert not any("libtorch" in path for path in mapped)


def test_a_repository_serves_its_highest_version_unless_one_is_pinned(shades_bundle, tmp_path):
    for version in ("2", "10"):
        shutil.copytree(shades_bundle, tmp_path / "reds" / version)
    with serving(tmp_path) as server, Client(server.target) as client:
        assert [(m.name, m.version) for m in client.list_models()] == [("reds", 2), ("reds", 10)]
        assert client.classify(shade(1)).version == 10
        assert client.classify(shade(1), version=2).version == 2


def test_fast_without_a_variant_serves_fp32_and_says_how_to_make_one(shades_bundle):
    with (
        serving(shades_bundle, env={"CONVSERVE_PRECISION": "fast"}) as server,
        Client(server.target) as client,
    ):
        assert client.classify(shade(1)).precision == "fp32"
        assert "--calibrate" in server.log


def test_a_second_server_does_not_share_the_port(server, shades_bundle):
    taken = {"--port": server.port, "--http-port": server.url.rpartition(":")[2]}
    for option, port in taken.items():
        process = convserve("serve", shades_bundle, option, port, env=SERVER_ENV)
        assert_refused(process, "already in use", option)
        assert process.stderr.count("\n") == 1


def test_the_default_http_port_being_taken_stops_no_grpc_server(server, shades_bundle):
    port = server.url.rpartition(":")[2]
    with serving(
        shades_bundle, env={"CONVSERVE_HTTP_PORT": ""}, default_http_port=int(port)
    ) as second:
        assert f"Port {port} is in use" in second.log
        assert second.http("/v1/models")[1]["models"][0]["name"] == "shades"


def test_refusals_at_start(shades_bundle, tmp_path):
    twin = shutil.copytree(shades_bundle, tmp_path / "twin")
    assert_refused(convserve("serve", "resnet51", env=SERVER_ENV), "resnet51", "resnet50")
    assert_refused(convserve("serve", shades_bundle, twin, env=SERVER_ENV), "both version 1")
    assert_refused(convserve("serve", tmp_path, env=SERVER_ENV), "twin is a bundle with no version")
    assert_refused(convserve("serve", ROOT / "examples", env=SERVER_ENV), "NAME/VERSION/")
    (twin / "model.weights").write_bytes(b"half")
    assert_refused(convserve("serve", twin, env=SERVER_ENV), "damaged", "model.weights")
    (twin / "manifest.json").write_text('{"format_version": 99}')
    assert_refused(convserve("serve", twin, env=SERVER_ENV), "format 99", "Upgrade")
    kubernetes = {"CONVSERVE_PORT": "tcp://127.0.0.1:50051"}
    assert_refused(convserve("serve", twin, env=kubernetes), "enableServiceLinks")


@pytest.mark.skipif(has_cuda_provider(), reason="needs the CPU build of onnxruntime")
def test_cuda_never_falls_back_to_the_cpu(shades_bundle):
    process = convserve("serve", shades_bundle, "--device", "cuda", env=SERVER_ENV)
    assert_refused(process, "no CUDA provider", "`cuda` extra")


@pytest.mark.parametrize("lasting", [False, True], ids=["one failure", "broken device"])
def test_a_failed_run_ends_the_server_only_if_known_answers_fail_too(shades_bundle, lasting):
    with (
        serving(shades_bundle, fault="Breaks" if lasting else "FailsOnce") as server,
        Client(server.target) as client,
    ):
        with pytest.raises(ConvserveError, match="See the server's log") as failure:
            client.classify(shade(63))
        assert "secret" not in str(failure.value)
        if lasting:
            assert server.process.wait(30) == 1
            assert "no longer works on cpu: secret detail" in server.log
        else:
            assert top1([client.classify(shade(1))]) == [1]


@pytest.mark.parametrize(("choice", "precision"), [("fp32", "fp32"), ("fast", "int8")])
def test_a_bundle_of_format_1_still_serves(choice, precision):
    """The fixture was written by the first release. Never export it again."""
    with (
        serving(ROOT / "tests/bundles/format-1", "--precision", choice) as server,
        Client(server.target) as client,
    ):
        result = client.classify(shade(9))
    assert (result.precision, result.predictions[0].label) == (precision, "shade 9")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("Dies", "worker thread has died"), ("Hangs", "running for over 0.5 s")],
)
def test_a_dead_or_stuck_worker_ends_the_server(shades_bundle, fault, cause):
    with serving(shades_bundle, fault=fault, stuck_seconds=0.5) as server:
        with Client(server.target, retries=0) as client, pytest.raises(UnavailableError):
            client.classify(shade(1))
        assert server.process.wait(30) == 1
        assert cause in server.log


def test_a_cache_entry_that_lacks_a_file_is_exported_again(lenet_bundle, bundle_cache):
    entry = shutil.copytree(lenet_bundle, cache_folder(ZOO["lenet5"]), dirs_exist_ok=True)
    (entry / "model.weights").unlink()
    (left := bundle_cache / f".partial-{'5e' * 16}").mkdir()
    (users_own := bundle_cache / ".partial-results").mkdir()
    with serving("lenet5") as server:
        assert "is damaged" in server.log
    assert ((entry / "model.weights").exists(), left.exists()) == (True, False)
    assert users_own.exists()


def test_an_export_under_way_is_not_taken_for_a_killed_one(tmp_path):
    with staged(tmp_path / "a", replace=False) as first, staged(tmp_path / "b", replace=False):
        assert first.exists()
