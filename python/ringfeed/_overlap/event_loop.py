"""The event loop of this process. It lasts, as a client's session belongs to one loop."""

import inspect
import os
import threading
import traceback
from typing import TYPE_CHECKING

from .._duck_typing import attribute
from .._errors import BadValue

if TYPE_CHECKING:
    import asyncio

# By pid. A child keeps its parent's loop, as closing that would change their one epoll set.
_loops: dict[int, tuple["asyncio.AbstractEventLoop", threading.Thread]] = {}


def get() -> "asyncio.AbstractEventLoop":
    if (known := _loops.get(os.getpid())) is None:
        import asyncio

        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="ringfeed-loop", daemon=True)
        thread.start()
        known = _loops.setdefault(os.getpid(), (loop, thread))
        if known[0] is not loop:  # Another thread was quicker.
            loop.call_soon_threadsafe(loop.stop)
    return known[0]


def is_this_thread() -> bool:
    known = _loops.get(os.getpid())
    return known is not None and known[1] is threading.current_thread()


def result_of(value: object) -> object:
    """Runs a coroutine on the loop, and waits for its result. Any other value is returned."""
    if not inspect.iscoroutine(value) or is_this_thread():
        return value
    import asyncio

    future = asyncio.run_coroutine_threadsafe(value, get())
    try:
        return future.result()
    except RuntimeError as error:
        raise explain(error)  # noqa: B904
    finally:
        future.cancel()  # After Ctrl-C.


def explain(error: Exception) -> Exception:
    """The error, or a clearer one if it came from a session that belongs to another loop."""
    if type(error) is not RuntimeError or (known := _loops.get(os.getpid())) is None:
        return error
    import asyncio

    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if not frame.f_code.co_flags & inspect.CO_COROUTINE:
            continue
        members = (attribute(owner, "__dict__") or {}).values()
        if any(isinstance(m, asyncio.AbstractEventLoop) and m is not known[0] for m in members):
            clearer = BadValue(
                f"the {type(owner).__name__} belongs to the event loop of another process or "
                "thread, such as the trainer's; make it inside the async function, and make a new "
                "one whenever os.getpid() has changed"
            )
            clearer.__cause__ = error
            return clearer
    return error
