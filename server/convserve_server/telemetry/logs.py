"""The log, as text or as one JSON object a line. A record's `extra` becomes fields in JSON."""

import json
import logging
import warnings
from datetime import UTC, datetime

REQUESTS = logging.getLogger("convserve_server.requests")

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
    handler = logging.StreamHandler()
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
