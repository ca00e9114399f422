"""The policy of "auto" with `shared=True`: the free workers of several jobs divide the batches."""

import functools
import time
from collections.abc import Sequence

from ..._processes import machine
from ..accounts.ledger import Ledger
from ..accounts.stages import CPU, WORK
from ..delivery.pipeline import Pipeline
from ..job import Job
from ..options import Options
from ..resume.sampling import Cursor
from ..sharing.identity import NotShared, SharedValues
from ..sharing.member import Member
from ..sharing.membership import Membership
from ..sharing.sources import SourceWatch
from ..workers.protocol import Task, Terms, Workers
from .free import Free
from .governor import Governor
from .policy import Dealer, Outline, Plan, Positions
from .shared_board import SharedBoard
from .shared_reader import SharedReader

_FITTING_SECONDS = 0.2


class Shared(Free):
    """A batch is the same whoever makes it, so only where batches come from differs from Free."""

    _board: SharedBoard
    _job: Job

    def __init__(
        self, options: Options, governor: Governor, membership: Membership, member: Member
    ) -> None:
        super().__init__(options, governor)
        self._membership = membership
        self._member = member
        self._cpus = 1.0, 1.0
        self._fitted_at, self._cpu_seconds = time.monotonic(), 0.0

    def make_workers(self, job: Job, ledger: Ledger, pipeline: Pipeline) -> Workers:
        self._job = job
        return super().make_workers(job, ledger, pipeline)

    def start_workers(self, positions: Positions) -> None:
        super().start_workers(positions)
        try:
            if self._member.identity.inputs.has_shared_memory:
                self._board.shared_values = SharedValues(self._job)
        except NotShared as error:
            self._membership.refuse(str(error))

    def plan_resumed(
        self, outline: Outline, cursor: Cursor, positions: Positions, turn: int
    ) -> Plan:
        epoch = outline.seed, outline.number, outline.rank
        self._member.begin_epoch(epoch, turn, outline.batches)
        self._cpus = machine.cpus(1), machine.cpus(self._ledger.account.setting.ranks)
        self._fit()
        return super().plan_resumed(outline, cursor, positions, turn)

    def await_next(self, dealer: Dealer) -> Task:
        if time.monotonic() >= self._fitted_at + _FITTING_SECONDS:
            self._fit()
        due = dealer.state.tasks[: 1 + self._pool.pipeline.ahead]
        self._board.attend(due)
        task = super().await_next(dealer)
        self._board.attend(due)
        self._membership.asked += 1
        if len(dealer.state.tasks) == 1:  # The trainer may now be away for long.
            self._member.keep_up(is_forced=True)
            self._membership.note_companions()
        return task

    def _open_board(self, ledger: Ledger) -> Terms:
        member, timeout = self._member, self._options.timeout
        self._board = SharedBoard(ledger, self._governor.sizes, self._membership, member, timeout)
        watch = SourceWatch(member.identity.inputs)
        first_reads = self._board.first_reads.tray.handle
        terms = self._terms(functools.partial(SharedReader, member.job, watch, first_reads))
        return terms._replace(unpickle=watch.unpickle)

    def _await_any(self, unanswered: Sequence[Task]) -> None:
        self._pool.await_any(unanswered, None, self._board)

    def _fit(self) -> None:
        """Tells the other jobs what this job's workers use, and the governor what they leave."""
        member, ledger, governor, now = self._member, self._ledger, self._governor, time.monotonic()
        used = float(ledger.rows["times"][:, WORK, CPU].sum())
        busy = member.status.busy_cpus
        if now - self._fitted_at >= _FITTING_SECONDS:
            latest = (used - self._cpu_seconds) / (now - self._fitted_at)
            busy = (min(busy, 2 * governor.workers) + latest) / 2
            self._fitted_at, self._cpu_seconds = now, used
        cpus = member.cpus(ledger.account.setting.ranks, *self._cpus)
        governor.share_machine(cpus, member.helpers(), member.tray_bytes)
        member.window = governor.ahead
        member.status = member.status._replace(workers=governor.workers, busy_cpus=busy)
