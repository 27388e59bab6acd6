"""`convserve inspect`"""

import json

import click

from convserve.cli.options import height_and_width
from convserve_models.choices import require


@click.command()
@click.argument("model")
@click.option(
    "--size",
    type=height_and_width,
    metavar="HEIGHTxWIDTH",
    help="Use this input size instead of the network's own. A single number means a square.",
)
@click.option("--time", "timed", is_flag=True, help="Also time each layer on one CPU core.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the table.")
def inspect(model: str, size: tuple[int, int] | None, timed: bool, as_json: bool) -> None:
    """Show each layer's shape, parameters and multiply-adds.

    MODEL is a zoo name, a bundle's folder or an .onnx file. Nothing is downloaded.
    """
    require("cpu")
    import msgspec

    from convserve.cli.inspect_display import print_report
    from convserve_models.inspect import inspect_model

    report = inspect_model(model, size, timed)
    if as_json:
        print(json.dumps(msgspec.to_builtins(report)))
    else:
        print_report(report)
