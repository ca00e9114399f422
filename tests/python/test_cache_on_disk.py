"""`cache(dir=)`. A new cache of the same source is a new job, and stands for a later run, but where
a test needs a process of its own."""

import ctypes
import functools
import getpass
import http.client
import http.server
import itertools
import json
import linecache
import mmap
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import BUILD, FORK, environment, eventually

import ringfeed
from ringfeed._caching.disk.payoff import Payoff

PAGE = 4096
pytestmark = pytest.mark.filterwarnings("error:a cache")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def noise(number):
    """With no generator, which would count as a draw."""
    count = 1000 + 700 * (number % 7)
    return (np.arange(count, dtype=np.uint32) * np.uint32(2654435761) + np.uint32(number)) ^ number


def other_noise(number):
    return ~noise(number)


def read(path):
    return Path(path).read_bytes()


def write(path, content):
    """A file's stamp is trusted only once the clock has moved on."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(content))
    time.sleep(0.012)
    return path


def hits_of_a_run(source, keys, **options):
    """Also checks each value."""
    cached = ringfeed.cache(source, **options)
    for key in keys:
        assert np.array_equal(cached(key), source(key))
    return cached.stats()["hits"]


def files_of(folder, suffix):
    return sorted(folder.glob(f"ringfeed-*/*.{suffix}"))


def bytes_in(folder):
    sizes = (each.stat() for each in folder.glob("*/*"))
    return sum(min(each.st_size, each.st_blocks * 512) for each in sizes)


def as_of_another_boot(folder, boot):
    for each in folder.glob(f"*/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}.*"):
        each.rename(each.with_stem(boot))


def test_values_come_back_with_their_types_and_are_the_callers_own(folder, monkeypatch):
    monkeypatch.setattr("ringfeed._caching.disk.payoff._MOST_LOSS", 1e9)  # These hits do not pay.

    def make(number):
        large = np.full((300, 200), number, np.float32).T
        return {"large": large, "small": np.arange(3), "text": ["a", None], "set": {number}}

    first = ringfeed.cache(make, dir=folder)
    wanted = [first(each) for each in range(20)]
    later = ringfeed.cache(make, dir=folder)
    for number in [*range(20)] * 2:
        got = later(number)
        assert repr(got) == repr(wanted[number]) and got["large"].flags.f_contiguous
        got["large"] += 1
    stats = later.stats()
    assert (stats["hits"], stats["misses"], stats["entries"]) == (40, 0, 20)
    assert 20 * 240_000 < stats["bytes"] < stats["capacity"]
    assert stats["capacity"] == pytest.approx(shutil.disk_usage(folder).free / 2, rel=0.2)


# Other processes


PROGRAM = """
    import json, os, sys
    import ringfeed, toolbox

    NAMES = {"red", "green", "blue"}  # Their order differs in each run.

    class Files:
        def __init__(self):
            self.paths = [f"%(root)s/data/{n}" for n in range(20)]
            self.bulk = list(range(100_000))  # Too large to check in each call.
            self.run = os.getpid()

        def __len__(self):
            return 20

        def __getitem__(self, index):
            with open(self.paths[index]) as file:
                number = int(file.read()) + self.bulk[index] + len(NAMES)
            return toolbox.finish(number, index) + int(os.getenv("SHIFT", "0")) * (index == 19)

    if __name__ == "__main__":
        exec(os.getenv("SETUP", ""))
        files = ringfeed.cache(Files(), dir="%(root)s/cache")
        values = [files[n] for n in range(20)]
        hits = files.stats()["hits"]
        assert values == [files.__wrapped__[n] for n in range(20)]
        print(hits)
"""
TOOLBOX = """
    import os
    EXTRA, _mode, _config = 0, 0, {"shifts": [0]}

    def set_mode(mode):
        global _mode
        _mode = mode

    def finish(number, index):
        import toolbox_helper
        with open(os.path.join(os.path.dirname(__file__), "table.txt")) as file:
            last = EXTRA + _mode + int(os.environ.get("TOOLBOX", "0")) + int(file.read())
        return number + (last + _config["shifts"][0] + toolbox_helper.LAST) * (index == 19)
