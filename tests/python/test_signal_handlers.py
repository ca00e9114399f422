"""What a signal's handler raises in the middle of a call is not blamed on the value."""

import contextlib
import functools
import signal
import uuid

import pytest

import ringfeed


class Signals:
    """The signal comes the first time that it is pickled, or opened."""

    due = set()

    def __reduce__(self):
        Signals.at("pickling")
        return Signals.at, ("opening",)

    @staticmethod
    def at(moment):
        if moment in Signals.due:
            Signals.due.remove(moment)
            signal.raise_signal(signal.SIGUSR1)
        return "opened"


def give_up(reason, *arguments):
    raise LookupError(reason)


@pytest.fixture(params=["channel", "queue", "stream"])
def ends(request):
    before = signal.signal(signal.SIGUSR1, functools.partial(give_up, "too slow"))
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR1, before)
        if request.param == "channel":
            rx = stack.enter_context(ringfeed.Receiver(allow_pickle=True))
            yield stack.enter_context(ringfeed.Sender(rx.handle)).send, rx.receive
        elif request.param == "queue":
            q = ringfeed.Queue()
            yield q.put, q.get
        else:
            name = f"test-{uuid.uuid4().hex}"
            camera = stack.enter_context(ringfeed.Publisher(name))
            viewer = stack.enter_context(ringfeed.Subscriber(name, allow_pickle=True))
            yield camera.send, viewer.latest


def test_the_exception_is_the_handlers_and_nothing_is_lost(ends):
    send, receive = ends
    Signals.due = {"pickling", "opening"}
    with pytest.raises(LookupError, match="too slow"):
        send(Signals())
    send(Signals())
    with pytest.raises(LookupError, match="too slow"):
        receive(timeout=0)
    assert receive(timeout=0) == "opened"
