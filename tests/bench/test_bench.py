"""The harness works, and the docs say what it measured. No test here judges a speed."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from ringfeed._processes import machine

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from bench.cases import Case, Plan, TrialError, UnavailableError  # noqa: E402
from bench.contention import conditions  # noqa: E402
from bench.gpu import __main__ as gpu_check  # noqa: E402
from bench.native import program, suite  # noqa: E402
from bench.report import headline, page, tables, targets  # noqa: E402
from bench.report.results import Results  # noqa: E402
from bench.rounds import run_case  # noqa: E402

BRIEF = Plan(rounds=3, seconds=0.01, quick=True)
needs_trials = pytest.mark.skipif(
    not program.PROGRAM.exists() or len(os.sched_getaffinity(0)) < 2,
    reason="it needs ringfeed_bench built, and two CPUs",
)


def results_of(table, row, figures):
    case = {"table": table, "row": row, "cache_line_ns": [1], "figures": figures, "failures": {}}
    return Results({"suite": {"machine": "", "versions": {}, "cases": [case]}})


@needs_trials
def test_every_transport_delivers_a_flood():
    cases = [name for name in program.names() if name.startswith("throughput/4 KiB/")]
    if "throughput/4 KiB/iceoryx" not in cases:
        pytest.skip("ringfeed_bench was built without iceoryx and ZeroMQ")
    # One test, as only one iceoryx daemon can run at a time.
    report = program.run(cases, 2, 0.005)
    assert report.failures == {} and "Boost" in report.versions
    assert {name: len(each) for name, each in report.readings.items()} == dict.fromkeys(cases, 2)
    assert all(each["rate"] > 0 for tries in report.readings.values() for each in tries)


@needs_trials
def test_latency_has_its_percentiles_in_order():
    case = "latency/64 B, 20,000 a second/channel"
    [reading] = program.run([case], 1, 0.005).readings[case]
    assert 0 < reading["p50_us"] <= reading["p99_us"] <= reading["p99.9_us"]


@needs_trials
def test_the_microbenchmarks_make_a_suite():
    outcomes = list(suite.micro(Plan(rounds=1, seconds=0.001, quick=True)))
    assert [each.row for each in outcomes] == ["codec", "lane", "block pool", "table", "drain"]
    for outcome in outcomes:
        assert outcome.readings and not outcome.failures
        assert all(reading["time_ns"] > 0 for [reading] in outcome.readings.values())


@needs_trials
def test_a_trial_that_cannot_run_says_why():
    printed = subprocess.check_output(
        [program.PROGRAM, "--benchmark_filter=^throughput/64 B/ring"],
        preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}),
        text=True,
    )
    assert "ERROR OCCURRED: 'the benchmarks need two CPUs'" in printed


@needs_trials
def test_rounds_rotate_and_a_contender_that_fails_has_no_figures():
    order = []

    def contender(name):
        def run():
            order.append(name)
            if name == "c" and order.count("c") == 2:
                raise TrialError("wrong bytes arrived")
            return {"rate": len(order)}

        return run

    case = run_case(Case("t", "r", {name: contender(name) for name in "abc"}), BRIEF).as_recorded()
    assert "".join(order) == "abc" + "bca" + "ab"
    assert case["figures"] == {"a": {"rate": [1, 6, 7]}, "b": {"rate": [2, 4, 8]}}
    assert case["failures"] == {"c": "wrong bytes arrived"}
    assert len(case["cache_line_ns"]) == 3


def test_ratios_are_taken_within_a_round_against_its_best_peer():
    rates = {"channel": [10, 60, 90], "ZeroMQ": [5, 10, 30], "socket": [1, 20, 10]}
    results = results_of("throughput", "64 B", {k: {"rate": v} for k, v in rates.items()})
    [(target, figure)] = targets.measured(results)
    assert figure.rounds == (2, 3, 3)
    assert not target.is_met(figure)
    assert "| ≥ 4 | 3 (2–3) | **missed** |" in tables.all_tables(results)["targets"]
    assert "| ≥ 4 | 3 (2–3) |" in tables.all_tables(results)["missed targets"]


def test_scarce_cpus_are_judged_against_the_best_peer_by_time_or_by_rate():
    times = {"ringfeed": [900, 900], "slow": [4000, 1000], "quick": [1000, 2000]}
    figures = {name: {"round_trip_ns": each} for name, each in times.items()}
    results = results_of("busy", "queue, request and reply", figures)
    assert "| µs | 0.9 | 1 | 1.11 (1.11–1.11) |" in tables.all_tables(results)["busy"]
    assert "| ≤ 0.8 | 0.9 (0.9–0.9) |" in tables.all_tables(results)["missed targets"]

    results = results_of("quota", "loader", {"ringfeed": {"rate": [6]}, "stock": {"rate": [2]}})
    [(target, figure)] = targets.measured(results)
    assert figure.rounds == (3,) and target.is_met(figure)


def test_busy_processes_last_as_long_as_the_trial():
    before = set(psutil.Process().children())
    with conditions.busy_cpus():
        busy = set(psutil.Process().children()) - before
        assert len(busy) == 2 * len(os.sched_getaffinity(0))
        while not all(sum(each.cpu_times()[:2]) > 0 for each in busy):
            assert all(each.status() != psutil.STATUS_ZOMBIE for each in busy)
            time.sleep(0.01)
    assert not any(each.is_running() for each in busy)


def test_a_quota_holds_for_the_trial_and_leaves_no_cgroup():
    before = Path("/proc/self/cgroup").read_text()
    try:
        with conditions.cpu_quota():
            group, _ = conditions.own_cpu_cgroup()
            assert machine.cpus(1) == pytest.approx(len(os.sched_getaffinity(0)) / 2)
    except UnavailableError as error:
        pytest.skip(str(error))
    assert Path("/proc/self/cgroup").read_text() == before and not group.exists()


def test_a_quota_that_cannot_be_made_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(conditions, "own_cpu_cgroup", lambda: (tmp_path / "absent", False))
    with pytest.raises(UnavailableError, match="No such file.*the right to write"):
        conditions.cpu_quota().__enter__()


def test_a_run_of_some_rows_replaces_only_those_and_the_page_tells_them_apart():
    def run(machine, commit, names, rates, **more):
        case = {"table": "auto", "cache_line_ns": [1], "failures": {}, "commit": commit}
        cases = [case | {"row": row, "figures": {"auto": {"rate": rates}}} for row in names]
        return Results({"auto": {"machine": machine, "versions": {}, "cases": cases, **more}})

    results = run("old", "a1", "xyz", [1, 1, 1])
    results.update(run("new", "b2", "y", [2], rows="y"))
    shown = tables.all_tables(results)
    assert "| auto | 1 (1–1) | 2 | 1 (1–1) |" in shown["auto"]
    assert "| b2 | auto [y] (1) |\n| a1 | auto [x; z] (3) |" in shown["commits"]
    assert "| auto [x; z] | old |\n| auto [y] | new |" in shown["setting"]
    results.update(run("new", "c3", "x", [3, 3]))
    assert tables.all_tables(results)["commits"].endswith("--- |\n| c3 | auto (2) |\n")


def test_jobs_that_share_are_judged_by_time_and_by_cpu():
    figures = {
        "one job": {"rate": [600]},
        "four jobs, shared": {"rate": [400], "cpu_seconds": [10]},
        "four jobs, stock": {"cpu_seconds": [40]},
    }
    judged = targets.measured(results_of("shared", "JPEG training", figures))
    assert [(each.median, aim.is_met(each)) for aim, each in judged] == [(1.5, False), (0.25, True)]


@needs_trials
def test_only_the_rows_that_are_asked_for_are_run():
    plan = Plan(rounds=1, seconds=0.001, quick=True, rows="^lane")
    assert [each.row for each in suite.micro(plan)] == ["lane"]


def test_results_are_saved_whole(tmp_path):
    results = Results.load(page.FIGURES)
    results.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == results.suites


def test_the_performance_page_shows_the_recorded_figures():
    text = page.PAGE.read_text()
    results = Results.load(page.FIGURES)
    assert page.filled_in(text, results) == text
    assert page.with_every_suite(text, results) == text
    readme = page.README.read_text()
    assert headline.gains_table(results) in readme


def test_a_suite_with_no_table_on_the_page_gets_one():
    results = results_of("auto", "waiting", {"auto": {"rate": [3, 5, 4]}})
    text = page.with_every_suite("# Performance\n", results)
    assert "| auto | 4 (3–5) |" in page.filled_in(text, results)
    assert page.with_every_suite(text, results) == text


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [
        ("warp", "choose from throughput"),
        ("--json=README.md/x", "a file that can be written"),
        ("--rows=(", "must be a regular expression"),
    ],
)
def test_a_bad_argument_is_refused_at_once(argument, remedy):
    done = subprocess.run(
        [sys.executable, "-m", "bench", argument], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert remedy in done.stderr


@needs_trials
def test_ctrl_c_leaves_no_file():
    before = set(Path("/dev/shm").glob("ringfeed.bench-*"))
    with subprocess.Popen(
        [program.PROGRAM, "--benchmark_filter=^throughput/64 B/channel, named"],
        env=os.environ | {"RINGFEED_BENCH_SECONDS": "1"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's & ignores it.
    ) as process:
        while not (made := set(Path("/dev/shm").glob("ringfeed.bench-*")) - before):
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert not any(file.exists() for file in made)


@needs_trials
def test_the_trials_for_a_gpu_run_on_the_stand_in(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(program.BUILD / "tests/device/fake_cuda"))
    report = program.run([name for name in program.names() if "cuda:0, 4 MiB" in name], 1, 0.01)
    assert [tries[0]["rate"] > 0 for tries in report.readings.values()] == [True] * 4


def run_apart(code):
    """Trials fork, and torch's threads may be running in this process."""
    subprocess.run([sys.executable, "-c", f"if True:{code}"], cwd=ROOT, check=True)


