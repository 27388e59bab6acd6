import os
import shutil
import subprocess
import sys
import venv

from support import ROOT, SEVEN, assert_refused


def test_the_base_install_contains_its_data_and_is_a_working_client(server, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", python]
    subprocess.run([*pip, "install", "--no-compile", ROOT], check=True)

    def run(*arguments):
        command = [tmp_path / "env/bin/convserve", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    process = run("classify", SEVEN, "--target", server.target, "--model", "lenet5", "--top-k", "1")
    assert process.stdout.split()[-1] == "7"
    assert_refused(run("serve", "lenet5"), "[cpu]")
    assert_refused(run("classify", SEVEN, "--local", "lenet5"), "[cpu]")
    (tmp_path / "digits/7").mkdir(parents=True)
    shutil.copy(SEVEN, tmp_path / "digits/7")
    process = run(
        "evaluate", "digits", "--target", server.target, "--model", "lenet5", "--html", "r.html"
    )
    assert (process.returncode, "Top-1: 100.0%" in process.stdout) == (0, True)
    assert_refused(run("export", "lenet5", "--out", "bundle"), "[cpu,export]")
    assert_refused(run("export", "own.onnx", "--out", "bundle"), "[cpu,onnx]")

    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not {"torch", "onnxruntime", "models", "server"} & {path.name for path in site.iterdir()}
    data = "convserve_models/zoo/data"
    assert {p.name for p in (site / data).iterdir()} == {
        p.name for p in (ROOT / "models" / data).iterdir()
    }


def test_the_demo_without_the_hub(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py"], env=env, text=True
    )
    assert "Using LeNet-5" in output
    assert output.partition("on cpu):")[2].split()[1] == "7"
