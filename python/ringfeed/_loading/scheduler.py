"""Deals out the tasks of an epoch, and gives their batches to the trainer. See step.py first."""

import functools
import itertools
import pickle
import warnings
from collections.abc import Callable
from typing import NoReturn

from .._errors import BadValue, Stopped, WorkerFailed
from .accounts.ledger import Ledger
from .accounts.stages import MODEL, SAMPLER, START, WAITING
from .delivery.batch import CLOSED, Batch, Failure
from .options import Options
from .policies.policy import Dealer, Outline, Plan, Policy
from .resume import plain
from .resume.position import BEGIN, FETCH
from .resume.sampling import Sampling
from .resume.state import State
from .step import TAKEN, Slot, Step
from .workers.protocol import BATCH, Task, WorkerLost, Workers, describe_work

_MOST_ATTEMPTS = 3
_INHERITED = (
    "this iterator was inherited through fork, and its workers belong to the parent; "
    "iterate over the loader again in the child"
)


class Scheduler:
    """Each batch that the trainer takes deals one more task, as in torch."""

    def __init__(
        self,
        policy: Policy,
        workers: Workers,
        ledger: Ledger,
        options: Options,
        sampling: Sampling,
        outline: Outline,
        plan: Plan,
    ) -> None:
        self.workers = workers
        self.state = plan
        # The plans before each of the last two batches, for a trainer that has read ahead.
        self._earlier = plan, plan
        self._policy = policy
        self._ledger = ledger
        self._lap = ledger.meter.lap
        self._options = options
        self._sampling = sampling
        self._epoch_key = outline.seed, outline.number, outline.rank
        self._restarts = 0
        self._failure: str | None = None

    def next_step(self) -> Step[Plan]:
        """Gives the next batch. Raises StopIteration, or what the batch's worker raised."""
        self._lap(MODEL)
        try:
            return self._next_step()
        except (OSError, ValueError, LookupError, Stopped) as error:
            if self.workers.closed:  # By a signal's handler or another thread, during this call.
                raise WorkerFailed(CLOSED) from error
            raise
        finally:
            if self._lap(WAITING) > self._ledger.books.posting_due:
                self._ledger.books.post()

    def deal(self, leaving: Task | None = None) -> None:
        """Fills the policy's limits. `leaving` is about to be delivered, and so does not count."""
        policy, plan = self._policy, self.state
        most_drawn, most_sent = policy.limits(plan.wasted)
        if leaving is not None:
            most_drawn, most_sent = most_drawn + 1, most_sent + 1
        if plan.tasks and not plan.tasks[-1].is_sent:
            self._send_first(most_sent)
        seed, epoch, rank = self._epoch_key
        while plan.fetches < most_drawn:
            worker = plan.turn
            if plan.positions[worker].exhausted or not policy.in_order:
                worker = self._next_worker(plan, leaving)
                if worker < 0:
                    return
            drawn, cursor = self._sampling.draw(plan.cursor)
            self._lap(SAMPLER)
            if not drawn:
                self.state = plan if cursor is plan.cursor else plan._replace(cursor=cursor)
                return policy.note_sampler_ended(most_sent - plan.fetches)
            task = Task(worker, FETCH, drawn[0], (seed, epoch, rank, plan.dealt))
            self.state = plan = plan.dealing(task, cursor)
            if plan.fetches <= most_sent:
                self._send(task)

    def await_beginning(self) -> None:
        def await_first(dealer: Dealer) -> Task:
            return self.workers.await_any(dealer.state.tasks, dealer.state.tasks[0].worker)

        while self.state.tasks and self.state.tasks[0].kind == BEGIN:
            task = self._await(await_first)
            self.state = self.state.past(task, 0)

    def close(self) -> None:
        """Ends the workers. The state can still be taken."""
        self._ledger.leave_epoch()
        self.workers.close()
        if self.workers.closed:
            self.drop_batches()

    def drop_batches(self) -> None:
        for task in self.state.tasks:
            task.batch = Batch()

    def capture(self, is_left: bool, batches_back: int) -> Callable[[], State]:
        """Returns what describes this moment, for a resume. An epoch that `is_left` is over."""
        plan = (self.state, *self._earlier)[batches_back]
        if plan is self.state and not plan.tasks and not is_left:
            positions = itertools.starmap(self.workers.refine, enumerate(plan.positions))
            plan = plan._replace(positions=tuple(positions))
        fetches = [] if is_left else [task for task in plan.tasks if task.kind == FETCH]
        turn = self._policy.turn_to_save(plan, fetches)
        sampling = self._sampling.capture(plan.cursor)
        return functools.partial(_describe, plan, fetches, turn, sampling, is_left)

    def _next_step(self) -> Step[Plan]:
        workers, pipeline, window = self.workers, self.workers.pipeline, self._policy.window
        while not (plan := self.state).finished:
            if workers.are_inherited():
                raise WorkerFailed(_INHERITED)
            if workers.closed and (plan.tasks or self._failure or self._has_more()):
                raise WorkerFailed(self._failure or CLOSED)
            if plan.fetches + plan.wasted < window or not plan.fetches or not plan.tasks[0].is_sent:
                self.deal()
                if not self.state.tasks:
                    break
            task = self._await(self._policy.await_next)
            if window or task.kind != FETCH:
                self._lap(WAITING if task.kind == FETCH else START)
            batch = task.batch
            if batch.content is not TAKEN:
                later = self._ready_after(task) if pipeline.ahead else ()
                for stage in pipeline.stages:
                    if stage.run(batch, later):
                        self._lap(stage.counts_as)
            if workers.closed:  # By a signal's handler. A stage may have started its thread again.
                self.close()
            elif type(batch.content) is Failure:
                # The task counts as taken only once the trainer asks for the next batch.
                return self, self.state, batch, batch.content.to_error()
            elif batch.content is TAKEN or task.outcome != BATCH:
                self.state = self.state.past(task, 0)
            else:
                if window:
                    self.deal(leaving=task)
                plan = self.state
                self._earlier = plan, self._earlier[0]
                self._ledger.taken += 1
                return self, plan.past(task, 1), batch, None
        if not self._options.persistent:
            workers.close(busy=False)
            self._lap(START)
        self._ledger.close_epoch()
        return self, self.state._replace(finished=True), Slot(), StopIteration()

    def _ready_after(self, task: Task) -> list[Batch]:
        """The batches that have arrived and come after this task's, for stages that work ahead."""
        has_answered = self.workers.has_answered
        most = self.workers.pipeline.ahead if self._policy.in_order else None
        ready: list[Batch] = []
        for each in self.state.tasks:
            if each is task or each.kind != FETCH:
                continue
            if len(ready) != most and (each.outcome is not None or has_answered(each)):
                ready.append(each.batch)
            elif most is not None:
                break
        return ready

    def _has_more(self) -> bool:
        plan = self.state
        has_indices = bool(plan.cursor.backlog) or not plan.cursor.exhausted
        return has_indices and not all(each.exhausted for each in plan.positions)

    def _next_worker(self, plan: Plan, leaving: Task | None) -> int:
        """The next in turn whose stream has not ended, and out of order, that has room; or -1."""
        count, policy = len(plan.positions), self._policy
        numbers = ((plan.turn + step) % count for step in range(count))
        active = [number for number in numbers if not plan.positions[number].exhausted]
        busy = [task.worker for task in plan.tasks if task.kind == FETCH and task is not leaving]
        for number in active:
            if policy.in_order or busy.count(number) < policy.window // len(active):
                return number
        return -1

    def _send_first(self, count: int) -> None:
        """The tasks that have been sent always come before those that have not."""
        tasks = self.state.tasks
        first = end = min(len(tasks), count)
        while first and not tasks[first - 1].is_sent:
            first -= 1
        for task in tasks[first:end]:
            self._send(task)

    def _send(self, task: Task) -> None:
        try:
            self.workers.send(task)
        except (BadValue, TypeError, AttributeError, pickle.PicklingError) as error:
            self._fail(f"the indices of a batch could not be sent to a worker: {error}")
        task.is_sent = True

    def _await(self, wait: Callable[[Dealer], Task]) -> Task:
        while True:
            try:
                return wait(self)
            except WorkerLost as error:
                loss = error.with_traceback(None)
            self._replace(loss)

    def _replace(self, loss: WorkerLost) -> None:
        """Starts a new worker where the lost worker was, or gives up."""
        if loss.cause is not None:
            self._allow_restart(loss)
        try:
            position = self._policy.position_of_successor(self.state, loss.number)
            self.workers.start(loss.number, position)
        except WorkerFailed as error:
            if not self._options.workers:
                raise
            self._fail(str(error))

    def _allow_restart(self, loss: WorkerLost) -> None:
        cause, last_words = f"{loss.cause}, {describe_work(loss.tasks)}", loss.last_words
        task = next((each for each in loss.tasks if each.kind == FETCH), None)
        if not self._options.restart_workers:
            self._fail(cause + last_words)
        if task is not None and task.attempts == _MOST_ATTEMPTS:
            remedy = f"That batch has ended {_MOST_ATTEMPTS} workers; look at its samples"
            self._fail(f"{cause}. {remedy}{last_words}")
        if self._restarts == self._options.restart_workers:
            self._fail(
                f"{cause}. The epoch has had its {self._restarts} restart_workers{last_words}"
            )
        warnings.warn(f"{cause}. Starting another.{last_words}", RuntimeWarning, stacklevel=2)
        self._restarts += 1
        self._ledger.restarts += 1
        if task is not None:
            task.attempts += 1

    def _fail(self, cause: str) -> NoReturn:
        self._failure = cause
        self.close()
        raise WorkerFailed(cause)


def _describe(
    plan: Plan, fetches: list[Task], turn: int, sampling: Callable[[], State], is_left: bool
) -> State:
    tasks = [[task.worker, task.argument] for task in fetches]
    tasks += [[None, indices] for indices in (() if is_left else plan.cursor.backlog)]
    positions = plan.positions_after(task for task in plan.tasks if is_left or task.kind == BEGIN)
    return {
        "finished": plan.finished or is_left,
        "sampling": sampling(),
        "feed": {
            "turn": turn,
            "void": plan.wasted,
            "tasks": plain.encode(tasks),
            "workers": [position.to_state() for position in positions],
        },
    }
