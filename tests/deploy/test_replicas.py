"""Three replicas behind one DNS name: through HAProxy, and with the client's own balancing."""

import contextlib
import socket
import socketserver
import struct
import threading

import pytest

from convserve import Client
from shades import SHADES
from support import ROOT, eventually, free_port, needs, running, serving, shade, top1, under_load

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


@contextlib.contextmanager
def nameserver(hosts):
    """A DNS server that answers every A query with the current contents of `hosts`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, sender = self.request
            question = query[12 : query.index(0, 12) + 5]
            found = list(hosts) if question.endswith(b"\0\1\0\1") else []
            header = query[:2] + struct.pack(">5H", 0x8580, 1, len(found), 0, 0)
            records = (
                struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(h) for h in found
            )
            sender.sendto(header + question + b"".join(records), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


class Cluster:
    def __init__(self, stack, bundle):
        self.stack, self.bundle = stack, bundle
        self.listed = HOSTS.copy()  # The addresses that DNS returns.
        self.port, self.http_port = free_port(), free_port()
        self.dns = stack.enter_context(nameserver(self.listed))

    def start(self, host, **changes):
        options = "--host", host, "--port", self.port, "--http-port", self.http_port
        return self.stack.enter_context(serving(self.bundle, *options, **changes))

    def caller(self, way):
        """Returns a function that makes one call, balanced in that way, and checks the answer."""
        if way == "proxy":
            env = {"NAMESERVER": self.dns, "BIND": "127.0.0.1"}
            env |= {"GRPC_PORT": str(self.port), "HTTP_PORT": str(self.http_port)}
            self.stack.enter_context(running("haproxy", "-f", ROOT / "deploy/haproxy.cfg", env=env))
        targets = {
            "proxy": f"127.0.0.1:{self.port}",
            "name": f"dns://{self.dns}/replica.test.:{self.port}",
            "list": [f"{host}:{self.port}" for host in HOSTS],
        }
        client = self.stack.enter_context(Client(targets[way]))
        client.wait_ready()

        def call(n):
            assert top1([client.classify(shade(n % SHADES))]) == [n % SHADES]

        return call


@pytest.fixture
def cluster(shades_bundle, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "replica.test.")
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, shades_bundle)


def served(replica):
    return replica.metric("convserve_requests_total", status="OK")


@pytest.mark.parametrize("way", [pytest.param("proxy", marks=needs("haproxy")), "name", "list"])
def test_calls_are_shared_and_none_fails_when_replicas_die_or_restart(cluster, way):
    replicas = [cluster.start(host) for host in HOSTS]
    call = cluster.caller(way)
    with under_load(call):
        eventually(lambda: all(map(served, replicas)))
    before = [served(replica) for replica in replicas]
    with under_load(call) as calls:
        eventually(lambda: len(calls) > 600)
    shares = [(served(r) - n) / len(calls) for r, n in zip(replicas, before, strict=True)]
    assert all(0.25 < share < 0.42 for share in shares), shares

    with under_load(call):
        replicas[0].process.kill()
        for host, replica in zip(HOSTS, replicas, strict=True):
            replica.process.terminate()
            replica.process.wait()
            again = cluster.start(host)
            eventually(lambda again=again: served(again) > 10)


def test_a_new_replica_is_found_when_a_connection_has_aged(cluster):
    del cluster.listed[1:]
    cluster.start(HOSTS[0], max_connection_seconds=0.5)
    with under_load(cluster.caller("name")):
        new = cluster.start(HOSTS[1])
        cluster.listed.append(HOSTS[1])
        eventually(lambda: served(new))
