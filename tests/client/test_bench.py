import asyncio
import contextlib
import functools
import http.server
import json
import pickle
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve import ConvserveError, ModelNotFoundError
from convserve.bench import Bench, ClosedLoop, OpenLoop, Thresholds, html_report
from convserve.bench.endpoint import Failure, Reply
from convserve.bench.oip import _from_scores
from convserve.bench.search import next_rate
from convserve.bench.tally import Durations, Tally
from shades import export_shades
from support import CONVSERVE, assert_refused, convserve, encode, serving, shade


@pytest.fixture
def images(tmp_path):
    """Ten shades, two of them mislabeled."""
    (folder := tmp_path / "images").mkdir()
    for n in range(10):
        (folder / f"{n}.png").write_bytes(shade(n))
    (folder / "labels.txt").write_text("0\nshade 1\n2\n3\n4\n5\n6\n7\n0\n0\n")
    return folder


@pytest.fixture
def options(server, images):
    where = ["--target", server.target, "--model", "shades"]
    return ["bench", *where, "--images", str(images), "--warmup", "0.1"]


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    """A server whose draft network answers shade 40, but not an image between two shades."""
    folder = tmp_path_factory.mktemp("draft")
    (calibration := folder / "calibration").mkdir()
    rng = np.random.default_rng(0)
    for n, red in enumerate(rng.uniform(8, 240, 400)):
        pixels = (red + rng.uniform(0, 8, (16, 16, 3))).astype(np.uint8)
        (calibration / f"{n:03}.png").write_bytes(encode(pixels))
    small = export_shades(folder / "small", gain=1.005, size=8)
    both = export_shades(folder / "both", calibrate=calibration, draft=str(small), min_speedup=0)
    with serving(both, "--precision", "fastest") as running:
        yield running


def test_a_server_frozen_for_a_second_shows_in_p99(server):
    def freeze():
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        server.process.send_signal(signal.SIGCONT)

    bench = Bench(server.target, "shades", duration=10, warmup=0)
    (timer := threading.Timer(4, freeze)).start()
    report = bench.run(OpenLoop(100))
    timer.join()
    assert report.latency_ms["p99"] >= 800
    assert report.errors == 0
    assert min(part.images_per_s for part in report.timeline) == 0


@pytest.mark.parametrize(("processes", "images_per_call"), [(1, 1), (2, 3)])
def test_every_scheduled_call_is_counted_once_and_the_warm_up_is_not(
    server, images, processes, images_per_call
):
    bench = Bench(
        server.target,
        "shades",
        images=images,
        images_per_call=images_per_call,
        duration=0.99,
        warmup=0.49,
        processes=processes,
    )
    report = bench.run(OpenLoop(40, "constant"))
    assert report.images == sum(report.batch_sizes.values()) == 40 * images_per_call
    assert (report.top1, report.distinct_images, report.changed_answers) == (0.8, 10, [])
    assert (report.served, report.draft_images) == (["shades v1, fp32 on cpu"], 0)
    assert "draft" not in html_report([report])
    assert min(report.stages_ms.values()) > 0


def test_the_wrong_model_stops_it_before_any_load(server):
    with pytest.raises(ModelNotFoundError):
        Bench(server.target, "other")


@pytest.mark.parametrize("protocol", ["grpc", "http", "oip-grpc", "oip-http"])
def test_the_report_says_when_a_draft_network_answered(drafting, tmp_path, protocol):
    (tmp_path / "sure.png").write_bytes(shade(40))
    (tmp_path / "unsure.png").write_bytes(encode(np.full((20, 24, 3), 160, np.uint8)))
    target = drafting.http_target if "http" in protocol else drafting.target
    command = ["bench", "--target", target, "--model", "shades", "--protocol", protocol]
    command += ["--rate", 20, "--arrivals", "constant", "--duration", 0.49, "--warmup", 0]
    command += ["--images-per-call", 1 if protocol == "http" else 2]
    printed = convserve(*command, "--images", tmp_path, "--html", tmp_path / "r.html").stdout
    page = (tmp_path / "r.html").read_text()

    name = target if protocol.startswith("oip") else "shades v1, fp32 on cpu"
    assert printed.startswith(f"{name}, with a draft network\n")
    assert f"<h1>Load test: {name}, with a draft network</h1>" in page
    for report in (printed, page):
        assert "The draft network answered 50.0% of the images." in report


def test_plain_http_to_another_kind_of_server_is_refused():
    class KServe(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"models": ["shades"]}')

    with http.server.HTTPServer(("127.0.0.1", 0), KServe) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        with pytest.raises(ConvserveError, match="not a convserve server"):
            Bench(f"127.0.0.1:{other.server_port}", "shades", protocol="http")


