"""The options of `convserve serve`, which docs/serving.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from convserve_proto import DEFAULT_HTTP_PORT


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Sequence[str]
    host: str
    port: int
    http_port: int | None  # None means the default port or, if that is taken, a free one.
    device: str  # auto, cpu, cuda or cuda:N.
    precision: str
    cuda_fast_path: bool
    max_queue: int
    max_memory: int | None  # Bytes. None means the default bound.
    drain_delay: float
    drain_timeout: float
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    api_key_file: Path | None
    cors_origin: Sequence[str]
    log_format: Literal["text", "json"]
    log_requests: bool

    # The command has no options for these.
    default_http_port: int = DEFAULT_HTTP_PORT
    # Clients then look the name up again, and so find new replicas. Calls in progress continue.
    max_connection_seconds: float = 60
    audit_share: float = 0.01  # The share of a draft's answers that the main network checks.
    stuck_seconds: float = 300  # A batch that runs for longer ends the server.
