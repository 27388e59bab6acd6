"""TLS, clients' certificates and API keys, on every way in."""

import collections
import itertools
import json
import shutil
import signal
import socket
import ssl

import onnx
import pytest
import tritonclient.grpc
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from convserve import AuthenticationError, Client, Tls, UnavailableError
from convserve_models.errors import ModelError
from convserve_models.inference.session import Session
from convserve_proto.files.credentials import read_keys
from convserve_proto.files.errors import CredentialsError
from support import SERVER_ENV, assert_refused, convserve, eventually, serving, shade, top1

KEY, OLD_KEY = "k3y-SECRET", "old-SECRET"
CLASSIFY = "/v1/models/shades/classify"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, ours, foreign = tmp_path_factory.mktemp("secrets"), trustme.CA(), trustme.CA()
    for name, authority in ("ca", ours), ("foreign-ca", foreign):
        authority.cert_pem.write_to_path(folder / f"{name}.pem")
    for name, authority in ("server", ours), ("client", ours), ("foreign", foreign):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "keys.txt").write_bytes(f"\ufeff# ours\r\n{KEY} \r\n\r\n{OLD_KEY}\r\n".encode())
    (folder / "shade.png").write_bytes(shade(9))
    return folder


def identity(files, name):
    return "--tls-cert", files / f"{name}.pem", "--tls-key", files / f"{name}.key"


def tls(files, name=None, ca="ca"):
    return Tls(files / f"{ca}.pem", name and files / f"{name}.pem", name and files / f"{name}.key")


@pytest.fixture(scope="module")
def keyed(shades_bundle):
    with serving(
        shades_bundle, "--log-requests", env={"CONVSERVE_API_KEY": f"{KEY},{OLD_KEY}"}
    ) as s:
        yield s
        assert "SECRET" not in s.log


@pytest.fixture(scope="module")
def mutual(shades_bundle, files):
    options = "--tls-client-ca", files / "ca.pem", "--api-key-file", files / "keys.txt"
    with serving(shades_bundle, *identity(files, "server"), *options) as server:
        yield server


def test_the_client_needs_a_right_key(keyed, connect, monkeypatch):
    for key in (KEY, f"{OLD_KEY}\n"):
        client = connect(keyed.target, api_key=key)
        assert top1([client.classify(shade(1)), *client.classify_many([shade(2)])]) == [1, 2]
    for key in (None, KEY[:-1], KEY + "x"):
        client = connect(keyed.target, api_key=key)
        for call in (client.wait_ready, lambda c=client: list(c.classify_many([shade(1)]))):
            with pytest.raises(AuthenticationError, match="CONVSERVE_API_KEY") as failure:
                call()
            assert "SECRE" not in str(failure.value)
    monkeypatch.setenv("CONVSERVE_API_KEY", KEY)
    assert top1([connect(keyed.target).classify(shade(1))]) == [1]


def test_only_probes_and_the_page_need_no_key(keyed):
    for path, body in [
        (CLASSIFY, shade(1)),
        ("/v1/models", None),
        ("/metrics", None),
        ("/v2/models/shades", None),
    ]:
        assert keyed.http(path, body)[0] == 401
        assert keyed.http(path, body, {"Authorization": "Bearer \xe9"})[0] == 401
        assert keyed.http(path, body, {"Authorization": f"Bearer {KEY}"})[0] == 200
    assert {keyed.http(path)[0] for path in ("/", "/healthz", "/readyz")} == {200}

    with tritonclient.grpc.InferenceServerClient(keyed.target) as triton:
        assert triton.is_server_ready()
        assert triton.is_model_ready("shades", headers={"authorization": f"Bearer {KEY}"})
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            triton.get_model_metadata("shades")
    with keyed.channel() as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


def test_a_malformed_request_does_not_put_its_key_in_the_log(keyed):
    with socket.create_connection(keyed.http_target.split(":")) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert KEY not in keyed.log


def test_a_key_does_not_cross_the_network_in_the_clear_unasked():
    elsewhere = "server.invalid:50051"  # No call is made.
    with pytest.raises(ValueError, match="in the clear"):
        Client(["127.0.0.1:50051", elsewhere], api_key=KEY)
    for choice in (True, False):
        Client(elsewhere, api_key=KEY, tls=choice).close()


def test_tls_alone(shades_bundle, files, connect):
    with serving(shades_bundle, *identity(files, "server")) as server:
        assert top1([connect(server.target, tls=tls(files)).classify(shade(1))]) == [1]
        assert server.http(CLASSIFY, shade(1), tls=tls(files).context())[0] == 200
        for wrong in (None, True, tls(files, ca="foreign-ca")):
            with pytest.raises(UnavailableError, match="TLS"):
                connect(server.target, tls=wrong, retries=0).classify(shade(1))


