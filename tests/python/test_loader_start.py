"""Spawned workers come from a kept process, and are as clean as if they did not."""

import gzip
import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from multiprocessing import popen_fork

import pytest
from helpers import environment, eventually, has_ended

PRELUDE = """
import json, multiprocessing, os, random, signal, sys, time
import numpy as np
import ringfeed

MADE_AT_IMPORT = [os.getpid(), np.random.rand(), random.random(), os.environ.get("STAGE")]
STATE = "as imported"

class Asking:
    '''Each sample is what an expression comes to in a worker.'''
    def __init__(self, question, **attributes):
        vars(self).update(attributes, question=question)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return json.dumps(eval(self.question))

def ask(dataset, method="spawn", kind=ringfeed.Loader, workers=2, **options):
    loader = kind(dataset, None, num_workers=workers, multiprocessing_context=method, **options)
    return list(map(json.loads, loader))
"""


def run(folder, main, prelude="", source="file"):
    script = folder / "train.py"
    body = textwrap.indent(textwrap.dedent(main), "    ")
    script.write_text(f"{PRELUDE}{textwrap.dedent(prelude)}\nif __name__ == '__main__':{body}")
    command = [sys.executable, "-W", "error::ResourceWarning"]
    command += {"file": [script], "-c": ["-c", script.read_text()], "stdin": ["-"]}[source]
    options = {"cwd": folder, "env": environment(), "capture_output": True, "text": True}
    done = subprocess.run(command, input=script.read_text(), timeout=150, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_each_worker_runs_the_users_modules_in_todays_surroundings(tmp_path, method):
    main = f"""
        STATE = "changed by the trainer"
        question = "[MADE_AT_IMPORT, STATE, os.getcwd(), os.getppid(), self.pickled, self.value]"
        dataset, answers = Counting(question, pickled=0, value=0), []
        for stage in "ab":
            os.environ["STAGE"] = dataset.value = stage
            os.mkdir(stage)
            os.chdir(stage)
            answers += ask(dataset, {method!r})
        print(json.dumps(answers))
    """
    prelude = """
        LOCK = multiprocessing.get_context("spawn").Lock()  # If it leaks, that is said at exit.

        class Counting(Asking):
            def __getstate__(self):
                self.pickled += 1
                return vars(self)
    """
    made, states, folders, parents, pickled, values = zip(
        *json.loads(run(tmp_path, main, prelude)), strict=True
    )
    *own, stages = zip(*made, strict=True)
    assert all(len(set(each)) == 4 for each in own)
    assert stages == values == tuple("aabb") and set(states) == {"as imported"}
    assert folders == (str(tmp_path / "a"),) * 2 + (str(tmp_path / "a/b"),) * 2
    assert pickled == (1, 1, 2, 2)
    (parent,) = set(parents)
    eventually(lambda: has_ended(parent))


def test_what_is_read_at_start_up_gets_a_new_process_and_so_does_a_death(tmp_path):
    main = """
        dataset = Asking("[os.getppid(), hash('a'), os.umask(0), len(os.sched_getaffinity(0))]")
        seen = [ask(dataset)[0]]
        for change in (
            lambda: os.environ.update(PYTHONHASHSEED="1"),
            lambda: os.umask(0o027),
            lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]) or os.nice(1),
            lambda: os.kill(seen[-1][0], signal.SIGKILL) or os.waitpid(seen[-1][0], 0),
        ):
            change()
            seen.append(ask(dataset)[0])
        assert len({each[0] for each in seen}) == 5
        assert seen[0][1] != seen[1][1] == seen[4][1] and seen[4][2:] == [0o027, 1]
    """
    run(tmp_path, main)


def test_a_worker_collects_its_garbage(tmp_path):
    main = """
        assert ask(Asking("__import__('gc').isenabled()")) == [True, True]
    """
    run(tmp_path, main)


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="this Python loses an unclosed gzip file as it ends, with the standard spawn too",
)
def test_a_worker_has_todays_output_and_flushes_its_files_as_it_ends(tmp_path):
    main = """
        ask(Asking("0"))
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        ask(Asking("os.write(1, b'loaded ')"))
    """
    prelude = """
        import atexit
        if __name__ != "__main__":
            atexit.register(sys.stdout.write, "ended ")
            LOG = __import__("gzip").open(f"{os.getpid()}.gz", "at")
            LOG.write("kept ")
    """
    assert run(tmp_path, main, prelude) == "ended " * 2
    assert [gzip.decompress(log.read_bytes()) for log in tmp_path.glob("*.gz")] == [b"kept "] * 4
    assert sorted((tmp_path / "output").read_text().split()) == ["ended"] * 2 + ["loaded"] * 2


