"""The receiving end of a channel."""

import atexit
import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import _native
from .._errors import BadType, BadValue, EndOfSequence, is_clean_exit
from .._options import count_option, size_option
from .._values.tagged import Restorer
from .reading import Reading


class Receiver(_native.Receiver, Reading):
    """Creates the channel `name`, or an unnamed one that senders open by its `handle`.

    Args:
        senders: An epoch ends when this many have finished. None: they come and go, up to
            `max_senders` at once, and it never ends.
        depth: The most datasets that may wait in a lane. None: four; more if small, two if huge.
        capacity: The most bytes of large tensors in a lane, like "1GiB". None: a share of the
            memory. Pages are taken only when used, and a larger dataset goes in slices.
        ordered: Takes the lanes strictly in turn, not as their datasets come.
        device: "host", "cuda:0", "opencl:0" or "auto". Arrays then arrive as DeviceTensor.
        allow_pickle: Accepts any Python object, and so lets senders run code here.
        trust_owner: With `allow_pickle`, joins or takes over a channel of another user's.
        receivers: Above 1, that many Receivers open the channel, and each gets every dataset.
            When one has closed or died, another may take its seat, and gets what is sent from then.
        max_dataset: The largest dataset that may be sliced and put together again.
        mode: The permissions of the channel's file.
        take_over: Goes on where a receiver of this name died, and does not start afresh.
        cpu: With a device, the CPU to pin its drain to. True: one near the device. False: none.
        device_memory: The most of the device's memory that its tensors may hold.
    """

    _expects_successor = False

    def __init__(
        self,
        name: str | None = None,
        senders: int | None = None,
        depth: int | None = None,
        capacity: int | str | None = None,
        ordered: bool = False,
        device: str | None = None,
        *,
        allow_pickle: bool = False,
        trust_owner: bool = False,
        receivers: int = 1,
        max_senders: int = 256,
        max_dataset: int | str = "16GiB",
        mode: int = 0o600,
        take_over: bool = False,
        cpu: int | bool = True,
        device_memory: int | str | None = None,
    ) -> None:
        if name == "":
            raise BadValue("the channel's name is empty; give None for an unnamed channel")
        options = _native.ReceiverOptions()
        options.ordered = bool(ordered)
        options.take_over = bool(take_over)
        options.trust_owner = bool(trust_owner or not allow_pickle)
        for option, value in {
            "senders": count_option("senders", senders),
            "depth": count_option("depth", depth),
            "capacity": size_option("capacity", capacity),
            "receivers": count_option("receivers", receivers),
            "max_senders": count_option("max_senders", max_senders),
            "max_dataset": size_option("max_dataset", max_dataset),
            "mode": count_option("mode", mode),
        }.items():
            if value is not None:
                setattr(options, option, value)
        drain = _native.DrainOptions()
        drain.pin = cpu is not False
        if device_memory is not None:
            drain.device_memory = size_option("device_memory", device_memory)
        if not isinstance(cpu, bool):
            drain.cpu = count_option("cpu", cpu, 31)

        self._restorer = Restorer(allow_pickle=allow_pickle)
        self._waiters = set()
        super().__init__(name or "", options, device and str(device), drain, self._restorer)
        self._expects_successor = bool(take_over)
        if name is not None:
            _named[id(self)] = self

    def stats(self) -> dict[str, int]:
        """Totals: `datasets`; `ring_bytes` of tensors, of which `copied_bytes` were copied here;
        `pickled_bytes`; and with a device, `device_bytes`, `device_copies` and `refused_pins`.
        `missed` counts the datasets passed over on taking a seat that another receiver had left."""
        return self._stats() | {"pickled_bytes": self._restorer.pickled_bytes}

    def close(self) -> None:
        """Ends the channel. What has been received stays valid."""
        self._leave(failed=False)

    def _leave(self, failed: bool) -> None:
        self._stop_waiters()
        self._close(failed)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, EndOfSequence) and not is_clean_exit(error):
            self._leave(failed=True)
        self.close()

    def __del__(self) -> None:
        # The receiver may be dropped by an exception that is caught further up, so this counts as
        # a failure: a successor goes on from here.
        if self._expects_successor and not self._has_ended:
            self._close(True)

    def __reduce__(self) -> NoReturn:
        raise BadType("a Receiver cannot go to another process; pass its handle to a Sender there")


_named: weakref.WeakValueDictionary[int, Receiver] = weakref.WeakValueDictionary()


@atexit.register
def _note_how_the_program_ends() -> None:
    for receiver in list(_named.values()):
        receiver._expects_successor = False
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            receiver._leave(failed=True)


def broadcast(name: str | None, devices: Sequence[str | None], **options: Any) -> list[Receiver]:
    """A Receiver for each device, all on one channel. Each gets every dataset from the one host
    copy, and the slowest sets the pace. Set `receivers` higher to leave seats for other processes.
    """
    options.setdefault("receivers", len(devices))
    made: list[Receiver] = []
    with contextlib.ExitStack() as undo:
        for device in devices:
            channel = made[0].handle if made else name
            made.append(undo.enter_context(Receiver(channel, device=device, **options)))
        undo.pop_all()
    return made
