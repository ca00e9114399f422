"""What samples hold across a marked call: they get a serial run's data, or an error."""

import argparse
import collections
import contextlib
import dataclasses
import fcntl
import functools
import importlib
import inspect
import io
import itertools
import json
import os
import queue
import random
import sqlite3
import subprocess
import tempfile
import threading
import time
import urllib.request

import numpy as np
import pytest
import torch
from helpers import eventually, run_python
from PIL import Image, ImageFile
from slow_store import SlowStore
from torch.utils import data
from torch_helpers import Samples, assert_same, seed_all

import ringfeed
from ringfeed.torch import DataLoader

pytestmark = pytest.mark.unsanitized
COUNT = 8
RECORDS = bytes(range(4 * COUNT))


class Reader:
    def __init__(self, path):
        self.path, self.at = path, 0

    def go_to(self, at):
        self.at = at

    def read(self):
        return RECORDS[self.at]

    @contextlib.contextmanager
    def placed(self, at):
        self.at = at
        yield self


class Numbers(dict):
    def __missing__(self, word):
        self[word] = len(self)
        return self[word]


@dataclasses.dataclass
class Row:
    url: int
    tags: list


class Base(data.Dataset):
    """Has one of everything. Each case uses a few."""

    lazy = None

    def __init__(self, fetch, path):
        self.fetch, self.path = fetch, str(path)
        self.file, self.files = io.BytesIO(RECORDS), [io.BytesIO(RECORDS) for _ in range(2)]
        self.buffer, self.array, self.tensor = bytearray(4), np.zeros((2, 2)), torch.zeros(2)
        self.list, self.dict, self.grid = [], {}, [[0], [0]]
        self.reader, self.args = Reader(path), argparse.Namespace(at=0)
        self.database = sqlite3.connect(":memory:")
        self.cursor, self.counter = self.database.cursor(), itertools.count()
        self.database.execute("create temp table scratch as select 0 as at")
        self.numbers, self.ids = Numbers(), collections.defaultdict(lambda: len(self.ids))
        self.groups = collections.defaultdict(list)
        self.locks = collections.defaultdict(threading.Lock)
        self.local, self.semaphore = threading.local(), threading.Semaphore(2)
        self.urls, self.labels, self.at = list(range(1000)), np.arange(COUNT), 0
        self.rows = [{"url": each, "boxes": [each]} for each in range(1000)]
        self.records = [Row(each, [each]) for each in range(COUNT)]

    def __len__(self):
        return COUNT

    def a_file(self, index):
        return self.files[index % 2]

    @functools.cached_property
    def opened(self):
        return io.BytesIO(RECORDS)

    @property
    def handle(self):
        if self.lazy is None:
            self.lazy = io.BytesIO(RECORDS)
        return self.lazy


HELD, HARMLESS = {}, {}


def held(name):
    return lambda function: HELD.setdefault(function.__name__, (function, name))


def harmless(function):
    return HARMLESS.setdefault(function.__name__, function)


@functools.cache
def shared_file(_):
    return io.BytesIO(RECORDS)


def write(path, value):
    with open(path, "w") as file:
        file.write(str(value))


def read(path):
    with open(path) as file:
        return file.read()


def move(file, index):
    file.seek(index)


@held("dataset.file")
def seek_then_read(self, index):
    self.file.seek(index)
    return self.fetch(index), self.file.read(1)


@held(r"dataset.files\[")
def through_helpers(self, index):
    move(file := self.a_file(index), index)
    return self.fetch(index), file.read(1)


@held("dataset.lazy")
def opened_on_first_use(self, index):
    self.handle.seek(index)
    return self.fetch(index), self.handle.read(1)


@held("dataset.opened")
def in_a_cached_property(self, index):
    self.opened.seek(index)
    return self.fetch(index), self.opened.read(1)


@held("shared_file")
def in_a_memo(self, index):
    (file := shared_file(self.path)).seek(index)
    return self.fetch(index), file.read(1)


@held("shared_file")
def twice_from_a_memo(self, index):
    shared_file(self.path).seek(index)
    return self.fetch(index), shared_file(self.path).read(1)


@held("dataset.local.file")
def in_a_thread_local(self, index):
    if not hasattr(self.local, "file"):
        self.local.file = io.BytesIO(RECORDS)
    self.local.file.seek(index)
    return self.fetch(index), self.local.file.read(1)