ENDINGS = """
    import ctypes

    class Noting:
        def __init__(self, name):
            self.name, self.cycle = name, self
        def __del__(self, note=os.mkdir):
            note(self.name)

    class Writing:
        def __init__(self, size=1):
            self.size = size
        def __len__(self):
            return 100
        def __getitem__(self, index):
            return np.zeros(self.size)
        def __setstate__(self, state):
            vars(self).update(state, own=Noting(f"ended dataset {os.getpid()}"))

    def start(number):
        global KEPT
        KEPT = Noting(f"ended global {os.getpid()}")
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        name = ctypes.c_void_p(libc.strdup(b"ended C %d" % os.getpid()))
        libc.__cxa_atexit(libc.mkdir, name, None)
        os.mkdir(f"started {number}")

    def load(kind=ringfeed.Loader, size=1, **options):
        options = {"num_workers": 2, "multiprocessing_context": "spawn"} | options
        return kind(Writing(size), 1, worker_init_fn=start, **options)

    def count(word):
        return sum(each.startswith(word) for each in os.listdir())

    def await_workers():
        while count("started") < 2:
            time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "use",
    [
        "list(load())",
        "batches = iter(load(size=1 << 20)); kept = next(batches); await_workers(); del batches",
        "pool._START_SECONDS = 0; it = iter(load()); await_workers(); del it",
    ],
    ids=["an epoch", "a break", "no batch"],
)
def test_spawned_workers_have_shut_down_when_the_loader_lets_them_go(tmp_path, use):
    main = f"""
        from ringfeed._loading.workers import pool
        {use}
        assert [count("ended " + each) for each in ("dataset", "global", "C")] == [2, 2, 2]
    """
    run(tmp_path, main, ENDINGS)


@pytest.mark.slow
def test_a_spawned_worker_reports_no_leaks_for_what_its_server_imported(tmp_path):
    pytest.importorskip("torchvision")  # It imports Triton.
    assert run(tmp_path, "print(ask(Asking('1')))", "import torchvision") == "[1, 1]\n"


def test_persistent_workers_shut_down_as_the_trainer_ends(tmp_path):
    # A child of multiprocessing terminates its daemons, and may run no atexit handler.
    prelude = """
    def train():
        global LOADER
        list(LOADER := load(persistent_workers=True))
    """
    main = """
        trainer = multiprocessing.get_context("fork").Process(target=train)
        trainer.start()
        trainer.join()
        assert count("ended") == 6
    """
    run(tmp_path, main, ENDINGS + prelude)


@pytest.mark.slow
def test_a_worker_that_has_begun_to_shut_down_outlasts_a_killed_trainer(tmp_path):
    prelude = """
        class Lingering(Asking):
            def __del__(self):
                if multiprocessing.parent_process():
                    os.kill(self.trainer, signal.SIGKILL)
                    time.sleep(1)
                    os.write(1, b"whole")
    """
    main = """
        if os.fork() == 0:
            ask(Lingering("1", trainer=os.getpid()), workers=1)
        os.wait()
    """
    assert run(tmp_path, main, prelude) == "whole"


def test_a_worker_has_the_environment_of_the_c_library(tmp_path):
    main = """
        os.environ["GONE"] = "1"
        dataset = Asking("[os.environ.get('NEW'), os.environ.get('GONE'), hash('a')]")
        assert ask(dataset)[0][:2] == [None, "1"]
        os.putenv("NEW", "a=b")
        os.unsetenv("GONE")
        before = ask(dataset)[0]
        assert before[:2] == ["a=b", None]
        os.putenv("PYTHONHASHSEED", "7")
        assert ask(dataset)[0][2] != before[2]
    """
    run(tmp_path, main)


def test_making_a_loader_leaves_the_start_method_free(tmp_path):
    main = """
        for method in (None, "spawn", "forkserver"):
            for workers in (1, "auto"):
                ringfeed.Loader(range(3), num_workers=workers, multiprocessing_context=method)
        multiprocessing.set_start_method("spawn")
    """
    run(tmp_path, main)


@pytest.mark.parametrize("source", ["-c", pytest.param("stdin", marks=pytest.mark.slow)])
def test_what_has_no_file_reaches_spawned_workers(tmp_path, source):
    prelude = """
        import collections, dataclasses, functools

        Pair = collections.namedtuple("Pair", "record value")

        @dataclasses.dataclass
        class Record:
            number: int

        class Refused(Exception):
            pass

        @functools.lru_cache
        def scale(number):
            if number < 0:
                raise Refused(number)
            return FACTOR * number

        class Scaled:
            def __init__(self, records):
                self.records = records
            def __len__(self):
                return len(self.records)
            def __getitem__(self, index):
                return Pair(self.records[index], scale(self.records[index].number))

        def load(records):
            return list(ringfeed.Loader(Scaled(records), None, multiprocessing_context="spawn"))
    """
    main = """
        for FACTOR in (2, 3):
            (pair,) = load([Record(5)])
            assert type(pair) is Pair and pair == (Record(5), 5 * FACTOR)
        scale = ringfeed.cache(scale.__wrapped__)
        assert load(ringfeed.share([Record(5)])) == [(Record(5), 15)]
        try:
            load([Record(-1)])
        except Refused:
            print("refused")
    """
    assert run(tmp_path, main, prelude, source) == "refused\n"


def test_a_forked_worker_has_the_trainers_resource_tracker(tmp_path):
    main = """
        from multiprocessing import resource_tracker
        dataset = Asking("os.fstat(resource_tracker.getfd()).st_ino")
        expected = eval(dataset.question)
        assert ask(dataset, "fork", workers="auto") == [expected] * 2
    """
    run(tmp_path, main)


@pytest.mark.skipif("atexit" in vars(popen_fork), reason="this Python frees them at every fork")
def test_no_fork_frees_what_the_trainers_exit_handlers_hold(tmp_path):
    main = """
        class NeedsItsThreads:
            def __del__(self, trainer=os.getpid(), pid=os.getpid, crash=os.abort):
                pid() == trainer or crash()

        __import__("atexit").register(id, NeedsItsThreads())
        assert ask(Asking("1"), "fork", workers="auto") == [1, 1]
    """
    run(tmp_path, main)


FAILURE = """
    def failure_of(action, *arguments, **options):
        try:
            action(*arguments, **options)
        except RuntimeError as error:
            return str(error)
