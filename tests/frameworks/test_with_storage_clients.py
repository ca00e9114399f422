"""ringfeed.overlap with real clients, on local servers that are slow, and fail every other time."""

import asyncio
import functools
import http.client
import io
import itertools
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import ringfeed
from ringfeed.torch import DataLoader

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests/python")]
from bench.jobs import stores  # noqa: E402
from slow_store import SlowStore, contents  # noqa: E402
from torch_helpers import Samples, assert_same, seed_all  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:another thread", "error:reads do not overlap"),
]
SAMPLES = 32


def augmented(raw):
    return raw, random.random(), np.random.rand(), torch.rand(1)


def epoch(kind, dataset, workers):
    seed_all(0)
    return list(kind(dataset, 8, shuffle=True, num_workers=workers))


def check(store, dataset, workers):
    store.fails_first = True
    store.hold_until(8)
    got = epoch(DataLoader, dataset, workers)
    assert store.most_at_once >= 8
    assert min(store.requests.values()) >= 2 and len(store.requests) >= SAMPLES
    local = Samples(SAMPLES, lambda index: augmented(contents(index)))
    stock = DataLoader if workers == "auto" else torch.utils.data.DataLoader
    assert_same(got, epoch(stock, local, workers))


def reading_with(fetch):
    fetch = ringfeed.overlap(fetch)
    return Samples(SAMPLES, lambda index: augmented(fetch(index)))


@pytest.fixture
def store():
    with SlowStore() as store:
        yield store


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_urllib3(store, workers):
    urllib3 = pytest.importorskip("urllib3")
    # The first retry has no pause, and so no jitter.
    history = (urllib3.util.retry.RequestHistory("GET", "/", None, 503, None),)
    retries = urllib3.Retry(5, status_forcelist=[503], backoff_jitter=0.01, history=history)
    pool = urllib3.PoolManager(maxsize=64, retries=retries)
    check(
        store, reading_with(lambda index: pool.request("GET", f"{store.url}/{index}").data), workers
    )


def test_urllib3s_last_error_arrives_at_its_sample(store):
    urllib3 = pytest.importorskip("urllib3")
    store.serve = lambda request: (503 if request.path == "/9" else 200, {}, b"")
    pool = urllib3.PoolManager(maxsize=64, retries=urllib3.Retry(2, status_forcelist=[503]))
    dataset = reading_with(lambda index: pool.request("GET", f"{store.url}/{index}").data)
    batches = iter(DataLoader(dataset, 8))
    next(batches)
    with pytest.raises(urllib3.exceptions.MaxRetryError) as caught:
        next(batches)
    assert caught.value.__notes__ == ["The dataset was loading the sample at index 9."]
    assert len(list(batches)) == 2


class WithAiohttp:
    session = None

    def __init__(self, url):
        self.url = url

    async def download(self, index):
        aiohttp = sys.modules["aiohttp"]
        self.session = self.session or aiohttp.ClientSession()
        while True:
            async with self.session.get(f"{self.url}/{index}") as response:
                if response.ok:
                    return await response.read()
            await self.pause()

    async def pause(self):
        await asyncio.sleep(0.01 * random.random())

    def __len__(self):
        return SAMPLES


class MarkedAiohttp(WithAiohttp):
    fetch = ringfeed.overlap(WithAiohttp.download)

    def __getitem__(self, index):
        return augmented(self.fetch(index))


class AsyncMarkedAiohttp(MarkedAiohttp):
    async def __getitem__(self, index):
        return augmented(await self.fetch(index))


class AsyncAiohttp(WithAiohttp):
    async def pause(self):
        await asyncio.sleep(0.001)

    async def __getitem__(self, index):
        return augmented(await self.download(index))


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        *itertools.product([MarkedAiohttp, AsyncMarkedAiohttp], [0, 2, "auto"]),
        *itertools.product([AsyncAiohttp], [0, 2]),
    ],
)
def test_aiohttp(store, kind, workers):
    pytest.importorskip("aiohttp")
    dataset = kind(store.url)
    check(store, dataset, workers)
    if dataset.session is not None:
        ringfeed.overlap(dataset.session.close)()


@pytest.mark.parametrize("kind", [MarkedAiohttp, AsyncAiohttp])
def test_an_aiohttp_session_of_the_trainers_is_named_in_a_worker(store, kind):
    pytest.importorskip("aiohttp")
    dataset = kind(store.url)
    assert ringfeed.overlap(dataset.download)(0) == contents(0)
    with pytest.raises(ringfeed.BadValue, match="ClientSession belongs to the event loop"):
        epoch(DataLoader, dataset, 1)
    ringfeed.overlap(dataset.session.close)()


def test_unread_responses_of_aiohttp_that_hold_up_its_pool_raise(store, monkeypatch):
    aiohttp = pytest.importorskip("aiohttp")
    monkeypatch.setattr("ringfeed._overlap.turns._POOL_SECONDS", 0.3)
    store.serve = lambda _: (200, {}, bytes(1 << 22))  # A short body is read at once.

    async def connect():
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1))

    @ringfeed.overlap
    async def fetch(index):
        await asyncio.sleep(0.05 * (index == 0))
        return await session.get(f"{store.url}/{index}")

    session = ringfeed.overlap(connect)()
    with pytest.raises(ringfeed.BadValue, match="waits for a connection"):
        list(DataLoader(Samples(2, lambda index: fetch(index).status), 2))
    ringfeed.overlap(session.close)()


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    if not stores.find_s3_server():
        pytest.skip("there is no S3 server; scripts/install-s3-server installs rclone's")
    folder = tmp_path_factory.mktemp("s3")
    (folder / "bucket").mkdir()
    for index in range(SAMPLES):
        (folder / "bucket" / str(index)).write_bytes(contents(index))
    with stores.s3_server(folder) as port:
        yield port


def forward(port, request):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(request.command, request.path, headers=dict(request.headers))
    with connection.getresponse() as response:
        answer = response.status, dict(response.headers), response.read()
    connection.close()
    return answer


@pytest.mark.parametrize(
    ("method", "workers"),
    [("get_object", 0), ("get_object", 2), ("get_object", "auto"), ("download_fileobj", 2)],
)
def test_boto3(store, s3_port, monkeypatch, tmp_path, method, workers):
    boto3 = pytest.importorskip("boto3")
    from botocore.config import Config

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    store.serve = functools.partial(forward, s3_port)
    config = Config(
        max_pool_connections=64,
        retries={"mode": "standard", "max_attempts": 5},  # It draws its pauses from `random`.
        s3={"addressing_style": "path"},
        proxies={},
    )
    session = boto3.Session(stores.S3_KEY, stores.S3_KEY, region_name="us-east-1")
    client = session.client("s3", endpoint_url=store.url, config=config)

    def get_object(index):
        assert threading.current_thread() is not threading.main_thread()
        return client.get_object(Bucket="bucket", Key=str(index))["Body"].read()

    def download_fileobj(index):
        """It retries on threads of its own."""
        client.download_fileobj("bucket", str(index), file := io.BytesIO())
        return file.getvalue()

    check(store, reading_with(get_object if method == "get_object" else download_fileobj), workers)
