"""The policy of "auto": any worker makes any batch, and workers come and go."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from ..._errors import WorkerFailed
from ..._processes import machine
from ..accounts import stages
from ..accounts.ledger import Ledger
from ..accounts.readings import NOTHING
from ..accounts.stages import Row
from ..accounts.verdict import MOST_WORKERS
from ..delivery.pipeline import Pipeline
from ..job import Job
from ..options import Options
from ..resume.position import FETCH, Position
from ..resume.sampling import Cursor
from ..workers.pool import Pool
from ..workers.protocol import Role, Task, Terms, Workers
from .board import Board, BoardReader
from .governor import Costs, Governor
from .policy import Dealer, Outline, Plan, Positions

_REVIEW_SECONDS = 0.03
_LANE_DEPTH = 30
# A sampler that may share its state with the program is always drawn this many batches ahead, so
# that what it gives never depends on timing.
_DRAWN_AHEAD = 64


class Free:
    """`Policy` says what its methods do. All tasks are dealt to one position, with no state."""

    in_order = sizes_pool = True
    window = 1
    _pool: Pool
    _board: Board
    _ledger: Ledger

    def __init__(self, options: Options, governor: Governor) -> None:
        self._options = options
        self._governor = governor
        self._outline = Outline()
        self._guesses: Iterator[Task] | None = None
        self._last_reading, self._review_due = NOTHING, 0.0

    def make_workers(self, job: Job, ledger: Ledger, pipeline: Pipeline) -> Workers:
        self._ledger = ledger
        self._pool = Pool(job, self._options, ledger, pipeline, self._open_board(ledger))
        return self._pool

    def start_workers(self, positions: Positions) -> None:
        self._governor.begin_pool()
        self._resize()

    def plan_new(self, outline: Outline, cursor: Cursor, positions: Positions) -> Plan:
        return self.plan_resumed(outline, cursor, positions, 0)

    def plan_resumed(
        self, outline: Outline, cursor: Cursor, positions: Positions, turn: int
    ) -> Plan:
        self._outline, self._guesses = outline, None
        self.window = 1 if outline.is_private else _DRAWN_AHEAD
        # Persistent workers will probably serve another epoch.
        self._governor.batches_foreseen = outline.batches * (1 + self._options.persistent) - turn
        return Plan((), (Position(),), cursor, dealt=turn)

    def turn_to_save(self, plan: Plan, fetches: Sequence[Task]) -> int:
        return plan.dealt - len(fetches)

    def limits(self, wasted: int) -> tuple[int, int]:
        ahead = self._governor.ahead
        return ahead if self._outline.is_private else self.window, ahead

    def note_sampler_ended(self, room: int) -> None:
        """With prefetch_epochs, the workers start on the next epoch."""
        board, forecast, rank = self._board, self._outline.forecast, self._outline.rank
        if not (self._options.prefetch_epochs and forecast and room > 0 and board.is_open()):
            return
        with contextlib.suppress(Exception):  # An error of the sampler's will come again.
            if self._guesses is None:
                self._guesses = iter(())
                board.drop_guesses()
                seed, number, batches = forecast()
                self._guesses = (
                    Task(0, FETCH, indices, (seed, number, rank, nth))
                    for nth, indices in enumerate(batches)
                )
            while len(board.guesses) < room and (task := next(self._guesses, None)):
                board.guess(task)

    def await_next(self, dealer: Dealer) -> Task:
        first = dealer.state.tasks[0]
        while True:
            self._board.flush()
            if time.monotonic() >= self._review_due:
                self._review(dealer)
            if first.outcome is not None:
                break
            dealer.deal()
            if first.outcome is None:
                self._await_one_more(dealer.state.tasks)
        could_prefetch = self._outline.forecast and not self._options.prefetch_epochs
        if could_prefetch and not dealer.state.delivered:
            self._ledger.note_first_wait()
        return first

    def position_of_successor(self, plan: Plan, number: int) -> Position:
        return Position()

    def _open_board(self, ledger: Ledger) -> Terms:
        self._board = Board(ledger, self._governor.sizes)
        return self._terms(BoardReader)

    def _terms(self, role: Callable[[int, Row], Role]) -> Terms:
        return Terms(
            self._board, role, MOST_WORKERS, _LANE_DEPTH, starts_late=True, takes_snapshots=False
        )

    def _await_any(self, unanswered: Sequence[Task]) -> None:
        self._pool.await_any(unanswered, None)

    def _await_one_more(self, tasks: Sequence[Task]) -> None:
        self._await_any([each for each in tasks if each.outcome is None])
        self._ledger.meter.lap(stages.WAITING)
        has_idle_workers = len(self._board.unanswered) <= len(self._ledger.numbers)
        if tasks[0].outcome is None and has_idle_workers:
            self._governor.deepen(1)

    def _review(self, dealer: Dealer) -> None:
        """Lets the governor see the time since the last review, and resizes the pool to suit."""
        ledger, governor, now = self._ledger, self._governor, time.monotonic()
        self._review_due = now + _REVIEW_SECONDS
        reading = ledger.read()
        period = reading.since(self._last_reading)
        if not governor.has_seen_enough(period):
            return
        self._review_due += _REVIEW_SECONDS * min(
            reading.taken / 100, 8
        )  # A settled pool can wait.
        self._last_reading = reading
        self._pool.check_workers()
        moved = self._pool.receiver.stats()
        costs = Costs(
            worker_bytes=ledger.rows["private_bytes"].max(),
            batch_bytes=moved["ring_bytes"] / (moved["datasets"] or 1),
            start_seconds=reading.workers[stages.START, stages.CPU] / ledger.starts,
        )
        governor.review(period, now, costs, lambda: machine.memory(ledger.account.setting.ranks))
        if governor.workers > len(ledger.numbers):
            dealer.deal()  # Or the new workers would stand idle until the last had been forked.
        if governor.workers != len(ledger.numbers):
            self._resize()
            self._last_reading = ledger.read()

    def _resize(self) -> None:
        try:
            self._pool.resize(self._governor.workers)
        except WorkerFailed:
            if not self._pool.processes:
                raise
            self._governor.hold_at(len(self._ledger.numbers), time.monotonic())
