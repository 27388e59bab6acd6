"""Checks the deployment files with the programs that will read them."""

import base64
import contextlib
import json
import re
import subprocess
import time
import tomllib
from urllib.parse import urlencode

import pytest
import trustme
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from convserve.cli import main
from support import ROOT, Server, eventually, free_port, needs, running, shade, under_load

DEPLOY = ROOT / "deploy"


def output(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def options_of(arguments):
    """Parses a command line with the real command's parser."""
    name, *rest = arguments
    return main.commands[name].make_context(name, rest).params


@needs("docker-compose")
def test_compose(tmp_path):
    config = output("docker-compose", "--profile=*", "config", "--format=json")
    services = json.loads(config)["services"]
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}
    assert len({port["published"] for port in published}) == len(published)
    assert {name for name, s in services.items() if "profiles" not in s} == {"export", "server"}
    targets = re.findall(r"^FROM .* AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert {s["build"]["target"] for s in services.values() if "build" in s} <= set(targets)
    bench = [word.replace("/reports", str(tmp_path)) for word in services["bench"]["command"]]
    assert options_of(bench)["target"] == "server:50051"
    for name in ("server", "gpu", "replica"):
        options = options_of(services[name]["command"])
        grace = int(services[name]["stop_grace_period"].removesuffix("s"))
        assert options["drain_delay"] + options["drain_timeout"] < grace


@pytest.mark.parametrize(("image", "extra"), [("cpu", "cpu"), ("cuda", "cuda"), ("export", "timm")])
def test_the_pins_meet_the_projects_requirements(image, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (DEPLOY / f"pins/{image}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines)
    wanted = [*project["dependencies"], f"convserve[{extra}]"]
    for requirement in map(Requirement, wanted):
        if requirement.name == "convserve":
            wanted += [r for e in requirement.extras for r in project["optional-dependencies"][e]]
        else:
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert ("torch" in pins) == (image == "export")


@needs("promtool")
def test_the_alerts_fire_and_use_metrics_that_exist(server, client):
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    client.classify(shade(1), "shades")
    exposed = server.http("/metrics")[1].decode()
    output("promtool", "check", "metrics", input=exposed)
    used = re.findall(r"convserve_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())
    # A draft's metrics are declared, but have no series on a server without one.
    assert set(used) <= set(re.findall(r"^(?:# TYPE )?(\w+)", exposed, re.MULTILINE))


@needs("prometheus")
def test_each_of_the_dashboards_queries_has_data(server, client, tmp_path):
    scraped = {"job_name": "convserve", "static_configs": [{"targets": [server.http_target]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scraped]}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    panels = json.loads((DEPLOY / "grafana/dashboards/convserve.json").read_text())["panels"]
    prometheus = Server(None, None, url=f"http://127.0.0.1:{free_port()}")

    def has_data(panel):
        query = panel["targets"][0]["expr"].replace("$model", "shades")
        body = urlencode({"query": query.replace("$__rate_interval", "1m")}).encode()
        with contextlib.suppress(OSError):  # It is still starting.
            status, reply = prometheus.http("/api/v1/query", body)
            assert status in (200, 503), reply
            return status == 200 and any(
                each["value"][1] != "NaN" for each in reply["data"]["result"]
            )

    def traffic(n):
        time.sleep(0.02)
        list(client.classify_many([shade(n % 8)], "shades"))
        server.http("/v1/models/shades/classify", b"bad")

    options = f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"
    with (
        running("prometheus", *options, f"--web.listen-address={prometheus.http_target}"),
        under_load(traffic, threads=1),
    ):
        for panel in panels:
            eventually(lambda panel=panel: has_data(panel))


@needs("grpcurl")
def test_grpcurl_lists_and_calls_through_reflection(server):
    grpcurl = "grpcurl", "-plaintext"
    assert "convserve.v1.Classifier" in output(*grpcurl, server.target, "list")
    request = {
        "query": {"model": "shades"},
        "image": {"encoded": base64.b64encode(shade(9)).decode()},
    }
    reply = output(
        *grpcurl, "-d", json.dumps(request), server.target, "convserve.v1.Classifier/Classify"
    )
    assert json.loads(reply)["predictions"][0]["label"] == "shade 9"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Does dry runs on a real API server, which checks pods against the restricted profile."""
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := folder / "cert.pem")
    issued.private_key_pem.write_to_path(key := folder / "key.pem")
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = f"http://127.0.0.1:{free_port()}"
    peers = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    client = [
        *("kubectl", f"--server=https://127.0.0.1:{port}", "--token=token"),
        *(f"--certificate-authority={ca}", f"--cache-dir={folder}", "--kubeconfig=/dev/null"),
    ]
    with (
        running(
            *("etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        ),
        running(
            *("kube-apiserver", f"--etcd-servers={etcd}", f"--token-auth-file={folder}/tokens"),
            *("--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        ),
    ):
        restricted = "pod-security.kubernetes.io/warn=restricted"
        label = [*client, "label", "namespace", "default", restricted]
        eventually(lambda: subprocess.run(label, capture_output=True).returncode == 0)
        strictly = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        yield lambda *arguments, **options: output(*client, *arguments, *strictly, **options)


@needs("kubectl", "kube-apiserver", "etcd")
@pytest.mark.parametrize("overlay", ["cpu", "gpu"])
def test_kubernetes_accepts_the_overlay(kubectl, overlay):
    created = kubectl("create", "--kustomize", DEPLOY / "kubernetes" / overlay, "--output=yaml")
    (deployment,) = (item for item in yaml.safe_load_all(created) if item["kind"] == "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    options = options_of(pod["containers"][0]["args"])
    assert options["drain_delay"] + options["drain_timeout"] < pod["terminationGracePeriodSeconds"]
    assert pod["enableServiceLinks"] is False
    assert ("nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"]) == (overlay == "gpu")


@needs("kubectl", "kube-apiserver", "etcd")
def test_the_kserve_runtimes_container_is_valid_and_a_typo_is_not(kubectl):
    runtime = yaml.safe_load(output("kubectl", "kustomize", DEPLOY / "kubernetes/kserve"))
    spec = {"containers": runtime["spec"]["containers"]}
    template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "runtime"}}
    text = json.dumps(template | {"template": {"spec": spec}})
    kubectl("create", "--filename=-", input=text)
    assert options_of(spec["containers"][0]["args"])["models"] == ("/mnt/models",)
    with pytest.raises(AssertionError, match="unknown field"):
        kubectl("create", "--filename=-", input=text.replace("readinessProbe", "readynessProbe"))