"""


class Project:
    """Each change shows only in the last sample, so no comparison of hits could make up for it."""

    def __init__(self, root):
        self.root, self.library = root, root / "site-packages"
        (root / "data").mkdir()
        for number in range(20):
            (root / "data" / str(number)).write_text(str(number))
        write(self.library / "toolbox.py", TOOLBOX)
        write(self.library / "toolbox_helper.py", "LAST = 0")
        write(self.library / "table.txt", "0")
        self.script = write(root / "train.py", PROGRAM % {"root": root})

    def hits(self, cwd="/", **variables):
        variables = environment(PYTHONDONTWRITEBYTECODE="1", **variables)
        variables["PYTHONPATH"] += f":{self.library}"
        variables.pop("PYTHONHASHSEED", None)
        command = [sys.executable, "-W", "error", self.script]
        done = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return int(done.stdout)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    assert made.hits() == 0
    return made


def test_a_later_run_hits_unless_its_code_or_its_file_has_changed(project):
    write(
        project.script,
        "# A comment, and a setting that no sample uses.\nRATE = 2\n" + project.script.read_text(),
    )
    write(project.root / "notes.txt", "")
    assert project.hits(SLURM_JOB_ID="7", TMPDIR=str(project.root)) == 20
    write(project.root / "data/19", "91")
    assert project.hits() == 19
    write(project.script, project.script.read_text().replace("len(NAMES)", "len(NAMES) * 1"))
    assert project.hits() == 0


CHANGES = {
    "a variable": {"SHIFT": "1"},
    "a variable that a library reads": {"TOOLBOX": "1"},
    "a library's global": {"SETUP": "toolbox.EXTRA = 1"},
    "a library's private setting": {"SETUP": "toolbox.set_mode(1)"},
    "a library's configuration": {"SETUP": "toolbox._config['shifts'][0] = 1"},
    "the working directory": {"cwd": "/usr"},
    "a library that only a library imports": ("toolbox_helper.py", "LAST = 10"),
    "a library's data": ("table.txt", "10"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_the_surroundings_is_a_miss(project, change):
    if isinstance(change, tuple):
        write(project.library / change[0], change[1])
    assert project.hits(**({} if isinstance(change, tuple) else change)) == 0


def test_a_library_that_is_upgraded_under_a_run_keeps_its_old_values_off_the_disk(tmp_path):
    project = Project(tmp_path)
    upgrade = f"""import time, toolbox_helper, warnings; warnings.simplefilter('ignore')
