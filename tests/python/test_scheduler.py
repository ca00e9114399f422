"""The scheduler alone, with workers that are a few lines of this file and no process."""

import pytest

from ringfeed._errors import WorkerFailed
from ringfeed._loading.accounts.ledger import Books, Ledger
from ringfeed._loading.accounts.readings import Setting
from ringfeed._loading.delivery.pipeline import Pipeline
from ringfeed._loading.options import Options
from ringfeed._loading.policies.in_turn import InTurn
from ringfeed._loading.policies.policy import Outline
from ringfeed._loading.resume.position import BEGIN, FETCH
from ringfeed._loading.resume.randomness import Randomness
from ringfeed._loading.resume.sampling import Order, Sampling
from ringfeed._loading.scheduler import Scheduler
from ringfeed._loading.step import atomic_method
from ringfeed._loading.workers.protocol import BATCH, BEGUN, WorkerLost


class LatestFirst:
    """Answers the newest task first, with its own indices. Worker 1 dies at each of `fatal`."""

    pipeline = Pipeline(Options())

    def __init__(self, fatal=()):
        self.closed, self.asked, self.starts, self.fatal = False, {}, [], list(fatal)

    def are_inherited(self):
        return False

    def start(self, number, position):
        self.starts.append(number)

    def send(self, task):
        self.asked[task.ticket] = task

    def await_any(self, tasks, lane):
        for task in reversed(tasks):
            if task.outcome is None and task.worker == 1 and task.argument in self.fatal:
                self.fatal.remove(task.argument)
                raise WorkerLost(1, "it died", [task])
            if task.outcome is None:
                task.answer(BEGUN if task.kind == BEGIN else BATCH, None, task.argument)
            if lane is None:
                return task
        return tasks[0]

    def close(self, busy=True):
        self.closed = True


class Epoch:
    __next__ = atomic_method("step")

    def __init__(self, workers, **options):
        order = Order(batches=[[n] for n in range(10)], randomness=Randomness())
        sampling = Sampling(order, None)
        options = Options(workers=2, **options)
        policy, ledger = InTurn(options), Ledger(Books(), Setting())
        policy._workers = workers
        plan = policy.plan_new(Outline(), sampling.begin(), ())
        scheduler = Scheduler(policy, workers, ledger, options, sampling, Outline(), plan)
        scheduler.deal()
        self.step = scheduler.next_step

    def __iter__(self):
        return self


def dealt(workers):
    return [(task.worker, *task.argument) for task in workers.asked.values() if task.kind == FETCH]


def test_workers_take_turns_and_each_batch_taken_deals_one_more():
    workers = LatestFirst()
    epoch = Epoch(workers)
    assert dealt(workers) == [(0, 0), (1, 1), (0, 2), (1, 3)]
    assert next(epoch) == [0]
    assert dealt(workers)[4:] == [(0, 4)]
    assert list(epoch) == [[n] for n in range(1, 10)]
    assert workers.closed


def test_out_of_order_it_gives_what_is_ready_and_each_batch_once():
    batches = list(Epoch(LatestFirst(), in_order=False))
    assert batches[0] == [3]
    assert sorted(batches) == [[n] for n in range(10)]


def test_a_lost_worker_is_replaced_and_its_batches_are_made_again():
    workers = LatestFirst(fatal=[[5]])
    with pytest.warns(RuntimeWarning, match="it died"):
        assert list(Epoch(workers, restart_workers=1)) == [[n] for n in range(10)]
    assert workers.starts == [1]


@pytest.mark.filterwarnings("ignore:it died")
def test_it_gives_up_on_a_batch_that_ends_three_workers():
    with pytest.raises(WorkerFailed, match="has ended 3 workers"):
        list(Epoch(LatestFirst(fatal=[[1]] * 3), restart_workers=9))
