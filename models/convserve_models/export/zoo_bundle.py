"""The subprocess that fills the zoo's cache. It takes NAME and FOLDER, and prints any error."""

import signal
import sys
from pathlib import Path

from convserve_models.errors import ModelError
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.progress import PrintedProgress


def main(name: str, folder: str) -> None:
    # Exit by an exception, so that the partial bundle is removed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    progress = PrintedProgress()
    try:
        from convserve_models.export.sources.zoo import zoo_classifier

        classifier = zoo_classifier(name, SourceOptions(), progress)
        export_bundle(classifier, Path(folder), progress, name=name)
    except (ModelError, OSError) as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
