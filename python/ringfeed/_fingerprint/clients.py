"""Clients of servers. Their connections change no value, and their settings may."""

from .._foreign import in_clients
from . import libraries
from .bytecode import Reads
from .fingerprint import Place
from .walk import Scope, Walk, join

_COST_OF_READING = 400


def unread(walk: Walk, value: object, place: Place, _: Reads) -> bytes:
    walk.found.servers.append(place)
    walk.found.clients.append(place)
    return walk.handle(place, type(value).__name__.encode())


def client(walk: Walk, value: object, place: Place, reads: Reads) -> bytes:
    if Scope.WORKER_STATE in walk.scope:
        return unread(walk, value, place, reads)
    names = ((libraries.package_of(each), each.__name__) for each in type(value).__mro__)
    base = next(filter(in_clients.READERS.__contains__, names))
    if not in_clients.can_read(value, read := in_clients.READERS[base]):
        return join(unread(walk, value, place, reads), walk.opaque(value, place))
    is_subclass = libraries.package_of(type(value)) != base[0]

    def settings() -> in_clients.Settings:
        return in_clients.texts_in(value) | read(value) if is_subclass else read(value)

    found = dict(walk.poll(settings, _COST_OF_READING))
    walk.found.servers.append(place)
    if found.pop("is_partial", False) or is_subclass:
        walk.found.clients.append(place)
    walk.found.refilled.add((*place, "cookies"))  # A server may set those in any call.
    walk.in_library = True
    digests = [walk.handle(place, type(value).__name__.encode())]
    for name, each in sorted(found.items()):
        if not walk.is_ignored(inner := (*place, name)):
            digests.append(join(name.encode(), walk.visit((each,), inner)))
    return join(*digests)