def test_the_feeding_benchmark_runs_without_a_gpu_and_sees_wrong_bytes():
    run_apart("""
        import os, pytest, torch
        from bench.cases import TrialError
        from bench.gpu import feeding
        feed = feeding.Feed(feeding._columns(2, 8), 2, 1, 3, lambda: None, laps_in_epoch=1)
        assert all(trial()["rate"] > 0 for trial in feeding.trials(feed, "cpu", 0).values())
        feed.sample = lambda _: torch.tensor(os.getpid())
        with pytest.raises(TrialError, match="wrong bytes"):
            feeding.trials(feed, "cpu", 0)["device="]()
    """)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(find_spec, ("torchvision", "skimage"))), reason="`make bench` installs its packages"
)
def test_the_training_benchmark_runs_without_a_gpu(tmp_path):
    run_apart(f"""
        import pathlib, torch
        from bench.gpu import training
        torch.set_num_threads(1)
        training.write_photos(pathlib.Path("{tmp_path}"), 8)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1, 224), torch.nn.Flatten())
        trials = training.trials(model, "{tmp_path}", 2, "cpu")
        assert all(trial()["rate"] > 0 for trial in trials.values())
    """)


def test_the_trials_of_the_driver_and_the_host_run_without_a_gpu(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(program.BUILD / "tests/device/fake_cuda"))
    run_apart("""
        import os
        from bench.gpu import driver, host
        assert host.trial(2, 8, "host", 0, 0)["process_cpu_us"] > 0
        assert all(trial()["ms"] > 0 for trial in driver.trials("cpu", lambda: None).values())
        os._exit(0)  # The stand-in would object to the context, which is torch's on a GPU.
    """)