open({str(project.library / "toolbox_helper.py")!r}, 'w').write('LAST = 10')"""
    project.hits(SETUP="import time; time.sleep(0.02)\n" + upgrade)
    assert project.hits() == 0


class Samples:
    def __init__(self):
        self.bulk = list(range(100_000))

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return noise(self.bulk[index])[:1000]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_fill_it_for_the_next_jobs_workers(folder, method):
    for hits in (0, 48):
        cached = ringfeed.cache(Samples(), dir=folder)
        context = multiprocessing.get_context(method)
        loader = ringfeed.Loader(
            cached, batch_size=4, num_workers=2, multiprocessing_context=context
        )
        rows = np.concatenate([np.array(each) for each in loader])
        assert np.array_equal(rows, [Samples()[each] for each in range(48)])
        assert (cached.stats()["hits"], cached.stats()["entries"]) == (hits, 48)


def test_values_made_after_an_unseen_change_never_reach_another_job(folder):
    source = Samples()
    cached = ringfeed.cache(source, dir=folder)
    for index in range(20):
        if index == 10:
            source.bulk[15] = 999
        cached[index]
    del cached
    later = ringfeed.cache(Samples(), dir=folder)
    assert all(np.array_equal(later[each], Samples()[each]) for each in range(20))


# What a process remembers of a file


def by_linecache(path):
    return lambda number: linecache.getline(str(path), number + 1)


def by_filled_linecache(path):
    linecache.getlines(str(path))
    return by_linecache(path)


def by_descriptor(path):
    os.dup2(opened := os.open(path, os.O_RDONLY), 200)
    os.close(opened)
    return lambda number: os.pread(200, 2, 2 * number)


def by_lru_cache(path):
    lines = functools.lru_cache(lambda: path.read_text().split())
    return lambda number: lines()[number]


@pytest.mark.parametrize("opener", [by_linecache, by_filled_linecache, by_descriptor, by_lru_cache])
def test_a_file_that_only_one_call_opens_counts_for_all(tmp_path, folder, opener):
    def run():
        linecache.clearcache()
        source = opener(tmp_path / "lines")
        cached = ringfeed.cache(source, dir=folder)
        assert [cached(each) for each in range(20)] == [source(each) for each in range(20)]
        return cached.stats()["hits"]

    write(tmp_path / "lines", "0\n" * 20)
    assert (run(), run()) == (0, 20)
    write(tmp_path / "lines", "0\n" * 19 + "1\n")
    assert run() == 0


# Writes through a map


def by_path(path):
    return lambda number: np.fromfile(path, np.int64)[number]


def by_map(path):
    array = np.memmap(path, np.int64, "r")
    return lambda number: array[number]


def by_remembered_map(path):
    array = functools.cache(lambda: np.memmap(path, np.int64, "r"))
    return lambda number: array()[number]


@pytest.mark.parametrize("opener", [by_path, by_map, by_remembered_map])
@pytest.mark.parametrize("count", [20, 200_000])
@pytest.mark.parametrize("is_in_memory", [True, False], ids=["tmpfs", "dirty pages"])
def test_a_write_through_a_map_is_a_miss(tmp_path, folder, is_in_memory, count, opener):
    def run():
        source = opener(file.name)
        cached = ringfeed.cache(source, dir=folder)
        assert [cached(each) for each in range(20)] == list(writer[:20])
        return cached.stats()["hits"]

    with tempfile.NamedTemporaryFile(dir="/dev/shm" if is_in_memory else tmp_path) as file:
        file.truncate(8 * count)  # Not by "w+", after which ext4 writes the pages out at once.
        writer = np.memmap(file.name, np.int64, "r+")
        writer[:] = 1
        time.sleep(0.012)
        assert run() == 0 and run() >= 19
        writer[19] = 2
        time.sleep(0.012)
        assert run() == 0


def test_a_change_in_an_image_whose_times_stand_still_is_a_miss(tmp_path):
    image, mount = tmp_path / "image", tmp_path / "mount"
    write(tmp_path / "files" / "first-name", "")
    write(tmp_path / "files" / "text", "first-text")
    mount.mkdir()
    script = f'mount -o loop,ro "{image}" "{mount}" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    try:
        make = ["mke2fs", "-t", "ext2", "-I", "128", "-d", tmp_path / "files", image, "1M"]
        for command in make, [*prefix, "true"]:
            subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user may not make and mount an image")
    program = f"""if True:
        import os, pathlib, ringfeed, time
        def look(number):
            if number < 19:
                return number if number < 18 else pathlib.Path("{mount}/text").read_text()
            return sorted(os.listdir("{mount}"))
        time.sleep(max(os.stat("{mount}").st_ctime + 2.02 - time.time(), 0))  # Till it is trusted.
        cached = ringfeed.cache(look, dir="{tmp_path}/cache")
        assert [*map(cached, range(20))] == [*map(look, range(20))]
        print(cached.stats()["hits"])
    """

    def run():
        command = [*prefix, sys.executable, "-c", program]
        return int(subprocess.check_output(command, env=environment()))

    assert (run(), run()) == (0, 20)
    image.write_bytes(image.read_bytes().replace(b"first-", b"other-"))
    assert run() == 18


# What cannot be seen


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            try:
                while True:
                    with listener.accept()[0] as connection:
                        connection.sendall(connection.recv(100))
            except OSError:
                pass

        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)


def fetching(address):
    def fetch(number):
        with socket.create_connection(address) as connection:
            connection.sendall(b"%d" % number)
            return connection.recv(100)

    return fetch


def with_client(address):
    client = http.client.HTTPConnection(*address)
    return lambda number: (number, client.port)


def with_native_state(_):
    library = ctypes.PyDLL(None)
    return lambda number: library.abs(number)


def with_child(_):
    return lambda number: subprocess.check_output(["/bin/echo", str(number)])


def with_filled_memo(_):
    square = functools.cache(lambda number: number**2)
    list(map(square, range(30)))
    return lambda number: square(number)


def with_inner_cache(_):
    inner = ringfeed.cache(noise, dir=False)
    return lambda number: inner(number)


def with_subclasses(_):
    return lambda number: number + len(Shape.__subclasses__())


UNSEEN = {
    with_subclasses: "what __subclasses__ gives",
    fetching: "over the network",
    with_client: "what client fetches",
    with_native_state: "what is in library",
    with_child: "a child process",
    with_filled_memo: "an lru_cache",
    with_inner_cache: "the cache inside",
}


@pytest.mark.parametrize("make", UNSEEN, ids=lambda each: each.__name__)
def test_what_cannot_be_seen_needs_a_version(folder, server, make, monkeypatch):
    with pytest.raises(ValueError, match=f"cannot see.*{UNSEEN[make]}.*give cache a version="):
        hits_of_a_run(make(server), range(8), dir=folder)

    monkeypatch.setenv("RINGFEED_CACHE_DIR", str(folder))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="only in memory.*version=") as caught:
            assert hits_of_a_run(make(server), [*range(8)] * 2) in (7, 8)
        assert len(caught) == 1

    for version, hits in ((1, 0), (1, 8), (2, 0)):
        assert hits_of_a_run(make(server), range(8), version=version) == hits


class Failing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.fault if self.path == "/15" else None
        if fault != "hangs up":
            self.send_response(fault or 200)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fault", [403, 503, "hangs up", "is down"])
def test_a_stand_in_for_a_servers_error_is_not_kept(folder, fault, overlaps):
    def fetch(number):
        try:
            client = http.client.HTTPConnection("127.0.0.1", ports[number == 15])
            client.request("GET", f"/{number}")
            with client.getresponse() as response:
                return number if response.status == 200 else -1
        except OSError:
            return -1

    class Fetched:
        def __init__(self):
            source = ringfeed.overlap(fetch) if overlaps else fetch
            self.load = ringfeed.cache(source, dir=folder, version=1, ignore="ports")

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return self.load(index)

    def run():
        dataset = Fetched()
        (values,) = ringfeed.Loader(dataset, batch_size=16, num_workers=0, collate_fn=list)
        return values, dataset.load.stats()["hits"]

    with http.server.HTTPServer(("127.0.0.1", 0), Failing, False) as web, socket.socket() as down:
        web.request_queue_size = 64
        web.server_bind()
        web.server_activate()
        down.bind(("127.0.0.1", 0))
        ports = [web.server_port, down.getsockname()[1] if fault == "is down" else web.server_port]
        web.fault = fault
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert run() == ([*range(15), -1], 0)
            web.fault, ports[1] = None, web.server_port
            assert run() == ([*range(16)], 15)
        finally:
            web.shutdown()


def unseen_value(number):
    """No walk looks into the signal mask."""
    return number, number >= 30 * (signal.SIGUSR1 in signal.pthread_sigmask(signal.SIG_BLOCK, ()))


@pytest.fixture
def unseen_change():
    yield lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


def test_the_error_for_a_sets_order_names_the_seed(folder):
    program = f"""import ringfeed
