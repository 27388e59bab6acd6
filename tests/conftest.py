import contextlib
import os
import shutil
from pathlib import Path

import hypothesis
import pytest

from convserve import Client
from convserve_models.errors import ModelError
from convserve_models.zoo import zoo_model
from shades import export_shades
from support import ROOT, Blocking, convserve, has_cuda_provider, serving

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        has_cuda_provider() and Path("/dev/nvidiactl").exists()
    ):
        pytest.skip("needs an NVIDIA GPU and the cuda extra")


@pytest.fixture(scope="session", autouse=True)
def bundle_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVSERVE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("CONVSERVE_TEST_DATA", ROOT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: see docs/development.md")
    return folder


@pytest.fixture(scope="session")
def resnet18_weights():
    from convserve_models.weights.published import fetch_published

    try:
        return fetch_published(zoo_model("resnet18"))
    except ModelError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("needs Hugging Face, which can't be reached")


@pytest.fixture(scope="session")
def shades_bundle(tmp_path_factory):
    return export_shades(tmp_path_factory.mktemp("bundles") / "shades")


@pytest.fixture(scope="session")
def lenet_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "lenet5"
    process = convserve("export", "lenet5", "--out", folder, env={"HF_HUB_OFFLINE": "1"})
    assert process.returncode == 0, process.stderr
    return folder


@pytest.fixture(scope="session")
def server(shades_bundle, lenet_bundle):
    with serving(shades_bundle, lenet_bundle) as running:
        yield running


@pytest.fixture(scope="session")
def reds(shades_bundle, tmp_path_factory):
    """A model's folder. Its version 2 takes each shade from 20 to 59 for the next one."""
    folder = tmp_path_factory.mktemp("repository") / "reds"
    shutil.copytree(shades_bundle, folder / "1")
    export_shades(folder / "2", gain=1.025)
    return folder


@pytest.fixture(scope="session")
def versions(reds):
    with serving(reds) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.target) as connected:
        yield connected


@pytest.fixture
def gate(tmp_path):
    """While this file exists, a server with the Gated fault finishes no batch."""
    (file := tmp_path / "gate").touch()
    return file


@pytest.fixture
def gated(shades_bundle, gate):
    @contextlib.contextmanager
    def start(*options):
        with serving(shades_bundle, *options, env={"GATE": str(gate)}, fault="Gated") as running:
            try:
                yield running
            finally:
                gate.unlink(missing_ok=True)

    return start


@pytest.fixture(params=[Client, Blocking], ids=["Client", "AsyncClient"])
def connect(request):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(request.param(*args, **options))
        )
