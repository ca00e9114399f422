import collections
import copy
import dataclasses
import datetime
import enum
import io
import multiprocessing
import pickle
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from table_helpers import ByGlobal, ByMember, Decoding, decode, decorated_decode, write
from torch.utils.data import Subset
from torch_helpers import Samples

import ringfeed
from ringfeed.torch import DataLoader

Pair = collections.namedtuple("Pair", "a b")
Swapped = collections.namedtuple("Pair", "b a")
COMPARED = 5


class Split(enum.Enum):
    TRAIN = 1
    VALID = 2


@dataclasses.dataclass
class Crop:
    size: object


class Augmented:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        sample = torch.from_numpy(self.source[index])
        return sample.add_(torch.rand(1) + random.random() + np.random.random())


def epochs_of(loader, count=3):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return torch.cat([batch for _ in range(count) for batch in loader])


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_sample_is_made_once_and_the_batches_are_the_same(tmp_path, kind, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "shuffle": True}
    plain, source = Decoding(tmp_path / "plain"), Decoding(tmp_path / "cached")
    cached = ringfeed.cache(source)
    expected = epochs_of(kind(Augmented(plain), 4, **options))
    assert torch.equal(epochs_of(kind(Augmented(cached), 4, **options)), expected)
    assert 40 < source.made() <= 40 + 2 * (COMPARED + 1)
    stats = cached.stats()
    assert (stats["hits"], stats["misses"], stats["entries"]) == (80, 40, 40)
    assert 40 * 160_000 < stats["bytes"] < 41 * 160_000


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("make", [lambda log: ringfeed.cache(Decoding(log)), ByMember, ByGlobal])
@pytest.mark.usefixtures("spawns_without_torch")
def test_workers_that_are_not_forked_share_it_too(tmp_path, method, make):
    dataset = make(tmp_path / "log")
    loader = ringfeed.Loader(dataset, batch_size=8, num_workers=1, multiprocessing_context=method)
    for _ in range(2):
        assert [row[0] for batch in loader for row in batch] == list(range(40))
    assert dataset.made() <= 40 + COMPARED


def test_a_pools_workers_share_it(tmp_path):
    cached, log = ringfeed.cache(decode), tmp_path / "log"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.starmap(cached, [(log, each % 10) for each in range(40)], chunksize=1)
    assert cached.stats()["entries"] == 10 and log.stat().st_size == 10 + COMPARED


def test_a_copy_has_a_cache_of_its_own_unless_the_function_is_the_same(tmp_path):
    cached = ringfeed.cache(Decoding(tmp_path / "log"), capacity="1MiB")
    cached[0]
    for twin in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        assert (twin.stats()["entries"], twin.stats()["capacity"], twin[1][0]) == (0, 2**20, 1)
    function = ringfeed.cache(decode)
    copy.deepcopy(function)(tmp_path / "log", 1)
    assert function.stats()["entries"] == 1 and function.__name__ == "decode"
    assert pickle.loads(pickle.dumps(decorated_decode)) is decorated_decode


def hit_for(make):
    cached = ringfeed.cache(make)
    cached()
    for _ in range(COMPARED):
        cached()
    assert cached.stats()["hits"] == COMPARED
    return cached


@pytest.mark.parametrize("size", [3, 100_000])
def test_changing_a_value_never_changes_the_cache(size):
    cached = ringfeed.cache(lambda: {"a": np.ones(size), "t": torch.ones(size, 2).T, "l": [1]})
    for _ in range(3):
        value = cached()
        assert (value["a"].sum(), value["t"].sum(), value["l"]) == (size, 2 * size, [1])
        assert value["t"].stride() == (1, 2) and type(value) is dict
        value["a"] += 1
        value["t"].zero_()
        value["l"].append(2)


