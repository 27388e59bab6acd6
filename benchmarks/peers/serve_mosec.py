"""Mosec: POST an image's bytes to /inference, and get JSON back."""

import json
import sys

import mosec
from pipeline import SETTINGS, Pipeline


class Classifier(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._pipeline = Pipeline()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        classes, scores = self._pipeline(data if isinstance(data, list) else [data])
        answers = [
            json.dumps(pair).encode()
            for pair in zip(classes.tolist(), scores.tolist(), strict=True)
        ]
        return answers if isinstance(data, list) else answers[0]

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    sys.argv += [
        "--address=127.0.0.1",
        f"--port={SETTINGS['port']}",
        "--timeout=60000",
        "--log-level=error",
    ]
    server = mosec.Server()
    server.append_worker(
        Classifier, SETTINGS["workers"], max_batch_size=SETTINGS["batch"], max_wait_time=1
    )
    server.run()
