"""Starts a server, classifies an image through it, and stops it: `make demo`."""

import socket
import subprocess
import sys
from pathlib import Path

from convserve import Client, UnavailableError
from convserve_models.errors import ModelError
from convserve_models.weights.published import fetch_published
from convserve_models.zoo import zoo_model

HERE = Path(__file__).parent


def main() -> None:
    model, image, precision = "resnet50", HERE / "cat.png", "fast"
    try:
        fetch_published(zoo_model(model))
    except ModelError as error:
        print(f"{error}\nUsing LeNet-5 and a digit instead: its weights come with convserve.")
        model, image, precision = "lenet5", HERE / "seven.png", "fp32"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["convserve", "serve", model, "--precision", precision, "--port", str(port)]
    command += ["--http-port", "0"]
    print("$", *command, flush=True)
    server = subprocess.Popen([sys.executable, "-m", *command])
    try:
        with Client(f"127.0.0.1:{port}") as client:
            wait_for(server, client)
            result = client.classify(image)
    finally:
        server.terminate()
        server.wait()

    print(f"\n{image.name}, classified by {result.model} ({result.precision} on {result.device}):")
    for prediction in result.predictions:
        print(f"  {prediction.probability:6.1%}  {prediction.label}")


def wait_for(server: subprocess.Popen[bytes], client: Client) -> None:
    while server.poll() is None:
        try:
            return client.wait_ready(timeout=1)
        except UnavailableError:
            continue
    sys.exit("The server stopped before it was ready. Its message is above.")


if __name__ == "__main__":
    main()