def test_an_unknown_protocol_is_refused(server):
    with pytest.raises(ValueError, match="one of grpc, http"):
        Bench(server.target, "shades", protocol="https")


def test_classes_with_the_same_score_may_swap_places():
    tied = _from_scores([-1.0, 7.0, 2.0, 7.0])
    assert not _from_scores([-1.0, 6.9, 2.0, 7.0]).differs_from(tied)
    assert _from_scores([-1.0, 7.0, 9.0, 7.0]).differs_from(tied)


class Scripted:
    """An endpoint whose answer is a function of how many calls it has had."""

    def __init__(self, answer):
        self.answer, self.calls = answer, 0

    async def class_names(self, timeout):
        return None

    def encode(self, images):
        return b""

    @contextlib.asynccontextmanager
    async def connect(self):
        async def send(request, timeout):
            self.calls += 1
            await asyncio.sleep(0)
            return self.answer(self.calls)

        yield send


def test_an_answer_that_changes_under_load_fails():
    changing = Scripted(lambda n: [Reply(int(n > 1))])
    report = Bench(changing, duration=0.1, warmup=0).run(ClosedLoop(2))
    assert Thresholds().failures(report) == ["The answer changed under load for cat.jpg."]


def test_a_slow_tester_says_so_and_its_delay_counts_as_latency():
    hog = Scripted(lambda n: time.sleep(0.02) or [Reply(0)])
    report = Bench(hog, duration=0.3, warmup=0).run(OpenLoop(200, "constant"))
    assert report.latency_ms["max"] > 250
    assert any("ms late at p99" in warning for warning in report.warnings)


def test_timeouts_count_in_latency_refusals_do_not_and_ties_are_no_change():
    tally = Tally(duration=10)
    tally.record([0], Failure("RESOURCE_EXHAUSTED", "busy"), 1, 1, 1.001)
    tally.record([0], Failure("DEADLINE_EXCEEDED", "late"), 1, 1, 6)
    tally.record([0], Failure("INTERNAL", "early"), -1, -1, -0.5)
    assert tally.latency.percentile_ms(1) == pytest.approx(5000, rel=1e-3)
    assert (tally.errors.total(), dict(tally.warmup_errors)) == (2, {"INTERNAL": 1})
    for best in (1, 2):
        tally.record([0, 1], [Reply(best, near_ties=(3 - best,)), Reply(best)], 2, 2, 3)
    assert tally.changed == {1}


@given(st.floats(10, 1e4), st.floats(0.06, 4))
def test_the_search_closes_in_on_the_highest_passing_rate(capacity, share):
    limit, trials = capacity * share, {}
    while rate := next_rate(capacity, trials):
        trials[rate] = rate <= limit
    assert limit / 1.05 <= max(rate for rate, passed in trials.items() if passed) <= limit


def test_a_sweep_in_json_with_errors_and_a_page(options, images, tmp_path):
    (images / "0.png").write_bytes(b"<script>")
    process = convserve(
        *options, "--concurrency", "1,4", "--duration", 0.5, "--json", "--html", tmp_path / "r.html"
    )
    result = json.loads(process.stdout)
    assert [run["concurrency"] for run in result["runs"]] == [1, 4]
    assert result["errors"] == result["errors_by_status"]["INVALID_ARGUMENT"] > 0
    assert result["images_per_s"] > 0
    latency = result["latency_ms"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["max"]
    assert_refused(process, "of images failed")
    page = (tmp_path / "r.html").read_text()
    assert page.count("<svg") == 6
    assert "&lt;script&gt;" in page
    assert f"against {result['target']}, over grpc, with 1 image in each call" in page
    assert f"Run on {result['started'][:10]}" in page
    assert (page.count('class="bar"'), page.count('class="note"')) == (2, 2)
    assert not any(outside in page for outside in ("<script", "src=", "href=", "url("))


def test_a_page_for_a_run_with_no_answers():
    broken = Scripted(lambda n: Failure("INTERNAL", "broken"))
    report = Bench(broken, duration=0.1, warmup=0).run(ClosedLoop(1))
    assert Thresholds(max_error_share=1).failures(report) == ["No image was answered."]
    assert "failed with INTERNAL" in html_report([report])


@pytest.mark.parametrize(
    ("threshold", "failure"),
    [
        (("--min-top1", 0.8, "--max-latency", "p99=60000"), None),
        (("--min-top1", 0.9), "Top-1 is 80.00%"),
        (("--max-latency", "p50=0.001"), "The p50 latency"),
        (("--min-throughput", 1e9), "images/s is under"),
    ],
)
def test_thresholds_set_the_exit_code(options, threshold, failure):
    process = convserve(*options, "--duration", 0.3, *threshold)
    assert "Images/s" in process.stdout
    assert process.returncode == (1 if failure else 0)
    assert (failure or "") in process.stderr


def test_a_search_reports_its_rate_or_fails(options):
    search = [*options, "--find-rate", "--duration", 0.3, "--json", "--max-latency"]
    result = json.loads(convserve(*search, "p50=100").stdout)
    assert result["rate"] == max(
        r["rate"] for r in result["runs"][1:] if r["latency_ms"]["p50"] <= 100 and not r["errors"]
    )
    assert_refused(convserve(*search, "p50=0.001"), "No rate met the target")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_prints_the_results_so_far(options, number):
    command = [*CONVSERVE, *options, "--duration", "60", "--json"]
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as process:
        tester = psutil.Process(process.pid)
        while sum(tester.cpu_times()[:2]) < 1.5:  # Well past starting up.
            time.sleep(0.05)
        process.send_signal(number)
        result = json.load(process.stdout)
    assert (process.returncode, result["interrupted"]) == (128 + number, True)
    assert result["images"] > 0
    assert result["duration_s"] < 60


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (("--rate", 5, "--concurrency", 2), "only one"),
        (("--rate", "1,000"), "Write 1000"),
        (("--max-latency", "p98=5"), "p99"),
        (("--max-latency", "100"), "like p99=100"),
        (("--find-rate",), "--max-latency"),
        (("--html", "missing/r.html"), "not a writable folder"),
    ],
)
def test_mistaken_options(options, mistake, message):
    assert_refused(convserve(*options, *mistake), message)