def test_the_gpu_check_ends_a_part_whose_time_is_up(tmp_path, monkeypatch):
    stuck = (
        "import signal, sys; open(sys.argv[1], 'w').write('<testcase name=\"first\"/>'); "
        "signal.pause()"
    )
    monkeypatch.setattr(gpu_check, "TESTS", {"stuck": [sys.executable, "-S", "-c", stuck]})
    results = gpu_check.check(["stuck"], tmp_path / "check.json", seconds=1)
    assert results.failures() == ["stuck: its time ran out; run this part alone"]
    assert results.suites["stuck"]["tests"]["passed"] == ["first"]


def test_the_gpu_check_goes_on_past_a_failure_and_records_it(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_bad(): 1 / 0\ndef test_good(): pass\ndef test_no(): pytest.skip()"
    )
    tests = [sys.executable, "-m", "pytest", str(tmp_path), "--junitxml"]
    monkeypatch.setattr(gpu_check, "TESTS", {"absent": [str(tmp_path / "absent")], "some": tests})
    gpu_check.check(["absent", "some"], tmp_path / "check.json")
    results = Results.load(tmp_path / "check.json")
    absent, some = results.failures()
    assert absent.startswith("absent: FileNotFoundError") and some == "some: test_bad"
    assert "| some | 1 | 1 | 1 |" in tables.all_tables(results)["GPU tests"]