@held("posix")
def by_descriptor(self, index):
    if self.lazy is None:
        self.lazy = os.open(self.path, os.O_RDONLY)
    os.lseek(self.lazy, index, os.SEEK_SET)
    return self.fetch(index), os.read(self.lazy, 1)


@held("dataset.buffer")
def refilled_buffer(self, index):
    self.buffer[:] = bytes([index] * 4)
    return self.fetch(index), bytes(self.buffer)


@held("dataset.buffer")
def filled_by_a_library(self, index):
    io.BytesIO(RECORDS[index:]).readinto(memoryview(self.buffer))
    return self.fetch(index), bytes(self.buffer)


@held("dataset.array")
def through_a_view(self, index):
    np.add(index, [1, 2], out=(view := self.array[0]))
    return self.fetch(index), view.copy()


@held("dataset.tensor")
def tensor_in_place(self, index):
    self.tensor.fill_(index)
    return self.fetch(index), self.tensor.clone()


@held("dataset.list")
def refilled_list(self, index):
    self.list.clear()
    self.list += [index]
    return self.fetch(index), self.list[0]


@held("dataset.list")
def refilled_argument(self, index):
    self.list[:] = [index]
    return self.fetch(self.list)


@held(r"dataset.grid\[")
def nested_list(self, index):
    for row in self.grid:
        row[0] = index
    return self.fetch(index), np.array(self.grid)


@held("dataset.dict")
def keyed(self, index):
    self.dict[index % 2] = index
    return self.fetch(index), self.dict[index % 2]


@held("dataset.cursor")
def query(self, index):
    rows = self.cursor.execute("select ?1 union all select ?1 + 10", (index,))
    return sum(self.fetch(each) for (each,) in rows)


@held("dataset.lazy")
def query_on_first_use(self, index):
    self.lazy = self.lazy or self.database.cursor()
    self.lazy.execute("select ?", (index,))
    return self.fetch(index), self.lazy.fetchall()


@held("dataset.reader.at")
def users_object(self, index):
    self.reader.go_to(index)
    return self.fetch(index), self.reader.read()


@held("dataset.reader.at")
def around_a_block(self, index):
    with self.reader.placed(index) as reader:
        return self.fetch(index), reader.read()


@held("dataset.args.at")
def by_name(self, index):
    setattr(self.args, "at", index)  # noqa: B010
    return self.fetch(index), vars(self.args)["at"]


@held("dataset.at")
def attribute(self, index):
    self.at = index
    return self.fetch(index), self.at


@held("dataset.at")
def between_reads(self, index):
    self.fetch(index)
    self.at = index
    return self.fetch(index), self.at


@held("dataset.at")
def advanced_after_the_read(self, index):
    value = self.fetch(self.at)
    self.at += 1
    return value


@held("dataset.own")
def replaced_generator(self, index):
    self.own = np.random.default_rng(index)
    return self.fetch(index), self.own.random()


@held("dataset.counter")
def advanced_with_no_call(self, index):
    return index % 2 and self.fetch(index), next(self.counter)


@held("dataset.semaphore")
def semaphore(self, index):
    with self.semaphore:
        return self.fetch(index)


@held("import_module")
def unseen_code(self, index):
    importlib.import_module("operator").methodcaller("seek", index)(self.file)
    return self.fetch(index), self.file.read(1)


@held("dataset.array")
def output_with_no_keyword(self, index):
    np.add(index, [1, 2], self.array)
    return self.fetch(index), self.array.copy()


@held("dataset.transform")
def part_of_a_transform(self, index):
    self.transform.transforms[0].size = 1, 1 + index % 4
    return self.transform(Image.new("L", (4, 4), self.fetch(index)))


@held("dataset.lazy")
def fetched_on_first_use(self, index):
    if self.lazy is None:
        self.lazy = self.fetch(self.urls)
    return self.fetch(self.lazy[index])


def number_of(numbers, word):
    if word not in numbers:
        numbers[word] = len(numbers)
    return numbers[word]


@held("dataset.dict")
def numbered_in_order(self, index):
    return number_of(self.dict, index), number_of(self.dict, self.fetch(index) + COUNT)


@held("dataset.dict")
def numbered_by_setdefault(self, index):
    ids = self.dict
    return ids.setdefault(index, len(ids)), ids.setdefault(self.fetch(index) + COUNT, len(ids))