def test_raw_pixels_get_their_files_answers(server, images):
    bench = Bench(server.target, "shades", images=images, pixels=16, duration=0.3, warmup=0)
    report = bench.run(ClosedLoop(2))
    assert (report.errors, report.top1) == (0, 0.8)


@pytest.mark.parametrize(
    ("names", "top1"), [(("shade 1", "shade 9"), 0.5), (("may", "june"), None)]
)
def test_subfolders_are_labels_if_they_are_named_after_classes(server, tmp_path, names, top1):
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.png").write_bytes(shade(1))
    bench = Bench(server.target, "shades", images=tmp_path, duration=0.1, warmup=0)
    assert bench.run(ClosedLoop(1)).top1 == top1


@pytest.mark.parametrize("protocol", ["grpc", "http", "oip-grpc", "oip-http"])
def test_min_top1_checks_every_image_of_the_pinned_version(versions, tmp_path, protocol):
    for n in range(300):
        (tmp_path / f"{n:03}.png").write_bytes(shade(n % 30))
    (tmp_path / "labels.txt").write_text("".join(f"{n % 30}\n" for n in range(300)))
    target = versions.http_target if "http" in protocol else versions.target
    command = ["bench", "--target", target, "--model", "reds", "--protocol", protocol, "--json"]
    command += ["--images", tmp_path, "--rate", 20, "--duration", 0.3, "--warmup", 0]
    result = json.loads(convserve(*command, "--min-top1", 1, "--version", 1).stdout)
    assert (result["top1"], result["top1_images"], result["failures"]) == (1, 300, [])
    assert result["images"] < 50
    latest = Bench(target, "reds", protocol=protocol, images=tmp_path, duration=0.1, warmup=0)
    assert latest.run(ClosedLoop(1)).top1 == pytest.approx(20 / 30)


def test_labels_that_fit_another_model_are_a_warning_unless_top1_is_required(options, images):
    (images / "labels.txt").write_text("cat\n" * 10)
    process = convserve(*options, "--duration", 0.2)
    assert (process.returncode, "the label 'cat'" in process.stdout) == (0, True)
    assert_refused(convserve(*options, "--duration", 0.2, "--min-top1", 0), "can't be checked")


@given(st.lists(st.floats(0, 100), min_size=1, max_size=50), st.sampled_from([50, 75, 99.9, 100]))
def test_percentiles_match_numpy_to_within_the_rounding(seconds, percent):
    whole, half = Durations(), Durations()
    for n, value in enumerate(seconds):
        (whole if n % 2 else half).add(value)
    whole.update(pickle.loads(pickle.dumps(half)))
    expected = 1e3 * np.percentile(seconds, percent, method="inverted_cdf")
    assert whole.percentile_ms(percent) == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_a_rate_that_the_tester_cannot_send_is_blamed_on_the_tester(server):
    report = Bench(server.target, "shades", duration=0.3, warmup=0).run(OpenLoop(1e6))
    assert report.errors_by_status["NOT_SENT"] > 2e5
    assert "The tester was the bottleneck" in report.warnings[0]
