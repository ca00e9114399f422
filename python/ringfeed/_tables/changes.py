"""Notices that an attribute of a cached dataset has been set, as by set_epoch()."""

import collections
from typing import Any

_SOON = 32
"""Look-ups. An attribute that keeps changing within so many is a counter, or the like."""
_MOST_QUICK_CHANGES = 3
_MOST_OWNERS = 8

Attribute = tuple[int, str]


class Watch:
    def __init__(self) -> None:
        self._known: dict[Attribute, int] | None = None
        self._looks = 0
        self._changed_at: dict[Attribute, int] = {}
        self._quick_changes: collections.Counter[Attribute] = collections.Counter()

    def has_changed(self, owner: Any, looks: int) -> bool:
        known, self._known = self._known, _identities(owner)
        self._looks += looks
        if known is None or known == self._known:
            return False
        changed = {attribute for attribute, _ in known.items() ^ self._known.items()}
        for each in changed:
            self._quick_changes[each] += self._looks - self._changed_at.get(each, -_SOON) < _SOON
            self._changed_at[each] = self._looks
        return any(self._quick_changes[each] < _MOST_QUICK_CHANGES for each in changed)

    def accept(self, owner: Any) -> None:
        """What making a value has changed is no news."""
        self._known = _identities(owner)


def _identities(owner: Any) -> dict[Attribute, int]:
    """Also of the datasets in a Subset or a ConcatDataset."""
    identities = {}
    owners = [owner]
    for place, each in enumerate(owners):
        attributes = getattr(each, "__dict__", {})
        for name, value in list(attributes.items()):
            identities[place, name] = id(value)
        if "dataset" in attributes:
            owners.append(attributes["dataset"])
        if type(inner := attributes.get("datasets")) is list:
            owners += inner[:_MOST_OWNERS]
        del owners[_MOST_OWNERS:]
    return identities