"""


def test_the_timeout_holds_while_the_kept_process_is_stopped(tmp_path):
    main = """
        kept = ask(Asking("os.getppid()"))[0]
        os.kill(kept, signal.SIGSTOP)
        error = failure_of(ask, Asking("1"), timeout=0.2)
        assert "timed out after 0.2 seconds" in error and f"(pid {kept}) is stopped" in error
        os.kill(kept, signal.SIGCONT)
        assert ask(Asking("os.getppid()")) == [kept] * 2
    """
    run(tmp_path, main, FAILURE)


def test_one_that_dies_as_it_is_asked_is_replaced_once_and_its_status_is_given(tmp_path):
    main = """
        def die_if_doomed():
            if os.getpid() != trainer and (doomed := os.listdir("doomed")):
                os.rmdir(f"doomed/{doomed[0]}")
                os.kill(os.getpid(), signal.SIGTERM)

        trainer = os.getpid()
        os.register_at_fork(before=die_if_doomed)
        os.makedirs("doomed/1")
        assert ask(Asking("1"), "fork", workers="auto") == [1, 1] and not os.listdir("doomed")
        os.mkdir("doomed/1"), os.mkdir("doomed/2")
        assert "(SIGTERM)" in failure_of(ask, Asking("1"), "fork", workers="auto")
    """
    run(tmp_path, main, FAILURE)


def test_a_fork_that_fails_says_why(tmp_path):
    main = """
        def fork_once(fork=os.fork, trainer=os.getpid()):
            if os.getpid() != trainer:
                raise OSError(__import__("errno").ENOMEM, "")
            return fork()

        os.fork = fork_once
        assert "allocate memory" in failure_of(ask, Asking("1"), "fork", workers="auto")
    """
    run(tmp_path, main, FAILURE)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_lost_worker_is_replaced_though_its_parent_has_died_too(tmp_path, method):
    prelude = """
        def kill_parent_and_self():
            if not os.path.exists("killed"):
                os.mkdir("killed")
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
    """
    main = f"""
        __import__("warnings").filterwarnings("ignore", ".*Starting another")
        dataset = Asking("index and kill_parent_and_self() or index")
        assert ask(dataset, {method!r}, workers="auto", restart_workers=2) == [0, 1]
    """
    run(tmp_path, main, prelude)


def test_an_import_that_opens_something_is_left_to_each_worker(tmp_path):
    (tmp_path / "opens.py").write_text("import os; PID = os.getpid(); FILE = os.open('.', 0)")
    main = """
        multiprocessing.set_forkserver_preload(["opens"])
        assert ask(Asking("__import__('opens').PID == os.getpid()"), "forkserver") == [True, True]
    """
    run(tmp_path, main)


def test_workers_of_torchs_loader_shut_down_and_get_seeds_shared_tensors_and_locks(tmp_path):
    """One script, as the trainer and the kept process each take seconds to import torch."""
    main = """
        import ringfeed.torch
        list(load(ringfeed.torch.DataLoader))
        assert [count("ended " + each) for each in ("dataset", "global", "C")] == [2, 2, 2]

        os.environ["ENDS_AT_ONCE"] = "1"
        assert len(set(ask(Asking("SEED"), kind=ringfeed.torch.DataLoader))) == 2
        for strategy, number in (("file_descriptor", 300), ("file_system", 2)):
            torch.multiprocessing.set_sharing_strategy(strategy)
            tensors = [torch.zeros(2) for _ in range(number)]
            lock = multiprocessing.get_context("spawn").Value("i")
            dataset = Adding("self.add(index)", views=[each[:] for each in tensors], count=lock)
            del os.environ["ENDS_AT_ONCE"]  # The first workers let go of the tensors properly.
            for _ in range(3):
                ask(dataset, kind=ringfeed.torch.DataLoader)
                os.environ["ENDS_AT_ONCE"] = "1"
            assert dataset.count.value == 6 and torch.stack(tensors).eq(3).all()
    """
    prelude = """
        import torch
        SEED = torch.initial_seed()
        if "ENDS_AT_ONCE" in os.environ:  # Shutting torch down takes most of a second.
            __import__("atexit").register(os._exit, 0)

        class Adding(Asking):
            def add(self, index):
                for each in self.views:
                    each[index] += 1
                with self.count.get_lock():
                    self.count.value += 1
    """
    run(tmp_path, main, textwrap.dedent(ENDINGS) + textwrap.dedent(prelude))


def test_ctrl_c_while_the_kept_process_starts_costs_nothing(tmp_path):
    main = """
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: None)
        loader = ringfeed.Loader(Asking("1"), None, multiprocessing_context="spawn")
        for _ in range(30):
            os.killpg(0, signal.SIGINT)
            time.sleep(0.01)
        assert list(loader) == ["1", "1"]
    """
    run(tmp_path, main)


def test_nothing_outlives_a_killed_trainer(tmp_path):
    main = """
        if (trainer := os.fork()) == 0:
            dataset = Asking("[os.getpid(), os.getppid()]")
            loaders = [
                ringfeed.Loader(dataset, None, num_workers="auto", multiprocessing_context=method)
                for method in ("spawn", "fork")
            ]
            running = list(map(iter, loaders))
            print(*map(next, running), sep="\\n", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(trainer, 0)
    """
    pids = [pid for line in run(tmp_path, main).splitlines() for pid in json.loads(line)]
    assert len(set(pids) - {os.getpid()}) == 4
    eventually(lambda: all(map(has_ended, pids)))
