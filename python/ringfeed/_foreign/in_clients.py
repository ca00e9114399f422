"""The settings of servers' clients that can change an answer. No reader makes a request."""

from collections.abc import Callable
from typing import Any

from .probes import Probe

Settings = dict[str, object]
"""Copies, which == compares. "is_partial" is true if the client has settings beyond these."""
_Reader = Callable[[Any], Settings]

_OF_REDIS = "host port db path username password decode_responses encoding protocol ssl_certfile"


def _attributes(client: object, names: str) -> Settings:
    values = {name: getattr(client, name) for name in names.split()}
    return {name: dict(each) if hasattr(each, "keys") else each for name, each in values.items()}


def texts_in(client: object) -> Settings:
    """A subclass often adds a setting, such as a base URL. http.client's state is left out."""
    members = (each for each in vars(client).items() if type(each[1]) is str)
    return {name: text for name, text in members if "__" not in name and name != "_method"}


def _is_from(package: str, value: object) -> bool:
    return type(value).__module__.startswith(package)


def _cookies(jar: Any) -> list[object]:
    return [(each.domain, each.path, each.name, each.value) for each in jar]


def _http(client: Any) -> Settings:
    tunnel = client._tunnel_host, client._tunnel_port
    return _attributes(client, "host port") | {"proxies": tunnel}


def _urllib3_manager(client: Any) -> Settings:
    return _attributes(client, "headers connection_pool_kw proxy")


def _urllib3_pool(client: Any) -> Settings:
    auth: Settings = {"auth": getattr(client, "cert_file", None)}
    return _attributes(client, "host port headers proxy proxy_headers conn_kw retries") | auth


def _requests(client: Any) -> Settings:
    return _attributes(client, "headers params auth proxies cert verify trust_env") | {
        "cookies": _cookies(client.cookies),
        "hooks": {
            event: [*each] if type(each) is list else each for event, each in client.hooks.items()
        },
        "adapters": [(prefix, type(each)) for prefix, each in client.adapters.items()],
        "is_partial": not all(_is_from("requests", each) for each in client.adapters.values()),
    }


def _httpx(client: Any) -> Settings:
    routes = {key.pattern: each for key, each in client._mounts.items() if each}
    routes[""] = client._transport
    pools = {
        key: each._pool
        for key, each in routes.items()
        if _is_from("httpx", each) and type(each).__name__.endswith("HTTPTransport")
    }
    return _attributes(client, "auth follow_redirects") | {
        "base_url": str(client.base_url),
        "params": str(client.params),
        "headers": client.headers.raw,
        "cookies": _cookies(client.cookies.jar),
        "hooks": {event: [*each] for event, each in client.event_hooks.items()},
        "proxies": {k: (p._uds, repr(getattr(p, "_proxy_url", None))) for k, p in pools.items()},
        "is_partial": len(pools) < len(routes),
    }


def _aiohttp(client: Any) -> Settings:
    return {
        "base_url": str(client._base_url),
        "headers": [(str(name), value) for name, value in client.headers.items()],
        "auth": client._default_auth and tuple(client._default_auth),
        "cookies": [(each["domain"], each.key, each.value) for each in client.cookie_jar],
        "proxies": (str(client._default_proxy), getattr(client.connector, "path", None)),
        "is_partial": bool(getattr(client, "_middlewares", ())),
    }


def _botocore(client: Any) -> Settings:
    """Reading credentials that expire would fetch new ones."""
    meta, credentials = client.meta, client._request_signer._credentials
    is_fixed = type(credentials).__name__ == "Credentials"
    return _attributes(meta, "endpoint_url region_name") | {
        **_attributes(meta.config, "s3 proxies"),
        "service": meta.service_model.service_name,
        "auth": credentials.access_key if is_fixed else None,
        "is_partial": credentials is not None and not is_fixed,
    }


def _redis(client: Any) -> Settings:
    pool = getattr(client, "connection_pool", client)
    is_plain = type(pool).__name__ in ("ConnectionPool", "BlockingConnectionPool")
    given = {name: pool.connection_kwargs.get(name) for name in _OF_REDIS.split()}
    return given | {"service": getattr(pool, "service_name", None), "is_partial": not is_plain}


READERS: dict[tuple[str, str], _Reader] = {
    ("http", "HTTPConnection"): _http,
    ("urllib3", "PoolManager"): _urllib3_manager,
    ("urllib3", "HTTPConnectionPool"): _urllib3_pool,
    ("requests", "Session"): _requests,
    **{(p, name): _httpx for p in ("httpx", "httpx2") for name in ("Client", "AsyncClient")},
    ("aiohttp", "ClientSession"): _aiohttp,
    ("botocore", "BaseClient"): _botocore,
    ("redis", "Redis"): _redis,
    ("redis", "ConnectionPool"): _redis,
}
"""By a class's package and name."""
_probes: dict[type, Probe] = {}


def can_read(client: object, read: _Reader) -> bool:
    """The first client of each class is the probe's subject, as making one may need a server."""
    if (kind := type(client)) not in _probes:
        pending = [client]  # So that the probe does not keep the client alive.
        instead = "a cache takes such a client for an object that it cannot look into"
        _probes[kind] = Probe(kind.__module__, instead, lambda: not pending or read(pending.pop()))
    return _probes[kind].holds()
