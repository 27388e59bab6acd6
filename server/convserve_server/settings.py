"""The options of `convserve serve`, which docs/serving.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: Sequence[str]
    host: str
    port: int
    http_port: int | None  # None is the usual port or, if that is taken, a free one.
    device: str  # auto, cpu, cuda or cuda:N.
    precision: Literal["fp32", "fast"]
    cuda_fast_path: bool
    max_queue: int
    drain_delay: float
    drain_timeout: float
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    api_key_file: Path | None
    log_format: Literal["text", "json"]
    log_requests: bool
