"""`convserve bench`"""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from convserve.arguments import DEFAULT_TIMEOUT
from convserve.cli import signals
from convserve.cli.connection import CONNECTION_NAMES, add_connection_options, connection_from
from convserve.cli.options import SECONDS, OutputFile, model_option, version_option
from convserve.cli.terminal import printable
from convserve_proto import MAX_IMAGES_PER_MESSAGE

if TYPE_CHECKING:
    from convserve.bench import Load, Report

_DEFAULT_CONCURRENCY = 8


def _sweep_of(each: click.IntRange | click.FloatRange) -> Callable[..., list[Any]]:
    def parse(ctx: click.Context, param: click.Parameter, value: str | None) -> list[Any]:
        if value and re.search(r",0\d", value):
            raise click.BadParameter("Commas separate the steps of a sweep. Write 1000, not 1,000.")
        return [each(part, param, ctx) for part in value.split(",")] if value else []

    return parse


def _latency_limits(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, float]:
    limits = {}
    for value in values:
        name, _, limit = value.lower().partition("=")
        try:
            limits[name.strip()] = float(limit.strip().removesuffix("ms"))
        except ValueError:
            raise click.BadParameter(
                f"Write it like p99=100, with the limit in milliseconds, not {value!r}."
            ) from None
    return limits


@click.command()
@add_connection_options
@click.option(
    "--protocol",
    type=click.Choice(["grpc", "http", "oip-grpc", "oip-http"]),
    default="grpc",
    help="How to call the server. oip is the Open Inference Protocol, which Triton and KServe "
    "also support. All but grpc need --model. For http and oip-http, give the server's HTTP port "
    "in --target.",
)
@model_option
@version_option
@click.option(
    "--images",
    type=click.Path(exists=True, path_type=Path),
    metavar="DIR",
    help="A folder of images to send instead of the one built-in photo. If they are labeled, the "
    "report includes top-1 accuracy.",
)
@click.option(
    "--concurrency",
    callback=_sweep_of(click.IntRange(1, 10_000)),
    metavar="N[,N...]",
    help=f"Keep this many calls in flight, by default {_DEFAULT_CONCURRENCY}. A list gives one run "
    "for each number.",
)
@click.option(
    "--rate",
    callback=_sweep_of(click.FloatRange(0, 1e6, min_open=True)),
    metavar="PER_S[,...]",
    help="Send this many calls per second, whether or not they are answered. A list gives one "
    "run for each rate.",
)
@click.option(
    "--find-rate", is_flag=True, help="Search for the highest rate that stays within --max-latency."
)
@click.option(
    "--arrivals",
    type=click.Choice(["poisson", "constant"]),
    default="poisson",
    help="With --rate or --find-rate, send the calls at random times (poisson) or evenly.",
)
@click.option(
    "--images-per-call",
    type=click.IntRange(1, MAX_IMAGES_PER_MESSAGE),
    metavar="N",
    default=1,
    help="How many images to send in each call.",
)
@click.option(
    "--pixels",
    type=click.IntRange(1, 4096),
    metavar="SIDE",
    help="Send each image as SIDE x SIDE raw pixels, so that the server has nothing to decode.",
)
@click.option(
    "--duration",
    type=SECONDS,
    metavar="SECONDS",
    default=10.0,
    help="How long to measure each run.",
)
@click.option(
    "--warmup",
    type=click.FloatRange(0, 1e6),
    metavar="SECONDS",
    default=1.0,
    help="How long to send load before each run without measuring it.",
)
@click.option(
    "--timeout",
    type=SECONDS,
    metavar="SECONDS",
    default=DEFAULT_TIMEOUT,
    help="How long to wait for each call.",
)
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    metavar="N",
    default=1,
    help="How many processes send calls. Increase it if the tester is the bottleneck.",
)
@click.option(
    "--max-latency",
    metavar="pNN=MS",
    multiple=True,
    callback=_latency_limits,
    help="Fail if a latency percentile is over this many ms, as in p99=100. It can be given "
    "several times.",
)
@click.option(
    "--min-throughput",
    type=click.FloatRange(min=0),
    metavar="PER_S",
    default=0.0,
    help="Fail if the throughput is below this many images per second.",
)
@click.option(
    "--max-errors",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    default=0.0,
    help="Fail if more than this share of the images get an error, as in 0.01.",
)
@click.option(
    "--min-top1",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="Fail if the top-1 accuracy is below this share, as in 0.9. Every image is then "
    "classified once before the load starts.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@click.option(
    "--html",
    type=OutputFile(),
    help="Also write the report, with charts, to this HTML file.",
)
def bench(
    concurrency: list[int],
    rate: list[float],
    find_rate: bool,
    arrivals: Literal["poisson", "constant"],
    max_latency: dict[str, float],
    min_throughput: float,
    max_errors: float,
    min_top1: float | None,
    as_json: bool,
    html: Path | None,
    **settings: Any,
) -> None:
    """Measure a server's throughput and latency under load.

    It also checks that each image keeps getting the same answer. The exit code is 1 if an answer
    changes or a threshold is missed. Ctrl-C prints the results so far.
    """
    from convserve.bench import (
        Bench,
        ClosedLoop,
        OpenLoop,
        Thresholds,
        highest_passing,
        html_report,
    )
    from convserve.cli.bench_display import print_table, status_line

    if sum(map(bool, (concurrency, rate, find_rate))) > 1:
        raise click.UsageError("Give only one of --concurrency, --rate and --find-rate.")
    if find_rate and (not max_latency or min_throughput):
        raise click.UsageError(
            "--find-rate needs --max-latency, as in p99=100, and can't be combined with "
            "--min-throughput."
        )

    connection = connection_from(**{name: settings.pop(name) for name in CONNECTION_NAMES})
    reports: list[Report] = []
    interrupted = False
    with status_line(settings["duration"]) as on_status:
        try:
            thresholds = Thresholds(
                max_latency_ms=max_latency,
                min_images_per_s=min_throughput,
                max_error_share=max_errors,
                min_top1=min_top1,
            )
            loads: list[Load] = [OpenLoop(per_s, arrivals) for per_s in rate]
            loads = loads or [ClosedLoop(n) for n in concurrency or [_DEFAULT_CONCURRENCY]]
            tester = Bench(
                **connection, **settings, judge_all=min_top1 is not None, on_status=on_status
            )
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from error
        try:
            for report in tester.search(thresholds, arrivals) if find_rate else tester.sweep(loads):
                reports.append(report)
                interrupted = report.interrupted
        except KeyboardInterrupt:  # Between two runs.
            if not reports:
                raise
            interrupted = True

    # Some runs of a search are meant to miss the target, but a changed answer is always a failure.
    checked = [report for report in reports if not find_rate or report.changed_answers]
    failures = [f"At {r.load}: {failure}" for r in checked for failure in thresholds.failures(r)]
    headline = reports[-1]
    findings = []
    if find_rate and (best := highest_passing(reports, thresholds)):
        headline = best
        findings.append(f"The highest rate that met the target: {best.load}.")
    elif find_rate:
        failures.append(f"No rate met the target. {' '.join(thresholds.failures(headline))}")

    if as_json:
        runs = [dataclasses.asdict(report) for report in reports]
        print(json.dumps({**dataclasses.asdict(headline), "failures": failures, "runs": runs}))
    else:
        print_table(reports, headline)
    for line in findings + failures:
        click.echo(printable(line), err=as_json or line in failures)
    if html:
        html.write_text(html_report(reports, findings + failures), "utf-8", "backslashreplace")
    sys.exit(signals.exit_code() if interrupted else 1 if failures else 0)