ringfeed.cache(lambda text: list(set(text)), dir="{folder}")("abcdefghijklmnopqrstuvwxyz")"""
    variables = environment()
    variables.pop("PYTHONHASHSEED", None)
    first, second = (
        subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
        for _ in range(2)
    )
    assert first.returncode == 0 and b"sort the set or set PYTHONHASHSEED" in second.stderr


def test_a_later_run_compares_hits_and_never_trusts_that_table_again(folder, unseen_change):
    hits_of_a_run(unseen_value, range(20), dir=folder)
    unseen_change()
    for _ in range(2):
        cached = ringfeed.cache(unseen_value, dir=folder)
        with pytest.raises(ValueError, match="came out different.*new version="):
            cached(10)
    cached.clear()
    assert [hits_of_a_run(unseen_value, range(20), dir=folder) for _ in range(2)] == [0, 20]


def test_under_the_variable_a_difference_is_an_error_only_after_unchecked_hits(
    folder, unseen_change, monkeypatch
):
    monkeypatch.setenv("RINGFEED_CACHE_DIR", str(folder))
    for version in "ab":
        hits_of_a_run(unseen_value, range(60), version=version)
    unseen_change()
    with pytest.warns(RuntimeWarning, match="came out different"):
        hits_of_a_run(unseen_value, [*range(60)] * 2, version="a")

    cached = ringfeed.cache(unseen_value, version="b")
    list(map(cached, range(30, 60)))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="may have been wrong"):
        list(map(cached, [*range(30)] * 100))


# Crashes


def fill_until_killed(folder, start):
    cached = ringfeed.cache(noise, dir=folder)
    for number in itertools.count(start):
        cached(number)


def test_writers_that_are_killed_leave_only_right_values(folder):
    for round_number in range(4):
        starts = [1000 * round_number + 500 * each for each in (0, 0, 1)]
        writers = [FORK.Process(target=fill_until_killed, args=(folder, each)) for each in starts]
        size = bytes_in(folder)
        for each in writers:
            each.start()
        eventually(lambda: bytes_in(folder) > size + 500_000 or not writers[2].is_alive())  # noqa: B023
        for each in writers:
            each.kill()
            each.join()
            assert each.exitcode == -signal.SIGKILL
    keys = [start + each for start in range(0, 4000, 500) for each in range(100)]
    assert hits_of_a_run(noise, keys, dir=folder) > 50
    assert hits_of_a_run(noise, keys, dir=folder) == len(keys)


def drop_pages(pages, chance):
    return [bytes(len(each)) if chance.random() < 0.05 else each for each in pages]


def reorder_pages(pages, chance):
    for _ in range(len(pages) // 20 + 1):
        first, second = chance.randrange(len(pages)), chance.randrange(len(pages))
        pages[first], pages[second] = pages[second], pages[first]
    return pages


def flip_bits(pages, chance):
    for page in chance.sample(pages, len(pages) // 10 + 1):
        page[chance.randrange(len(page))] ^= 1 << chance.randrange(8)
    return pages


DAMAGE = {
    "dropped pages": drop_pages,
    "reordered pages": reorder_pages,
    "flipped bits": flip_bits,
    "truncated": lambda pages, chance: [*pages[: len(pages) * 3 // 4], b"torn"],
    "zeroed": lambda pages, _: [bytes(len(each)) for each in pages],
    "noise": lambda pages, chance: [chance.randbytes(len(each)) for each in pages],
    "empty": lambda *_: [],
}


@pytest.mark.parametrize("suffix", ["data", "index"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_a_miss_and_is_mended(folder, damage, suffix):
    user = ringfeed.cache(noise, dir=folder)  # It has the files open meanwhile.
    kept = [user(each) for each in [*range(100)] * 2]
    (file,) = files_of(folder, suffix)
    content = file.read_bytes()
    pages = [bytearray(content[at : at + PAGE]) for at in range(0, len(content), PAGE)]
    file.write_bytes(b"".join(damage(pages, random.Random(1))))

    hits = hits_of_a_run(noise, range(100), dir=folder)
    assert hits < 100 or (damage, suffix) in ((flip_bits, "index"), (drop_pages, "index"))
    assert hits_of_a_run(noise, range(100), dir=folder) == 100
    for number in range(100):
        assert np.array_equal(kept[100 + number], noise(number))
        assert np.array_equal(user(number), noise(number))


def test_another_tables_files_and_another_format_are_misses(tmp_path):
    for source in (noise, other_noise):
        hits_of_a_run(source, range(20), dir=tmp_path / source.__name__)
    for suffix in ("data", "index"):
        (source,), (target,) = (
            files_of(tmp_path / each, suffix) for each in ("noise", "other_noise")
        )
        shutil.copyfile(source, target)
    assert hits_of_a_run(other_noise, range(20), dir=tmp_path / "other_noise") == 0

    (file,) = files_of(tmp_path / "noise", "data")
    first, second = (b"rfde" + struct.pack("<I", each) for each in (1, 2))
    file.write_bytes(file.read_bytes().replace(first, second))
    assert hits_of_a_run(noise, range(20), dir=tmp_path / "noise") == 0


def test_a_disk_that_takes_no_more_is_a_miss(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        hits_of_a_run(noise, range(100), dir=folder)

    (writer := FORK.Process(target=fill)).start()
    writer.join()
    assert writer.exitcode == 0 and 0 < hits_of_a_run(noise, range(100), dir=folder) < 40


def test_a_full_file_system_is_a_miss(tmp_path):
    mount = f'mount -t tmpfs -o size=600k,mode=700 none "{tmp_path}" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("this user may not mount a small file system")
    program = f"""if True:
        import numpy as np, ringfeed
        def make(number):
            return np.full(20_000, number, np.uint8)
        for run in range(2):
            cached = ringfeed.cache(make, dir="{tmp_path}/cache", capacity="1GiB")
            for number in range(100):
                if number == 10 and not run:
                    with open("{tmp_path}/other", "wb", buffering=0) as other:
                        other.write(bytes(600_000))
                assert (cached(number) == number).all()
        assert 10 <= cached.stats()["hits"] < 30, cached.stats()"""
    subprocess.run(
        [*prefix, sys.executable, "-W", "error", "-c", program], env=environment(), check=True
    )


def test_the_folder_may_be_deleted_in_a_run(folder):
    cached = ringfeed.cache(noise, dir=folder)
    for number in range(40):
        if number == 20:
            shutil.rmtree(folder)
        assert np.array_equal(cached(number), noise(number))
    assert hits_of_a_run(noise, range(21, 40), dir=folder) == 19


# The folder


def test_each_boot_writes_its_own_files_and_reads_all(folder):
    hits_of_a_run(noise, range(20), dir=folder)
    as_of_another_boot(folder, "another")
    theirs = {
        each: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.glob("*/another.*")
    }
    assert hits_of_a_run(noise, range(40), dir=folder) == 20
    assert theirs == {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in theirs}
    as_of_another_boot(folder, "third")
    assert hits_of_a_run(noise, range(40), dir=folder) == 40


def test_a_folder_that_others_can_write_to_is_refused(folder, monkeypatch):
    hits_of_a_run(noise, range(8), dir=folder)
    for mode in (0o770, 0o1707):
        folder.chmod(mode)
        with pytest.raises(ValueError, match="another user can write to.*chmod go-w"):
            ringfeed.cache(noise, dir=folder)
    monkeypatch.setenv("RINGFEED_CACHE_DIR", str(folder))
    with pytest.warns(RuntimeWarning, match="RINGFEED_CACHE_DIR is ignored.*another user"):
        assert hits_of_a_run(noise, [*range(8)] * 2) == 8

    folder.chmod(0o755)
    (file,) = files_of(folder, "data")
    file.parent.chmod(0o777)
    with pytest.raises(ValueError, match="another user can write to"):
        ringfeed.cache(noise, dir=folder)(0)
    file.parent.chmod(0o700)
    file.chmod(0o666)
    assert hits_of_a_run(noise, range(8), dir=folder) == 0


def test_the_variable_is_for_every_cache_that_does_not_say_otherwise(folder, monkeypatch):
    monkeypatch.setenv("RINGFEED_CACHE_DIR", str(folder))
    assert [hits_of_a_run(noise, range(50)) for _ in range(2)] == [0, 50]
    assert hits_of_a_run(noise, range(50), dir=False) == 0
    hits_of_a_run(other_noise, range(50), capacity=400_000)  # That is for this cache alone.
    assert 0 < hits_of_a_run(other_noise, range(50), capacity=400_000) < 35
    assert hits_of_a_run(noise, range(50)) == 50


def megabyte(number):
    return np.full(2**20, number, np.uint8)


def test_the_least_recently_used_table_goes_first_and_never_one_in_use(folder):
    def run(version, count=3):
        time.sleep(0.012)
        return hits_of_a_run(megabyte, range(count), dir=folder, version=version, capacity="10MiB")

    in_use = ringfeed.cache(megabyte, dir=folder, version="in use", capacity="10MiB")
    (worker := FORK.Process(target=lambda: list(map(in_use, range(3))))).start()
    worker.join()  # No process has the table open now.
    assert [run("a"), run("b"), run("a"), run("c"), run("a"), run("c")] == [0, 0, 3, 0, 3, 3]
    assert [run("large", 20), run("large", 20)] == [0, 6] and bytes_in(folder) < 10 * 2**20
    list(map(in_use, range(3)))
    assert in_use.stats()["hits"] == 3


def test_a_table_that_is_full_of_old_values_starts_afresh(tmp_path, folder):
    paths = [tmp_path / str(each) for each in range(60)]
    hits = []
    for letter in "abbb":
        if len(hits) < 2:
            for each in paths:
                each.write_text(letter * 20_000)
            time.sleep(0.012)
        hits.append(hits_of_a_run(read, paths, dir=folder, capacity=2_000_000))
    assert hits[:2] == [0, 0] and hits[3] == 60


def test_a_table_is_not_emptied_under_a_job_that_finds_it_fresh(folder, monkeypatch):
    def tagged(number):
        return getpass.getuser() * 20_000, number  # A library reads the variable.

    monkeypatch.setenv("LOGNAME", "a")
    user = ringfeed.cache(tagged, dir=folder, capacity=1_500_000)
    (worker := FORK.Process(target=lambda: list(map(user, range(60))))).start()
    worker.join()
    (data,) = files_of(folder, "data")
    content = data.read_bytes()

    monkeypatch.setenv("LOGNAME", "b")
    other = ringfeed.cache(tagged, dir=folder, capacity=data.stat().st_size + 500_000)
    assert all(other(each) == tagged(each) for each in range(50))
    assert other._ringfeed.is_full() and files_of(folder, "data") == [data]
    assert data.read_bytes().startswith(content)

    monkeypatch.setenv("LOGNAME", "a")
    assert all(user(each) == tagged(each) for each in range(50, 60))
    assert user.stats()["hits"] == 10


def busy_job(folder, shift, method, clears):
    cached = ringfeed.cache(functools.partial(shifted, shift), dir=folder, capacity="1MiB")
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=check_shifted, args=(cached, shift, n)) for n in (1, 2)]
    for each in workers:
        each.start()
    for _ in range(3 * clears):
        check_shifted(cached, shift, 3)
        cached.clear()
    for each in workers:
        each.join()
        assert each.exitcode == 0


def shifted(shift, number):
    return np.full(1000, 10 * number + shift)


def check_shifted(cached, shift, seed):
    for number in random.Random(seed).choices(range(100), k=200):
        assert (cached(number) == 10 * number + shift).all()


def test_jobs_that_clear_evict_and_die_beside_each_other_get_right_values(folder):
    hits_of_a_run(noise, range(60), dir=folder)
    (unused,) = files_of(folder, "data")
    kinds = (0, "fork", False), (0, "fork", True), (1, "spawn", False)
    jobs = [FORK.Process(target=busy_job, args=(folder, *each)) for each in kinds]
    victim = FORK.Process(
        target=lambda: list(
            map(
                ringfeed.cache(functools.partial(shifted, 0), dir=folder, capacity="1MiB"),
                itertools.count(),
            )
        )
    )
    for each in (victim, *jobs):
        each.start()
    jobs[0].join()
    victim.kill()
    for each in (victim, *jobs):
        each.join()
    assert [each.exitcode for each in (victim, *jobs)] == [-signal.SIGKILL, 0, 0, 0]
    assert not unused.exists() and bytes_in(folder) < 1.5 * 2**20


def test_a_read_only_folder_gives_hits_and_refuses_to_be_cleared(tmp_path, folder):
    prefix = ["setpriv", "--bounding-set=-dac_override"] * (
        os.geteuid() == 0
    )  # Root ignores modes.
    if prefix and (
        not shutil.which("setpriv")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("root cannot give up its right to write here")
    program = f"""if True:
        import subprocess, ringfeed
        for run in range(2):
            cached = ringfeed.cache(hex, dir="{folder}")
            assert all(cached(each) == hex(each) for each in range(10 + 10 * run))
            subprocess.run(["chmod", "-R", "a-w", "{folder}"], check=True)
        print(cached.stats()["hits"])
        cached.clear()"""
    command = [*prefix, sys.executable, "-c", program]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    assert done.stdout == "10\n" and "cannot be cleared" in done.stderr, done.stderr


def test_a_stand_in_for_a_passing_fault_is_not_kept(tmp_path, folder):
    def load(path):
        try:
            if path.name == "interrupted":
                os.kill(os.getpid(), signal.SIGINT * (os.getpgrp() == os.getpid()))
            return path.read_text()
        except BaseException:
            return "blank"

    def first_run():
        os.setpgid(0, 0)
        cached = ringfeed.cache(load, dir=folder)
        assert [cached(each) for each in paths[:-1]] == ["right"] * 8 + ["blank"]
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        assert cached(paths[-1]) == "blank"
        os._exit(0)

    paths = [write(tmp_path / str(each), "right") for each in (*range(8), "interrupted", "last")]
    (child := FORK.Process(target=first_run)).start()
    child.join()
    later = ringfeed.cache(load, dir=folder)
    assert child.exitcode == 0 and [later(each) for each in paths[:8]] == ["right"] * 8
    assert (later.stats()["hits"], later.stats()["entries"]) == (8, 8)


class Shape:
    factor = 1

    def area(self):
        return self.factor


def test_the_code_of_what_is_unpickled_counts(folder, monkeypatch):
    pickled = pickle.dumps(Shape())

    def area(number):
        return pickle.loads(pickled).area() if number == 19 else 0

    assert [hits_of_a_run(area, range(20), dir=folder) for _ in range(2)] == [0, 20]
    monkeypatch.setattr(Shape, "factor", 2)
    assert hits_of_a_run(area, range(20), dir=folder) == 19


EDITABLE = """
    import ringfeed, yaml

    class Twin:
        def __init__(self, is_copy=False):
            self.number = NUMBER * is_copy

    class Meta(type):
        def __call__(cls):
            return NUMBER

    class Made(metaclass=Meta):
        pass

    def tagged(loader, node):
        return NUMBER

    yaml.SafeLoader.add_constructor("!k", tagged)
    twin = Twin()
    for rare in (lambda: type(twin)(True).number, lambda: Made(), lambda: yaml.safe_load("!k a")):
        cached = ringfeed.cache(lambda n: rare() if n == 19 else 0, dir="cache")
        print([cached(n) for n in range(20)][19])
