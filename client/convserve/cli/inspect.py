"""`convserve inspect`"""

import json
import re

import click

from convserve.cli.extras import require

_SIDE = "([1-9][0-9]{0,5})"


def _parse_size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(f"{_SIDE}(?:[xX]{_SIDE})?", text)):
        raise click.BadParameter("give pixels, 1 to 999999 a side, such as 320 or 480x640.")
    return int(match[1]), int(match[2] or match[1])


@click.command()
@click.argument("model")
@click.option(
    "--size",
    callback=_parse_size,
    metavar="HEIGHTxWIDTH",
    help="Another input size than the network's own. One number is a square.",
)
@click.option("--time", "timed", is_flag=True, help="Measure each layer on one CPU core.")
@click.option("--json", "as_json", is_flag=True, help="Write one JSON object.")
def inspect(model: str, size: tuple[int, int] | None, timed: bool, as_json: bool) -> None:
    """Show each layer's shape, parameters and multiply-adds.

    MODEL is a zoo name, a bundle's folder or an .onnx file. Nothing is downloaded.
    """
    require("cpu")
    import msgspec

    from convserve.cli.inspect_display import print_report
    from convserve_models.cost.inspection import inspect_model

    report = inspect_model(model, size, timed)
    if as_json:
        print(json.dumps(msgspec.to_builtins(report)))
    else:
        print_report(report)