CUBE = np.random.default_rng(0).random((40, 50, 3), np.float32)
VIEWS = [
    CUBE.transpose(2, 0, 1),
    CUBE[:, :, ::-1],
    CUBE[3:30, 5:20],
    CUBE[..., 0],
    CUBE[::-2, None],
]
VIEWS += [CUBE.astype(">f4"), np.broadcast_to(CUBE[0], (4, 50, 3)), np.ma.masked_less(CUBE, 0.5)]


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_same_sums_bit_for_bit(view):
    got = hit_for(lambda: view)()
    assert (type(got), got.dtype, got.tolist()) == (type(view), view.dtype, view.tolist())
    for axes in (None, 0, -1, (0, 1)):
        assert got.sum(axes).tobytes() == view.sum(axes).tobytes()


class Boxes(torch.Tensor):
    pass


def test_what_is_the_same_each_time_is_never_called_different():
    def make():
        boxes = torch.ones(2, 4).as_subclass(Boxes)
        boxes.canvas = 3, 4
        return boxes, shared, shared[0], torch.eye(2).to_sparse(), np.zeros(4, "i4,f4")[::2]

    shared = ringfeed.share([{"a": [1]}])
    assert hit_for(make)()[0].canvas == (3, 4)


def test_a_counter_on_the_owner_does_not_have_every_hit_made_again(tmp_path):
    dataset = ByMember(tmp_path / "log")
    for dataset.reads in range(1000, 1200):
        dataset[dataset.reads % 10]
    assert dataset.made() <= 10 + COMPARED
    assert pickle.loads(pickle.dumps(dataset.load))(3)[0] == 3


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return lambda: Image.open(io.BytesIO(file.getvalue()))


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (250, 301, 4), np.uint8))
MODES = ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F"]
IMAGES = {mode: lambda mode=mode: NOISE.convert("RGB").convert(mode) for mode in MODES} | {
    "a palette with alpha": NOISE.quantize,
    "a transparent colour": saved(NOISE.convert("RGB").quantize(), "PNG", transparency=3),
    "transparent colours": saved(NOISE.quantize(), "PNG"),
    "16 bits": saved(Image.fromarray(np.arange(600, dtype=np.uint16).reshape(20, 30)), "PNG"),
    "JPEG": saved(NOISE.convert("RGB"), "JPEG", dpi=(7, 7), comment=b"a"),
    "GIF": saved(NOISE.convert("L"), "GIF"),
    "empty": lambda: Image.new("RGB", (0, 3)),
}


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.parametrize("is_alone", [True, False])
def test_an_image_keeps_its_mode_palette_and_info(name, is_alone):
    def seen(image):
        pixels = image.tobytes(), image.convert("RGBA").tobytes()
        return image.mode, image.size, image.format, image.info, image.getpalette(None), pixels

    cached = hit_for(IMAGES[name] if is_alone else lambda: (IMAGES[name](), 1))
    changed = cached() if is_alone else cached()[0]
    changed.paste(0, (0, 0, *changed.size))
    changed.info["a"] = 1
    assert seen(cached() if is_alone else cached()[0]) == seen(IMAGES[name]())


def test_an_rgb_image_of_any_width_keeps_each_pixel():
    def ramp(width):
        return Image.frombytes("RGB", (width, 3), bytes(range(9 * width)))

    cached = ringfeed.cache(ramp)
    for width in [*range(1, 20)] * 2:
        assert cached(width).tobytes() == bytes(range(9 * width))
    assert cached.stats()["hits"] == 19


