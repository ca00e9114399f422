"""The envelope of a loader's state. docs/loader.md has its fields."""

from typing import Any

from .._errors import BadValue

VERSION = 1


def wrap(kind: str, workers: int, **fields: Any) -> dict[str, Any]:
    return {"version": VERSION, "kind": kind, "num_workers": workers, **fields}


def check(state: Any, kind: str, workers: int) -> None:
    if not isinstance(state, dict) or state.get("kind") != kind:
        raise BadValue(f"this is not the state of a {kind}; give what its state_dict() returned")
    if state["version"] != VERSION:
        raise BadValue(
            f"the state is of format version {state['version']!r}, and this ringfeed reads "
            f"{VERSION}; upgrade ringfeed"
        )
    if state["num_workers"] != workers:
        raise BadValue(
            f"the state was saved with num_workers={state['num_workers']}, and this loader has "
            f"{workers}; make them the same, as each worker has its own random state"
        )
