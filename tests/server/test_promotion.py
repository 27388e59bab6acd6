"""`convserve promote`, under a running server and across restarts."""

import shutil

import pytest

import convserve
from convserve_models.bundle.promotion import promoted_version
from shades import SHADES, export_shades
from support import assert_refused, eventually, serving, shade, under_load
from support import convserve as command


@pytest.fixture
def model(shades_bundle, tmp_path):
    return shutil.copytree(shades_bundle, tmp_path / "repository/reds/1").parent


def test_a_new_version_waits_to_be_promoted_and_can_be_rolled_back(model):
    assert command("promote", model, 1).returncode == 0
    with serving(model.parent) as server, convserve.Client(server.target, retries=0) as client:

        def default():
            return client.classify(shade(1)).version

        with under_load(lambda n: default()) as versions:
            export_shades(model / "2", order=range(SHADES)[::-1])
            eventually(lambda: [m.is_default for m in client.list_models()] == [True, False])
            assert client.classify(shade(1), version=2).predictions[0].index == SHADES - 2
        assert set(versions) == {1}
        assert (client.labels()[0], client.labels(version=2)[0]) == ("shade 0", "shade 63")

        assert "changes the classes" in command("promote", model, 2).stderr
        eventually(lambda: default() == 2)
        assert "WARNING Version 2 of reds changes the classes: class 0 is 'shade 63'" in server.log
        assert server.metric("convserve_default_version", model="reds") == 2
        assert "in place of version 2" in command("promote", model, 1).stderr
        eventually(lambda: default() == 1)

        (model / "promoted").write_text("two")
        eventually(lambda: "does not contain a version number" in server.log)
        assert default() == 1
        (model / "promoted").unlink()
        eventually(lambda: default() == 2)


@pytest.mark.parametrize(("promoted", "default"), [(3, 3), (4, 3)])
def test_a_restart_and_load_never_take_a_version_past_the_promoted_one(model, promoted, default):
    for version in "35":
        shutil.copytree(model / "1", model / version)
    (model / "promoted").write_text(str(promoted))
    with (
        serving(model) as server,
        convserve.Client(server.target) as client,
        convserve.load(model) as local,
    ):
        assert [each.classify(shade(1)).version for each in (client, local)] == [default] * 2
        assert ("is promoted, but is not loaded" in server.log) == (promoted != default)


def test_only_a_whole_version_is_promoted(model):
    assert_refused(command("promote", model, 2), "no version 2. Its versions are: 1")
    assert_refused(command("promote", model.parent, 1), "one model's folder")
    (model / "1/model.weights").write_bytes(b"half")
    assert_refused(command("promote", model, 1), "damaged")
    assert promoted_version(model) is None


def test_the_record_may_be_saved_by_an_editor(model):
    (model / "promoted").write_bytes("\ufeff 12 \r\n\r\n".encode())
    assert promoted_version(model) == 12