def test_the_other_frames_of_an_animation_are_not_dropped_in_silence():
    frames = [Image.new("L", (2, 2), each) for each in (0, 255)]
    cached = hit_for(saved(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    with pytest.raises(ValueError, match="list of its frames"):
        cached().seek(1)


def test_an_exception_is_not_cached_and_none_is(tmp_path):
    cached = ringfeed.cache(lambda: (tmp_path / "file").read_text() or None)
    with pytest.raises(FileNotFoundError):
        cached()
    write(tmp_path / "file", "")
    assert (cached(), cached(), cached.stats()["hits"]) == (None, None, 1)


def test_a_hit_has_the_tags_of_its_file():
    exif = Image.Exif()
    exif[270] = "spacing=0.25"
    for kind in ("TIFF", "JPEG", "PNG"):
        make = saved(NOISE.convert("L"), kind, exif=exif)
        hit, plain = hit_for(make)(), make()
        assert type(hit) is type(plain) and dict(hit.getexif()) == dict(plain.getexif())
        assert hit.getexif()[270] == "spacing=0.25"
        assert dict(getattr(hit, "tag_v2", {})) == dict(getattr(plain, "tag_v2", {}))


def test_a_hit_can_be_exported_to_arrow():
    if not hasattr(Image, "fromarrow"):
        pytest.skip("this Pillow has no Arrow interface")
    hit = hit_for(lambda: Image.new("RGB", (64, 48), (1, 2, 3)))()
    assert Image.fromarrow(hit, "RGB", hit.size).getpixel((0, 0)) == (1, 2, 3)


def arguments():
    numbers = [1, 1.0, True, np.int64(1), np.int32(1), 1 + 0j, 0.0, -0.0, 2**70, None]
    texts = ["1", b"1", np.str_("1"), Path("1"), Path("2"), "\udc80", "a" * 999, "a" * 999 + "b"]
    groups = [
        (1, 2),
        [1, 2],
        Pair(1, 2),
        Swapped(1, 2),
        {1, 2},
        frozenset({1, 2}),
        {1: 2},
        (1.0, 2),
        slice(1, 2),
    ]
    arrays = [np.ones(2), np.ones(2, "f"), np.ones((1, 2)), torch.ones(2), np.arange(4.0)[::2]]
    others = [Split.TRAIN, Split.VALID, Crop(1), Crop(1.0), datetime.date(2000, 1, 1), range(2)]
    return numbers + texts + groups + arrays + others + [torch.int8, torch.uint8, int, float]


def test_keys_go_by_type_and_value():
    cached = ringfeed.cache(lambda *given, **named: repr((given, named)))
    calls = [((each,), {}) for each in arguments()] + [((), {"a": 1}), ((), {"b": 1}), ((1, 2), {})]
    calls += [(((1,), {"a": 1}), {}), ((1,), {"a": 1})]
    assert [cached(*given, **named) for given, named in calls] == list(map(repr, calls))
    for each in arguments():
        cached(each)
    assert (cached.stats()["misses"], cached.stats()["hits"]) == (len(calls), len(arguments()))


@pytest.mark.parametrize("argument", [object(), [Crop(object())], len, lambda: 1, threading.Lock()])
def test_an_argument_with_only_its_identity_is_refused(argument):
    with pytest.raises(TypeError, match="only its identity"):
        ringfeed.cache(repr)(argument)


def test_a_datasets_attributes_can_be_read_and_set(tmp_path):
    cached = ringfeed.cache(Decoding(tmp_path / "log"))
    assert (cached.count, len(cached), len(cached + cached)) == (40, 40, 80)
    assert not hasattr(cached, "absent") and not hasattr(cached, "__getitems__")
    twin = copy.copy(cached)
    assert cached[0][0] == twin[0][0] == 0
    cached.offset = 1
    assert (cached[0][0], twin[0][0], cached.__wrapped__.offset) == (1, 0, 1)


class Padded(torch.utils.data.Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return 32

    def __getitems__(self, indices):
        width = self.width or max(indices) + 1
        return [torch.arange(width) <= each for each in indices]


def test_a_sample_that_depends_on_its_batch_is_refused():
    with pytest.raises(ValueError, match="depends on its batch"):
        list(DataLoader(ringfeed.cache(Padded(None)), 8))
    cached = ringfeed.cache(Padded(32))
    assert torch.equal(epochs_of(DataLoader(cached, 8)), epochs_of(DataLoader(Padded(32), 8)))
    assert cached.stats()["hits"] == 64


def test_clear_forgets_every_value_in_every_process(tmp_path):
    source = Decoding(tmp_path / "log")
    cached = ringfeed.cache(source)
    with ringfeed.Loader(cached, 8, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        cached.clear()
        assert (cached.stats()["entries"], cached.stats()["bytes"]) == (0, 0)
        list(loader)
    assert (source.made(), cached.stats()["misses"], cached.stats()["entries"]) == (80, 80, 40)


def test_a_dataset_that_reads_whole_batches_is_asked_only_for_what_is_missing(tmp_path):
    source = Decoding(tmp_path / "log")
    cached = ringfeed.cache(Subset(source, range(39, -1, -1)))
    cached[0]
    assert epochs_of(DataLoader(cached, 8))[:, 0].tolist() == list(range(39, -1, -1)) * 3
    assert source.made() <= 40 + COMPARED


def test_when_full_it_admits_no_more_and_evicts_nothing(tmp_path):
    cached = ringfeed.cache(Decoding(tmp_path / "log"), capacity=10 * 161_000)
    assert epochs_of(DataLoader(cached, 4, shuffle=True), 5)[:, 0].sum() == 5 * sum(range(40))
    stats = cached.stats()
    assert (stats["entries"], stats["hits"]) == (10, 40) and stats["bytes"] <= stats["capacity"]


def test_the_default_capacity_is_divided_among_the_ranks(monkeypatch):
    alone = ringfeed.cache(repr).stats()["capacity"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert ringfeed.cache(repr).stats()["capacity"] == alone // 4


def test_default_caches_stop_together_at_the_machines_budget(tmp_path, monkeypatch):
    caches = [ringfeed.cache(Decoding(tmp_path / "log")) for _ in range(3)]
    budget = 50 * 160_000

    def room():
        posted = (each._ringfeed._finder.current() for each in caches)
        return max(budget - sum(each[1].table.stats()["bytes"] for each in posted if each), 0)

    monkeypatch.setattr(ringfeed._native, "room_for_caches", room)
    for each in caches:
        list(each)
    assert [each.stats()["entries"] for each in caches] == [40, 10, 0]
    assert len(list(ringfeed.cache(Decoding(tmp_path / "log"), capacity="1GiB"))) == 40


def test_the_report_says_when_it_is_full():
    cached = ringfeed.cache(lambda _: time.sleep(0.005) or np.ones(10_000), capacity="100KiB")
    loader = DataLoader(Samples(20, cached), 5)
    list(loader)
    assert loader.report()["change"] == "capacity" and "full" in loader.report()["advice"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ringfeed.cache(Stream()), "For a stream"),
        (lambda: ringfeed.cache(5), "give a function"),
        (lambda: ringfeed.cache(repr, capacity=-1), "capacity"),
        (lambda: ringfeed.cache(repr, capacity="much"), "much"),
        (lambda: ringfeed.cache(repr, ignore=[1]), "names of attributes"),
        (lambda: ringfeed.cache(repr, dir=3), "give the path of a folder"),
        (lambda: ringfeed.cache(repr, name="a", version="v" * 999), "at most 200"),
        (lambda: ringfeed.cache(lambda: (each for each in ()))(), "cannot be pickled"),
    ],
)
def test_bad_arguments_are_explained(call, words):
    with pytest.raises(ringfeed.Error, match=words):
        call()


@pytest.mark.parametrize("axes", [(2, 0, 1), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 1, 3)])
def test_a_permuted_tensor_keeps_its_strides(shape, axes):
    tensor = torch.rand(shape).permute(axes)
    for got in (hit_for(lambda: tensor)(), ringfeed.share([tensor.clone()])[0]):
        assert got.stride() == tensor.stride() and torch.equal(got, tensor)


def slowly(index):
    time.sleep(0.002)
    return index


def test_what_torchs_worker_does_to_send_a_batch_is_not_blamed_on_a_call():
    cached = ringfeed.cache(Samples(8, slowly))
    list(torch.utils.data.DataLoader(cached, 2, num_workers=2))
    assert cached.stats()["entries"] == 8