def test_mutual_tls_turns_away_callers_without_our_certificate(mutual, files):
    key = {"Authorization": f"Bearer {KEY}"}
    for name in (None, "foreign"):
        client = Client(mutual.target, tls=tls(files, name), api_key=KEY, retries=0)
        with client, pytest.raises(UnavailableError):
            client.classify(shade(1))
    anonymous = tls(files).context()
    assert mutual.http(CLASSIFY, shade(1), key, anonymous)[0] == 401
    assert mutual.http("/readyz", tls=anonymous)[0] == 200
    with pytest.raises((ssl.SSLError, OSError)):
        mutual.http(CLASSIFY, shade(1), key, tls(files, "foreign").context())
    assert mutual.http(CLASSIFY, shade(1), key, tls(files, "client").context())[0] == 200


def test_the_commands_with_mutual_tls_and_a_key(mutual, files):
    options = "--tls-ca", files / "ca.pem", *identity(files, "client"), "--model", "shades"
    key = "--api-key-file", files / "keys.txt"
    process = convserve("classify", files / "shade.png", "--target", mutual.target, *options, *key)
    assert "shade 9" in process.stdout
    brief = "bench", "--duration", 0.2, "--warmup", 0, "--json", *options
    for protocol, target in ("grpc", mutual.target), ("oip-http", mutual.http_target):
        process = convserve(*brief, "--protocol", protocol, "--target", target, *key)
        assert (process.returncode, json.loads(process.stdout)["errors"]) == (0, 0)
    assert_refused(convserve(*brief, "--target", mutual.target), "needs an API key")


def test_unusable_settings_stop_the_server(shades_bundle, files):
    def refused(cause, *options, **env):
        assert_refused(convserve("serve", shades_bundle, *options, env=SERVER_ENV | env), cause)

    refused("contains no API key", CONVSERVE_API_KEY="")
    refused("Give both", "--tls-cert", files / "server.pem")
    refused("its matching", "--tls-cert", files / "server.pem", "--tls-key", files / "client.key")
    refused("needs --tls-cert", "--tls-client-ca", files / "ca.pem")
    refused("no PEM certificate", *identity(files, "server"), "--tls-client-ca", files / "keys.txt")


@pytest.mark.parametrize(
    "content", [b"", b"# none\n", b"two SECRETs", b'"SECRET"', "SECRET".encode("utf-16")]
)
def test_an_unclear_key_file_is_refused_without_being_quoted(tmp_path, content):
    (file := tmp_path / "keys").write_bytes(content)
    with pytest.raises(CredentialsError) as failure:
        read_keys(file)
    assert "SECRET" not in str(failure.value).replace(str(file), "")


def test_names_lead_nowhere(server, shades_bundle):
    for name in ("..%2Fshades", str(shades_bundle).replace("/", "%2F"), "shades%00"):
        for path in (f"/v1/models/{name}/classify", f"/v2/models/{name}/infer"):
            status, reply = server.http(path, shade(1))
            assert (status, "There is no model" in reply["error"]) == (404, True)


@pytest.mark.parametrize("location", ["../outside", "outside", "{folder}/outside"])
@pytest.mark.parametrize("emptied", [False, True])
def test_a_graph_reads_no_file_but_its_weights(
    shades_bundle, tmp_path, monkeypatch, location, emptied
):
    bundle = shutil.copytree(shades_bundle, tmp_path / "bundle")
    shutil.copy(weights := bundle / "model.weights", tmp_path / "outside")
    monkeypatch.chdir(bundle if ".." in location else tmp_path)
    graph = onnx.load(bundle / "model.onnx", load_external_data=False)
    for entry in (e for tensor in graph.graph.initializer for e in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(folder=tmp_path)
    if emptied:
        weights.write_bytes(b"")
    with pytest.raises(ModelError):
        Session(graph.SerializeToString(), weights, threads=1)


def test_keys_and_certificates_are_read_again(shades_bundle, files, tmp_path):
    own = shutil.copytree(files, tmp_path / "secrets")
    with (
        serving(
            shades_bundle, *identity(own, "server"), "--api-key-file", own / "keys.txt"
        ) as server,
        Client(server.target, tls=tls(files), api_key=OLD_KEY, retries=0) as old,
    ):
        stream = old.classify_many(itertools.repeat(shade(1)))
        next(stream)
        for suffix in (".pem", ".key"):
            shutil.copy(own / f"foreign{suffix}", own / f"server{suffix}")
        (own / "keys.txt").write_text(KEY)
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(AuthenticationError):
            collections.deque(stream, 0)
        eventually(lambda: "Reloaded the certificates" in server.log)

        renewed = tls(files, ca="foreign-ca")
        assert server.http("/readyz", tls=renewed.context())[0] == 200
        with Client(server.target, tls=renewed, api_key=KEY) as new:
            assert top1([new.classify(shade(2))]) == [2]
            (own / "server.key").write_text("half")
            (own / "keys.txt").write_text("# None.")
            eventually(lambda: "stay in use" in server.log and "no key is accepted" in server.log)
            with pytest.raises(AuthenticationError):
                new.classify(shade(2))
        assert server.http("/readyz", tls=renewed.context())[0] == 200
