"""Spawned workers come from a kept process, and are as clean as if they did not."""

import gzip
import json
import os
import subprocess
import sys
import textwrap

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

def ask(dataset, method="spawn", kind=ringfeed.Loader):
    loader = kind(dataset, None, num_workers=2, multiprocessing_context=method)
    return list(map(json.loads, loader))
"""


def run(folder, main, prelude=""):
    script = folder / "train.py"
    body = textwrap.indent(textwrap.dedent(main), "    ")
    script.write_text(f"{PRELUDE}{textwrap.dedent(prelude)}\nif __name__ == '__main__':{body}")
    command = [sys.executable, "-W", "error::ResourceWarning", script]
    done = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=150
    )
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


def test_an_import_that_opens_something_is_left_to_each_worker(tmp_path):
    (tmp_path / "opens.py").write_text("import os; PID = os.getpid(); FILE = os.open('.', 0)")
    main = """
        multiprocessing.set_forkserver_preload(["opens"])
        assert ask(Asking("__import__('opens').PID == os.getpid()"), "forkserver") == [True, True]
    """
    run(tmp_path, main)


def test_shared_tensors_and_locks_reach_every_worker(tmp_path):
    main = """
        import ringfeed.torch
        assert len(set(ask(Asking("SEED"), kind=ringfeed.torch.DataLoader))) == 2
        for strategy, count in (("file_descriptor", 300), ("file_system", 2)):
            torch.multiprocessing.set_sharing_strategy(strategy)
            tensors = [torch.zeros(2) for _ in range(count)]
            lock = multiprocessing.get_context("spawn").Value("i")
            dataset = Adding("self.add(index)", views=[each[:] for each in tensors], count=lock)
            for _ in range(3):
                ask(dataset, kind=ringfeed.torch.DataLoader)
            assert dataset.count.value == 6 and torch.stack(tensors).eq(3).all()
    """
    prelude = """
        import torch
        SEED = torch.initial_seed()

        class Adding(Asking):
            def add(self, index):
                for each in self.views:
                    each[index] += 1
                with self.count.get_lock():
                    self.count.value += 1
    """
    run(tmp_path, main, prelude)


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
