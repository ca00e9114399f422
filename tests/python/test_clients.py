"""A client's settings count in a fingerprint. No client here sends a request."""

import asyncio
import http.client
import socket

import pytest

from ringfeed._fingerprint import WHOLE, fingerprint_of
from ringfeed._foreign import in_clients, probes

HOME = "http://127.0.0.1"


def changed(client, **attributes):
    for name, value in attributes.items():
        setattr(client, name, value)
    return client


def s3(boto3, key="dummy", region="us-east-1", port=1):
    session = boto3.Session(key, "dummy", region_name=region)
    return session.client("s3", endpoint_url=f"{HOME}:{port}")


def httpx(module, n):
    options = {"base_url": f"{HOME}:{n}", "params": {"a": n}, "headers": {"a": str(n)}}
    options |= {"auth": ("a", str(n)), "cookies": {"a": str(n)}, "proxy": f"{HOME}:{n}"}
    return [module.Client(**{name: each}, verify=False) for name, each in options.items()]


CLIENTS = {
    "http.client": lambda m, n: [m.HTTPConnection("127.0.0.1", n)],
    "urllib3": lambda m, n: [
        m.PoolManager(headers={"a": str(n)}),
        m.ProxyManager(f"{HOME}:{n}"),
        m.HTTPConnectionPool("127.0.0.1", n),
    ],
    "requests": lambda m, n: [
        *(changed(m.Session(), **{name: {"a": str(n)}}) for name in ("headers", "params")),
        changed(m.Session(), proxies={"http": f"{HOME}:{n}"}),
        changed(m.Session(), auth=m.auth.HTTPBasicAuth("a", str(n))),
        changed(m.Session(), cookies=m.cookies.cookiejar_from_dict({"a": str(n)})),
    ],
    "httpx": httpx,
    "httpx2": httpx,
    "aiohttp": lambda m, n: [
        m.ClientSession(f"{HOME}:{n}"),
        m.ClientSession(headers={"a": str(n)}),
        m.ClientSession(proxy=f"{HOME}:{n}"),
    ],
    "boto3": lambda m, n: [s3(m, port=n), s3(m, key=f"dummy{n}"), s3(m, region=f"us-east-{n}")],
    "redis": lambda m, n: [m.Redis("127.0.0.1", n), m.ConnectionPool(host="127.0.0.1", db=n)],
}


def found_in(client, **options):
    return fingerprint_of({"client": (client, WHOLE)}, **options)


@pytest.fixture(autouse=True)
def own_probes(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(probes, "ALL", [])
    monkeypatch.setattr(in_clients, "_probes", {})


@pytest.mark.parametrize("name", CLIENTS)
def test_clients_are_alike_only_if_their_settings_are(name):
    module = pytest.importorskip(name, reason=f"{name} is not installed")

    async def compare():  # aiohttp needs a running loop.
        for clients in zip(*(CLIENTS[name](module, n) for n in (1, 1, 2)), strict=True):
            first, alike, other = map(found_in, clients)
            assert first.digest == alike.digest != other.digest and first.is_unchanged()
            assert (first.servers, first.clients, first.unknown) == ([("client",)], [], [])
            for each in clients if name == "aiohttp" else ():
                await each.close()

    asyncio.run(compare())


class Based(http.client.HTTPConnection):
    base = ""


def test_a_client_that_may_have_other_settings_is_listed():
    first, other = (found_in(changed(Based("127.0.0.1"), base=each)) for each in "ab")
    assert first.digest != other.digest and first.clients == first.servers == [("client",)]
    with socket.socket() as unconnected:
        assert found_in(unconnected).clients == [("client",)]


def test_a_setting_can_be_ignored():
    clients = (http.client.HTTPConnection("127.0.0.1", n) for n in (1, 2))
    assert len({found_in(each, ignored=["port"]).digest for each in clients}) == 1


def test_a_client_of_an_unknown_version_is_unknown():
    client = http.client.HTTPConnection("127.0.0.1")
    del client._tunnel_host
    with pytest.warns(RuntimeWarning, match="does not know this version of http.client"):
        found = found_in(client)
    assert found.unknown == found.clients == [("client",)]