"""


def test_an_edit_to_code_that_is_reached_in_a_roundabout_way_is_a_miss(tmp_path):
    pytest.importorskip("yaml", reason="its registry is one of the ways")
    for number in "12":
        script = write(tmp_path / "train.py", EDITABLE.replace("NUMBER", number))
        command = [sys.executable, "-W", "error", script]
        printed = subprocess.check_output(command, env=environment(), cwd=tmp_path, text=True)
        assert printed.split() == [number] * 3


def test_clear_finds_the_values_that_follow_a_first_calls_change(folder):
    class Lazy:
        shift = None

        def __call__(self, number):
            if self.shift is None:
                self.shift = 1
            return number + self.shift

    def hits(clears):
        cached = ringfeed.cache(Lazy(), dir=folder)
        if clears:
            cached.clear()
        assert list(map(cached, range(10))) == [*range(1, 11)]
        return cached.stats()["hits"]

    assert [hits(False), hits(False), hits(True)] == [0, 9, 0]


def test_clear_removes_the_table_for_later_runs_too(folder):
    hits_of_a_run(noise, range(8), dir=folder)
    ringfeed.cache(noise, dir=folder).clear()
    assert not list(folder.iterdir())


def test_threads_share_it(folder):
    cached = ringfeed.cache(noise, dir=folder)
    threads = [
        threading.Thread(target=lambda first=first: list(map(cached, range(first, 200, 4))))
        for first in range(4)
    ]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert hits_of_a_run(noise, range(200), dir=folder) == 200


# Speed


def untouched_zeros(count):
    """Making it touches none of its memory, so reading it can only lose."""
    return np.frombuffer(mmap.mmap(-1, 8 * count, mmap.MAP_PRIVATE))


class Zeros:
    def __init__(self, folder):
        self.load = ringfeed.cache(untouched_zeros, dir=folder)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return len(self.load(1_000_000 + index % 2))


def test_hits_that_do_not_pay_are_paused_and_the_report_says_so(folder):
    zeros = Zeros(folder)
    loader = ringfeed.Loader(zeros, batch_size=20, num_workers=1)
    hits = []
    for _ in range(2):
        assert sum(int(np.sum(each)) for each in loader) == 400_000_200
        hits.append(zeros.load.stats()["hits"])
    assert 0 < hits[0] == hits[1] < 300  # The second epoch's worker has not had to find that out.
    assert "as it does not pay: a call took" in str(loader.report())


def test_a_full_cache_of_a_quick_function_is_paused_too(folder):
    cached = ringfeed.cache(abs, dir=folder, capacity=1)
    assert all(cached(-each) == each for each in range(20_000))
    assert "does not pay" in cached._ringfeed.remarks()[0]


def test_a_pause_ends_when_making_turns_out_slower_or_its_time_is_up(monkeypatch):
    def paused():
        payoff = Payoff()
        for _ in range(20):
            payoff.note_hit(0.01, 0.001)
        assert not payoff.is_using_hits and payoff.note_call(0.016, 16).length == 5
        return payoff

    payoff = paused()
    payoff.note_call(1.0, 16)
    assert payoff.is_using_hits
    payoff = paused()
    payoff.note_call(0.001, 1)
    assert payoff.is_paused
    monkeypatch.setattr(time, "monotonic", lambda: payoff.pause.until + 1)
    payoff.note_call(0.001, 1)
    assert payoff.is_using_hits


class Stopping:
    """Its keys are not its indices."""

    def __init__(self, folder, stops=False):
        self.load, self.stops = ringfeed.cache(megabyte, dir=folder), stops

    def __len__(self):
        return 16

    def __getitem__(self, index):
        value = self.load(100 - index)
        if self.stops:
            raise KeyError(index)
        return value[0]


def resident_megabytes(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = np.zeros(len(mapped) // mmap.PAGESIZE + 1, np.uint8)
        address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert not ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), pages.ctypes)
    return int((pages & 1).sum()) * mmap.PAGESIZE / 2**20


def test_the_first_sample_of_a_batch_has_the_others_read_ahead(folder):
    list(ringfeed.Loader(Stopping(folder), batch_size=4, num_workers=0))
    (data,) = files_of(folder, "data")
    with open(data, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_megabytes(data) > 1:
        pytest.skip("this file system keeps its pages in memory")
    with pytest.raises(KeyError):
        list(ringfeed.Loader(Stopping(folder, stops=True), 16, shuffle=True, num_workers=0))
    eventually(lambda: resident_megabytes(data) >= 16)


# Commands


def command(*arguments, program="ringfeed"):
    done = subprocess.run([BUILD / "tools" / program, *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_commands_list_and_remove_tables(folder):
    hits_of_a_run(other_noise, range(5), dir=folder, version="v7")
    time.sleep(0.012)
    live = ringfeed.cache(noise, dir=folder)
    list(map(live, range(9)))
    (folder / "notes.txt").write_text("the user's")

    _, first, second, total = (each.split() for each in command("cache", folder)[1].splitlines())
    assert first[1].endswith(".noise") and "9" in first and first[-2:] == ["in", "use"]
    assert second[1].endswith(".other_noise") and second[2] == "v7" and second[-1] == "ago"
    assert total[:2] == ["2", "tables,"]

    survey = json.loads(command("--json", "--pid", str(os.getpid()), program="inspect-ring")[1])
    (table,) = (each for each in survey["tables"] if each["path"].startswith(str(folder)))
    assert (table["kind"], table["entries"], table["users"]) == ("disk", 9, [os.getpid()])

    assert command("cache", folder, "--remove", first[0])[0] == 1
    assert "names 0 tables" in command("cache", folder, "--remove", "nothing")[1]
    assert command("cache", folder, "--remove", second[0])[0] == 0
    assert f"kept {first[0]}" in command("cache", folder, "--remove-all")[1]
    del live
    assert command("cache", folder, "--remove-all")[0] == 0
    assert [each.name for each in folder.iterdir()] == ["notes.txt"]
    assert command("cache", folder / "missing")[0] == 1
