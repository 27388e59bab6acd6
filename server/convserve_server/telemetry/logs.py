"""The log, as text or as one JSON object a line. A record's `extra` becomes fields in JSON."""

import atexit
import json
import logging
import os
import sys
import threading
import warnings
from datetime import UTC, datetime
from typing import TextIO

REQUESTS = logging.getLogger("convserve_server.requests")

_FORWARDING_SECONDS = 0.5
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message"}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _BUILT_IN},
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def configure(as_json: bool, requests: bool) -> None:
    handler = logging.StreamHandler(_take_over_standard_error() if as_json else sys.stderr)
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("convserve_server").setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")
    REQUESTS.setLevel(logging.INFO if requests else logging.WARNING)
    # Decoders remark on callers' images, and aiohttp quotes a malformed request, keys and all.
    for name in ("PIL", "aiohttp"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _take_over_standard_error() -> TextIO:
    """C libraries and subprocesses write there as they like. Each line now becomes a record."""
    real, (read_end, write_end) = os.fdopen(os.dup(2), "w", buffering=1), os.pipe()
    os.dup2(write_end, 2)
    os.close(write_end)

    def forward() -> None:
        with os.fdopen(read_end, errors="replace") as lines:
            for line in filter(None, map(str.rstrip, lines)):
                logging.getLogger("stderr").warning("%s", line, extra={"event": "stderr"})

    def finish() -> None:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        forwarder.join(_FORWARDING_SECONDS)

    (forwarder := threading.Thread(target=forward, name="stderr", daemon=True)).start()
    atexit.register(finish)
    return real
