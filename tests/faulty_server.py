"""`convserve serve` with a fault in it: `python faulty_server.py CHANGES MODEL [OPTION...]`.

CHANGES is JSON. Its "fault" names a class of this file, which then stands in for every engine. Its
other entries are settings that the command has no options for.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from convserve.cli.serve import serve
from convserve_models.inference.devices import Devices
from convserve_server import app
from convserve_server.settings import Settings
from convserve_server.telemetry import logs


class Wrapper:
    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, name):
        return getattr(self.engine, name)


class Gated(Wrapper):
    """Logs each image, and holds its batch for as long as the file $GATE exists."""

    def run(self, batch, alone):
        os.write(2, b"running\n" * len(batch))
        while Path(os.environ["GATE"]).exists():
            time.sleep(0.01)
        return self.engine.run(batch, alone)


class FailsOnce(Wrapper):
    """On the brightest shade."""

    lasting = broken = False

    def run(self, batch, alone):
        if self.broken or (batch[..., 0] == 254).all():
            self.broken = self.lasting
            raise RuntimeError("secret detail")
        return self.engine.run(batch, alone)


class Breaks(FailsOnce):
    lasting = True


class Dies(Wrapper):
    def run(self, batch, alone):
        sys.exit()


class Hangs(Wrapper):
    def run(self, batch, alone):
        time.sleep(600)


class FailsOnGpu(Wrapper):
    def run(self, batch, alone):
        import cupy

        cupy.RawKernel('extern "C" __global__ void fail() { assert(false); }', "fail")(
            (1,), (1,), ()
        )
        return self.engine.run(batch, alone)


def main(changes, *arguments):
    changes = json.loads(changes)
    fault = globals()[changes.pop("fault")] if "fault" in changes else lambda engine: engine

    class FaultyDevices(Devices):
        def open(self, bundle):
            predictor = super().open(bundle)
            return dataclasses.replace(predictor, engine=fault(predictor.engine))

    if fault is Gated:  # One worker, so that what waits behind it is known.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    logs.configure(as_json=False, requests=False)
    app.serve(
        Settings(**serve.make_context("serve", [*arguments]).params, **changes), FaultyDevices
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