@held("dataset.ids")
def numbered_by_a_factory(self, index):
    return self.ids[index], self.ids[self.fetch(index) + COUNT]


@held("dataset.lazy")
def numbered_by_a_factory_on_first_use(self, index):
    if self.lazy is None:
        self.lazy = collections.defaultdict(itertools.count().__next__)
    return self.lazy[index], self.lazy[self.fetch(index) + COUNT]


@held("dataset.groups")
def grown_by_a_lookup_and_counted(self, index):
    return len(self.groups[index]), self.fetch(index), len(self.groups)


@harmless
def looked_up_with_a_default(self, index):
    return len(self.groups[index]), len(self.groups[self.fetch(index) + COUNT])


@held("dataset.numbers")
def numbered_if_missing(self, index):
    return self.numbers[index], self.numbers[self.fetch(index) + COUNT]


@held("dataset.dict")
def first_to_come(self, index):
    return [self.dict.setdefault(self.fetch(each) // 2, index) for each in (index, index + 3)]


@held("dataset.dict")
def first_to_fetch(self, index):
    group = index // 2
    if group not in self.dict:
        self.dict[group] = self.fetch(index)
    return self.dict[group]


@held("dataset.dict")
def filled_and_measured(self, index):
    if index not in self.dict:
        self.dict[index] = index
    return self.fetch(index), len(self.dict)


@held("dataset.dict")
def filled_and_asked(self, index):
    self.dict.setdefault(index, index)
    return self.fetch(index), index + 1 in self.dict


@held("SQLite")
def temporary_table(self, index):
    self.database.execute("update scratch set at = ?", (index,))
    return self.fetch(index), self.database.execute("select at from scratch").fetchall()


@held("SQLite")
def temporary_table_through_own_cursors(self, index):
    self.database.cursor().executescript(f"update scratch set at = {index}")
    cursor = self.database.cursor()
    return self.fetch(index), cursor.execute("select at from scratch").fetchall()


@held("SQLite")
def temporary_table_of_a_frame(self, index):
    self.frame[index : index + 1].to_sql("own", self.database, if_exists="replace")
    return self.fetch(index), self.database.execute("select url from own").fetchall()


@held("dataset.lazy")
def lock_made_on_first_use(self, index):
    self.lazy = self.lazy or threading.Lock()
    with self.lazy:
        return self.fetch(index)


@held(r"dataset.locks\[")
def lock_for_each_shard(self, index):
    with contextlib.ExitStack() as stack:
        stack.enter_context(self.locks[index // 2])
        return self.fetch(index)


@held("dataset.at")
def summed_across_the_call(self, index):
    self.at += self.fetch(index)
    return self.at


@held("dataset.list")
def appended_and_read(self, index):
    self.list.append(index)
    return self.fetch(index), self.list[-1]


@held("flock")
def file_locked(self, index):
    with open(self.path) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return self.fetch(index)


@held("filelock")
def locked_by_a_library(self, index):
    with self.filelock.FileLock(f"{self.path}.lock", timeout=0):
        return self.fetch(index)


@harmless
def counted_and_timed_in_retries(self, index):
    for _ in range(3):
        began = time.time()
        try:
            return self.fetch(index)
        except OSError:
            self.dict["errors"] += 1
        finally:
            self.at += time.time() - began
            self.list.append(time.time() - began)


@held("dataset.at")
def counted_with_a_local_copy(self, index):
    if os.path.exists(f"{self.path}.{index}"):
        self.at += 1
        return random.random()
    return self.fetch(index)


@held("dataset.at")
def counted_in_retries_after_a_draw(self, index):
    early, began = random.random(), time.time()
    for _ in range(3):
        try:
            return early, self.fetch(index)
        except OSError:
            self.at += time.time() - began


@harmless
def resized_by_opencv_in_retries(self, index):
    while True:
        with contextlib.suppress(OSError):
            return self.cv2.resize(np.full((4, 4), self.fetch(index), np.uint8), self.size)


@harmless
def lenient_with_images(self, index):
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    return Image.new("L", (1, 1), self.fetch(index)).getpixel((0, 0))


@harmless
def own_scratch_file(self, index):
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(self.path)) as file:
        write(file.name, index)
        return self.fetch(index), file.read()


@harmless
def one_scratch_file_after(self, index):
    write(self.path, self.fetch(index))
    return read(self.path)


@harmless
def copies_renamed_into_place(self, index):
    write(f"{self.path}.{index}", "shard")
    os.replace(f"{self.path}.{index}", self.path)
    return self.fetch(index), read(self.path)


@harmless
def tables(self, index):
    row, label = self.rows[index], self.labels[index]
    label += 1
    return (
        self.fetch(self.urls[index]),
        row["boxes"],
        label,
        self.labels[index],
        self.records[index].tags,
    )


@harmless
def own_copy_of_a_row(self, index):
    row = self.rows[index]
    row = dict(row)
    sample = {"meta": self.rows[index], "array": np.ones(2)}
    row["value"] = self.fetch(row["url"])
    sample["array"] /= 2
    return row, sample


@harmless
def file_before(self, index):
    self.file.seek(index)
    first = json.loads(str(self.file.read(1)[0]))
    return self.fetch(first), np.array([first])


@harmless
def file_after(self, index):
    self.file.seek(self.fetch(index))
    self.at += 1
    return self.file.read(1), self.at


@harmless
def own_file_and_cursor(self, index):
    rows = self.database.execute("select ?", (index,))
    with open(self.path, "rb") as file:
        file.seek(index)
        return self.fetch(index), file.read(1), rows.fetchall()


@harmless
def set_up_on_first_use(self, index):
    if self.lazy is None:
        self.lazy = np.arange(COUNT)
    if index % 2 not in self.dict:
        self.dict[index % 2] = np.arange(COUNT)
    return self.fetch(self.lazy[index]), self.lazy[index], self.dict[index % 2][index]


@harmless
def memos_in_retries(self, index):
    shard = index // 2
    url, _ = self.urls[shard], self.labels[shard]
    for _ in range(3):
        with contextlib.suppress(OSError):
            if shard not in self.dict:
                self.dict[shard] = np.arange(url + 1)
            own = self.rows[0].setdefault(shard, np.ones(shard))
            return self.fetch(index), self.dict[shard], own


@harmless
def memo_of_reads(self, index):
    url = self.urls[index]
    if index not in self.dict:
        self.dict[index] = self.fetch(url)
    return self.dict[index]


@harmless
def numbered_on_one_side(self, index):
    self.dict.setdefault(index % 3, len(self.dict))
    return self.fetch(index), self.dict[index % 3]


@harmless
def queries_on_both_sides(self, index):
    (url,) = self.database.execute("SELECT at + ? FROM scratch", (index,)).fetchone()
    return self.fetch(url), self.database.execute("select ?", (index,)).fetchall()


@harmless
def counted_before(self, index):
    self.at += 1
    return self.fetch(index)


@harmless
def retried_with_a_transform(self, index):
    for _ in range(3):
        with contextlib.suppress(OSError):
            return self.transform(Image.new("L", (4, 4), self.fetch(index)))


@harmless
def tokenized_on_both_sides(self, index):
    question = self.tokenizer.encode(f"a {index}").ids
    return torch.tensor(question), self.tokenizer.encode(str(self.fetch(index))).ids


@harmless
def frame(self, index):
    row = self.frame.iloc[index]
    return self.fetch(row.url), int(row["label"]), self.frame["label"][index]


def with_libraries(dataset, name):
    if "transform" in name:
        steps = pytest.importorskip("torchvision.transforms")
        own = steps.Lambda(lambda each: each + 1)
        dataset.transform = steps.Compose([steps.RandomCrop(2), steps.ToTensor(), own])
    if "tokenized" in name:
        tokenizers = pytest.importorskip("tokenizers")
        dataset.tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    if "opencv" in name:
        dataset.cv2, dataset.size = pytest.importorskip("cv2"), (2, 2)
    if "locked_by" in name:
        dataset.filelock = pytest.importorskip("filelock")
    if "frame" in name:
        table = {"url": range(COUNT), "label": range(COUNT)}
        dataset.frame = pytest.importorskip("pandas").DataFrame(table)
    return dataset


def as_text(samples):
    return str(samples)


def run(kind, dataset, workers=0):
    seed_all(0)
    return list(kind(dataset, 4, num_workers=workers, collate_fn=as_text))


def copied(value):
    return list(value) if isinstance(value, list) else value


def meeting(count):
    """A marked function whose first calls return only once so many are under way."""
    barrier, numbers = threading.Barrier(count), itertools.count()

    def fetch(value):
        if next(numbers) < count:
            barrier.wait(20)
        return value

    return ringfeed.overlap(fetch)


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    (path := tmp_path / "records").write_bytes(RECORDS)
    with contextlib.ExitStack() as stack:

        def make(function, fetch):
            dataset = type("Case", (Base,), {"__getitem__": function})(fetch, path)
            stack.callback(dataset.database.close)
            stack.callback(lambda: type(dataset.lazy) is int and os.close(dataset.lazy))
            return with_libraries(dataset, function.__name__)

        yield make


@pytest.mark.parametrize("case", HELD)
def test_what_is_held_across_a_call_gives_torchs_batches_and_one_warning(make, case):
    function, name = HELD[case]
    with pytest.warns(RuntimeWarning, match=f"reads do not overlap.* {name}") as caught:
        got = run(DataLoader, make(function, ringfeed.overlap(copied)))
    assert got == run(data.DataLoader, make(function, copied)) and len(caught) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", HARMLESS)
def test_ordinary_samples_overlap(make, case):
    got = run(DataLoader, make(HARMLESS[case], meeting(4)))
    assert got == run(data.DataLoader, make(HARMLESS[case], copied))


def test_a_held_file_in_a_part_of_a_joined_dataset_and_in_a_worker(make):
    def joined(fetch):
        parts = [make(HARMLESS["tables"], fetch), make(HELD["seek_then_read"][0], fetch)]
        return data.Subset(data.ConcatDataset(parts), range(4, 16))

    got = run(DataLoader, joined(ringfeed.overlap(copied)), 1)
    assert got == run(data.DataLoader, joined(copied))


def test_a_video_that_is_set_before_the_call_and_read_after(tmp_path):
    cv2 = pytest.importorskip("cv2")
    for index in range(COUNT):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.full((2, 2, 3), index, np.uint8))
    video = cv2.VideoCapture(str(tmp_path / "%d.png"), cv2.CAP_IMAGES)
    fetch = ringfeed.overlap(abs)

    def sample(index):
        video.set(cv2.CAP_PROP_POS_FRAMES, index)
        fetch(index)
        return int(video.read()[1][0, 0, 0])

    with pytest.warns(RuntimeWarning, match="uses video on both sides"):
        assert torch.cat(list(DataLoader(Samples(COUNT, sample), 4))).tolist() == [*range(COUNT)]


@pytest.mark.parametrize("first", [None, [0]])
def test_an_attribute_that_seems_to_be_set_up_but_changes_again_raises(make, first):
    def sample(self, index):
        shard = min(index // 2, 1)
        if self.lazy is None or self.at != shard:
            self.at, self.lazy = shard, [shard]
        return self.fetch(index), self.lazy[0]

    dataset = make(sample, ringfeed.overlap(abs))
    dataset.lazy = first
    with pytest.raises(ringfeed.BadValue, match="replaces dataset.lazy"):
        run(DataLoader, dataset)


@pytest.mark.filterwarnings("ignore:reads do not overlap")
def test_the_next_batch_sees_what_collate_fn_has_changed(make):
    def batches(kind, fetch):
        def collate(samples):
            dataset.at += 1
            return str(samples)

        dataset = make(lambda self, index: (self.at, self.fetch(index)), fetch)
        return list(kind(dataset, 2, num_workers=1, prefetch_factor=4, collate_fn=collate))

    assert batches(DataLoader, ringfeed.overlap(abs)) == batches(data.DataLoader, abs)


def write_and_rename(path, value):
    write(f"{path}.{value}", value)
    os.replace(f"{path}.{value}", path)


def write_on_a_thread(path, value):
    (thread := threading.Thread(target=write, args=(path, value))).start()
    thread.join()


def write_in_a_program(path, value):
    subprocess.run(f"echo {value} >'{path}'", shell=True, check=True)


def write_until_done(path, value):
    while True:
        with contextlib.suppress(BaseException):
            return write(path, value)


@pytest.mark.parametrize(
    "download", [write, write_and_rename, write_on_a_thread, write_in_a_program, write_until_done]
)
def test_a_scratch_file_with_a_fixed_name_gives_torchs_batches(tmp_path, download):
    def dataset(download):
        def sample(index):
            download(path := tmp_path / ("scratch" if index else "first"), index)
            return read(path), random.random(), write(tmp_path / "drawn", "")

        return Samples(COUNT, sample)

    def late(path, index):
        """The first sample has drawn by the time that the next two clash."""
        eventually(lambda: not index or (tmp_path / "drawn").exists())
        try:
            download(path, index)
        finally:
            (tmp_path / f"tried {index}").touch()
        eventually(lambda: index != 1 or len(list(tmp_path.glob("tried*"))) > 2)

    with pytest.warns(RuntimeWarning, match="several samples write .*scratch"):
        got = run(DataLoader, dataset(ringfeed.overlap(late)))
    assert got == run(data.DataLoader, dataset(download))


def write_picture(path, value):
    import cv2

    cv2.imwrite(path, np.full((1, 1), value, np.uint8))


def read_picture(path):
    return Image.open(path).getpixel((0, 0))


def write_tensor(path, value):
    torch.save(torch.tensor(value), path)


def rename_into_place(path, value):
    from pyarrow import fs

    write(part := f"{path}.{value}", value)
    fs.LocalFileSystem().move(part, path)


def write_through_map(path, value):
    torch.from_file(path, shared=True, size=1, dtype=torch.uint8)[0] = ord(str(value))


def write_in_place(path, value):
    with open(path, "r+") as file:
        file.write(str(value))


@pytest.mark.parametrize("is_in_call", [False, True])
@pytest.mark.parametrize(
    ("put", "get"),
    [
        (write_picture, read_picture),
        (write_tensor, torch.load),
        (rename_into_place, read),
        (write_in_place, read),
        (write_through_map, read),
    ],
)
def test_a_fixed_file_that_a_library_writes_gives_torchs_batches(tmp_path, put, get, is_in_call):
    if library := {rename_into_place: "pyarrow.fs", write_picture: "cv2"}.get(put):
        pytest.importorskip(library)
    write(path := str(tmp_path / "scratch.png"), "")

    def download(index):
        put(path, index)
        time.sleep(0.05 * (index == 0))  # The next samples write meanwhile.

    def before(fetch, index):
        put(path, index)
        return fetch(index), get(path)

    def inside(fetch, index):
        return fetch(index), get(path)

    def dataset(mark):
        sample, fetch = (inside, download) if is_in_call else (before, abs)
        return Samples(COUNT, functools.partial(sample, mark(fetch)))

    with pytest.warns(RuntimeWarning, match="reads do not overlap.*scratch.png"):
        got = run(DataLoader, dataset(ringfeed.overlap))
    assert got == run(data.DataLoader, dataset(lambda function: function))


def test_so_does_a_library_that_the_marked_function_imports(tmp_path):
    pytest.importorskip("cv2")
    run_python(f"""
        import warnings, numpy, ringfeed

        @ringfeed.overlap
        def download(index):
            import cv2
            cv2.imwrite("{tmp_path}/scratch.png", numpy.full((1, 1), index, "uint8"))
            return cv2

        class Pictures(list):
            def __getitem__(self, index):
                return download(index).imread("{tmp_path}/scratch.png").max()

        with warnings.catch_warnings(record=True) as caught:
            (batch,) = ringfeed.Loader(Pictures(range(4)), 4, num_workers=0)
        assert batch.tolist() == [0, 1, 2, 3] and "scratch.png" in str(caught[0].message)
    """)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("where", ["memory", "name", "dir"])
def test_a_file_that_is_opened_for_update_and_only_read_overlaps(tmp_path, monkeypatch, where):
    monkeypatch.setenv("RINGFEED_DIR", str(tmp_path))
    write(path := str(tmp_path / "table"), "\1")
    time.sleep(0.02)
    options = {"memory": {}, "name": {"name": "abs"}, "dir": {"dir": tmp_path / "cache"}}[where]
    fetch, cached = meeting(4), ringfeed.cache(abs, **options)

    def sample(index):
        one = torch.from_file(path, shared=True, size=1, dtype=torch.uint8).item()
        return fetch(one * cached(index))

    assert torch.cat(list(DataLoader(Samples(COUNT, sample), 4))).tolist() == [*range(COUNT)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_librarys_files_of_each_samples_own_and_the_trainers_overlap(tmp_path):
    fetch, folder, got = meeting(4), str(tmp_path), []

    def sample(index):
        with tempfile.NamedTemporaryFile(dir=folder) as file, open(f"{folder}/log", "a"):
            write_tensor(file.name, index)
            write_tensor(f"{folder}/{index}", index)
            return fetch(index) + torch.load(file.name) + torch.load(f"{folder}/{index}")

    for batch in DataLoader(Samples(COUNT, sample), 4):
        got += batch.tolist()
        for _ in range(2):
            write_tensor(f"{folder}/checkpoint", 0)
    assert got == [3 * index for index in range(COUNT)]


@pytest.mark.parametrize("number", [lambda d, w: d.setdefault(w, len(d)), lambda d, w: d[w]])
def test_words_that_the_marked_function_numbers_are_in_order(number):
    ids = collections.defaultdict(lambda: len(ids))
    fetch = ringfeed.overlap(lambda word: number(ids, word))
    with pytest.warns(RuntimeWarning, match="reads do not overlap.* ids"):
        assert torch.cat(list(DataLoader(Samples(COUNT, fetch), 4))).tolist() == [*range(COUNT)]


class Notepad(SlowStore):
    def serve(self, request):
        if request.command != "GET":
            self.last = request.path[1:].encode()
        return 200, {}, self.last


@pytest.fixture
def notepad(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Notepad() as server:
        yield server


@pytest.mark.parametrize("is_put_marked", [True, False])
@pytest.mark.parametrize("way", ["session", "function", "method", "urllib", "body"])
def test_a_key_that_a_sample_writes_and_its_marked_call_reads(notepad, way, is_put_marked):
    requests, url = pytest.importorskip("requests"), notepad.url
    session, request = requests.Session(), urllib.request
    put = {
        "session": lambda index: session.put(f"{url}/{index}"),
        "function": lambda index: requests.put(f"{url}/{index}"),
        "method": lambda index: requests.request("PUT", f"{url}/{index}"),
        "urllib": lambda index: request.urlopen(request.Request(f"{url}/{index}", method="PUT")),
        "body": lambda index: request.urlopen(f"{url}/{index}", b""),
    }[way]
    put = ringfeed.overlap(put) if is_put_marked else put
    get = ringfeed.overlap(lambda: int(requests.get(f"{url}/last").text))

    def sample(index):
        put(index).close()
        return get()

    with session, pytest.warns(RuntimeWarning, match="reads do not overlap"):
        assert torch.cat(list(DataLoader(Samples(COUNT, sample), 4))).tolist() == [*range(COUNT)]


def test_a_key_that_one_marked_function_both_writes_and_reads(notepad):
    requests, url = pytest.importorskip("requests"), notepad.url
    ask = ringfeed.overlap(lambda method, key: int(requests.request(method, f"{url}/{key}").text))
    dataset = Samples(COUNT, lambda index: [ask("PUT", index), ask("GET", "last")][1])
    with pytest.warns(RuntimeWarning, match="reads do not overlap.* a server's data"):
        assert torch.cat(list(DataLoader(dataset, 4))).tolist() == [*range(COUNT)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_requests_overlap_whose_replies_are_read_afterwards(notepad):
    requests, url, meet = pytest.importorskip("requests"), notepad.url, meeting(4)

    @ringfeed.overlap
    def ask(index):
        return meet(index), requests.put(f"{url}/1", data=b"")

    def sample(index):
        met, reply = ask(index)
        reply.raise_for_status()
        return met * int(reply.headers.get("data", reply.json()))

    assert torch.cat(list(DataLoader(Samples(COUNT, sample), 4))).tolist() == [*range(COUNT)]


def test_the_marked_function_may_take_again_a_lock_that_the_samples_made():
    locks = {}

    @ringfeed.overlap
    def fetch(index):
        return locks[0].acquire(timeout=5) and locks[0].release() is None

    def sample(index):
        with locks.setdefault(0, threading.RLock()):
            return fetch(index)

    with pytest.warns(RuntimeWarning, match="reads do not overlap.* locks"):
        assert torch.cat(list(DataLoader(Samples(COUNT, sample), 4))).all()


def test_a_fixed_scratch_file_raises_if_the_samples_cannot_be_made_again(make):
    def sample(self, index):
        self.at += 1
        write(self.path, index)
        return self.fetch(index), read(self.path)

    with pytest.raises(ringfeed.BadValue, match="several samples write .*records"):
        run(DataLoader, make(sample, ringfeed.overlap(abs)))


def test_an_empty_loop_of_reads_before_a_change_raises(make):
    def sample(self, index):
        return [self.fetch(each) for each in range(1 - index % 2)], next(self.counter)

    with pytest.raises(ringfeed.BadValue, match="may have changed dataset.counter before"):
        run(DataLoader, make(sample, ringfeed.overlap(abs)))


def test_a_way_to_the_call_that_the_code_does_not_show_is_not_trusted(make):
    def hidden(self, index):
        self.file.seek(index)
        return self.fetch(index), self.file.read(1)

    def sample(self, index):
        return self and hidden and inspect.currentframe().f_locals["hidden"](self, index)

    with pytest.warns(RuntimeWarning, match=r"hidden\(\) leads to a marked call"):
        got = run(DataLoader, make(sample, ringfeed.overlap(abs)))
    assert got == run(data.DataLoader, make(hidden, abs))


def draws_first(fetch, folder, index):
    early = random.random()
    if not os.path.exists(f"{folder}/{index}"):
        fetch(index)
    return early, random.random()


def draws_between(fetch, folder, index):
    try:
        open(f"{folder}/{index}").close()
    except FileNotFoundError:
        fetch(index)
    early = random.random()
    return early, fetch(index), random.random()


def reads_what_is_missing(fetch, folder, index):
    early, missing = random.random(), {str(index)} - set(os.listdir(folder))
    for each in missing:
        fetch(int(each))
    return early, random.random()


@pytest.mark.filterwarnings("ignore:reads do not overlap where a sample draws")
@pytest.mark.parametrize(
    ("sample", "workers"),
    [(draws_first, 0), (draws_first, 2), (draws_between, 0), (reads_what_is_missing, 0)],
)
def test_draws_before_a_call_that_a_local_copy_may_save_are_torchs(tmp_path, sample, workers):
    def dataset(fetch):
        return Samples(COUNT, functools.partial(sample, fetch, str(tmp_path)))

    wanted = run(data.DataLoader, dataset(abs), workers)
    for copies in ((), (0, 1, 5), range(COUNT)):
        for index in copies:
            (tmp_path / str(index)).touch()
        assert run(DataLoader, dataset(ringfeed.overlap(abs)), workers) == wanted


def test_such_a_sample_warns_and_reads_once(tmp_path):
    asked = queue.SimpleQueue()
    fetch = ringfeed.overlap(lambda index: asked.put(index))
    with pytest.warns(RuntimeWarning, match="draws before a marked call that it may skip"):
        run(DataLoader, Samples(COUNT, functools.partial(draws_first, fetch, str(tmp_path))))
    assert asked.qsize() == COUNT


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_draws_before_reads_that_no_copy_decides_still_overlap():
    fetch = meeting(4)
    dataset = Samples(COUNT, lambda _: [fetch(each) for each in random.sample(range(9), 2)])
    assert len(set(run(DataLoader, dataset))) == 2


@pytest.mark.filterwarnings("ignore:reads do not overlap")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_seeds_opencv_draws_as_in_torch(workers):
    cv2 = pytest.importorskip("cv2")

    def sample(fetch, index):
        cv2.setRNGSeed(index + 1)
        return fetch(index), cv2.randu(np.zeros(2), 0, 1), random.random()

    ours, stock = (
        Samples(COUNT, functools.partial(sample, f)) for f in (ringfeed.overlap(abs), abs)
    )
    assert_same(run(DataLoader, ours, workers), run(data.DataLoader, stock, workers))


@pytest.mark.parametrize("blocks", [False, True])
def test_unread_responses_work_or_else_raise_if_they_hold_up_a_pool(monkeypatch, blocks):
    urllib3 = pytest.importorskip("urllib3")
    monkeypatch.setattr("ringfeed._overlap.turns._POOL_SECONDS", 0.05)
    others, responses = threading.Event(), []
    with SlowStore() as store, urllib3.PoolManager(maxsize=2, block=blocks) as pool:

        @ringfeed.overlap
        def fetch(index):
            if index == 0:
                others.wait(20)
            response = pool.request("GET", f"{store.url}/{index}", preload_content=False)
            responses.append(response)
            if len(responses) == 2:
                others.set()
            return response

        batches = iter(DataLoader(Samples(4, lambda index: fetch(index).read()), 4))
        if blocks:
            with pytest.raises(ringfeed.BadValue, match=r"fetch\(0\) waits for a connection"):
                next(batches)
            responses[0].drain_conn()
            responses[1].drain_conn()
            eventually(lambda: len(responses) == 4)
        else:
            assert next(batches)[3] == b"the object 3"
