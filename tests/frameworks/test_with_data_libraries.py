"""cache and "auto" on what real datasets are made of."""

import ast
import contextlib
import multiprocessing
import time

import numpy as np
import pytest
import torch

import ringfeed
from ringfeed.torch import DataLoader

# MONAI 1.6 uses it, and torch 2.16 has dropped it.
torch.jit.interface = getattr(torch.jit, "interface", lambda kind: kind)
albumentations, cv2, datasets, h5py, lmdb, monai = (
    pytest.importorskip(name, reason=f"{name} is not installed")
    for name in ("albumentations", "cv2", "datasets", "h5py", "lmdb", "monai")
)

pytestmark = pytest.mark.filterwarnings("error:.*(is fixed at|cache)")
COUNT = 24
PIXELS = np.random.default_rng(0).integers(0, 256, (COUNT, 8, 8, 3), np.uint8)


class Reading(torch.utils.data.Dataset):
    def __init__(self, read, steps=None):
        self.read, self.steps = read, steps

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = self.read(index)
        return image if self.steps is None else self.steps(image=image)["image"]


def epoch(dataset, workers=2, **options):
    batches = DataLoader(dataset, 4, num_workers=workers, **options)
    return np.concatenate([each["x"] if isinstance(each, dict) else each for each in batches])


class Pictures:
    def __init__(self, folder):
        self.folder = folder

    def write(self, pixels):
        for index, each in enumerate(pixels):
            cv2.imwrite(f"{self.folder}/{index}.png", each)

    def __call__(self, index):
        return cv2.imread(f"{self.folder}/{index}.png")


class Hdf5(Pictures):
    file = None

    def write(self, pixels):
        with h5py.File(self.folder / "data.h5", "w") as file:
            file["x"] = pixels

    def __call__(self, index):
        if self.file is None:
            self.file = h5py.File(self.folder / "data.h5")
        return self.file["x"][index]


class Lmdb(Pictures):
    base = None

    def write(self, pixels):
        with lmdb.open(str(self.folder)) as base, base.begin(write=True) as change:
            for index, each in enumerate(pixels):
                change.put(b"%d" % index, each.tobytes())

    def __call__(self, index):
        if self.base is None:
            self.base = lmdb.open(str(self.folder), readonly=True, lock=False)
        with self.base.begin() as reading:
            return np.frombuffer(reading.get(b"%d" % index), np.uint8).reshape(8, 8, 3).copy()


@pytest.mark.parametrize("kind", [Pictures, Hdf5, Lmdb])
@pytest.mark.parametrize("workers", [2, "auto"])
def test_files_that_native_code_opens_are_seen(tmp_path, kind, workers):
    cached = ringfeed.cache(Reading(kind(tmp_path)))
    for pixels in (PIXELS, 255 - PIXELS):
        kind(tmp_path).write(pixels)
        time.sleep(0.011)
        for _ in range(2):
            assert np.array_equal(epoch(cached, workers), pixels)
    assert cached.stats()["hits"] >= 2 * (COUNT - 2)


def test_an_open_file_that_has_been_replaced_is_not_taken_for_the_new_one(tmp_path):
    (tmp_path / "new").mkdir()
    Hdf5(tmp_path).write(PIXELS), Hdf5(tmp_path / "new").write(255 - PIXELS)
    reader = Hdf5(tmp_path)
    reader(0)
    (tmp_path / "new/data.h5").rename(tmp_path / "data.h5")
    time.sleep(0.011)
    cached = ringfeed.cache(Reading(reader))
    assert np.array_equal(epoch(cached, 0), PIXELS)
    reader.file.close()
    reader.file = h5py.File(tmp_path / "data.h5")
    assert np.array_equal(epoch(cached, 0), 255 - PIXELS)


def test_albumentations_is_cached_with_the_ignore_that_the_error_gives(monkeypatch):
    # On a slow machine the cache would be bypassed, to spare the walks.
    monkeypatch.setattr("ringfeed._caching.checker.Checker.can_afford_walk", lambda _: True)

    def plain():
        return Reading(PIXELS.__getitem__, albumentations.Compose([albumentations.Resize(4, 4)]))

    with pytest.raises(ValueError, match="ignore=") as caught:
        epoch(ringfeed.cache(plain()), 0)
    ignored = ast.literal_eval(str(caught.value).rpartition("ignore=")[2])
    cached = ringfeed.cache(plain(), ignore=ignored)
    for _ in range(2):
        assert np.array_equal(epoch(cached), epoch(plain()))
    assert cached.stats()["hits"] >= COUNT - 2  # A worker's first call may load libraries.
    cached.steps.transforms[0].height = 2
    assert epoch(cached).shape[1] == 2


def volumes(*steps):
    rows = [{"x": torch.from_numpy(each).float().permute(2, 0, 1)} for each in PIXELS]
    return monai.data.Dataset(rows, monai.transforms.Compose(steps))


RANDOM = {
    "albumentations": lambda: Reading(
        lambda _: PIXELS[0], albumentations.Compose([albumentations.GaussNoise(p=1)])
    ),
    "MONAI": lambda: volumes(monai.transforms.RandGaussianNoised("x", prob=1)),
    "OpenCV": lambda: Reading(lambda _: cv2.randn(np.zeros(4, np.float32), 0, 1)),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_librarys_generators_repeat_under_auto_and_are_not_frozen(kind):
    def run():
        torch.manual_seed(0)
        dataset = RANDOM[kind]()
        return np.concatenate([epoch(dataset, "auto") for _ in range(2)])

    first = run()
    assert np.array_equal(first, run()) and len(np.unique(first, axis=0)) == 2 * COUNT
    with pytest.raises(ValueError, match="freeze the augmentation"):
        epoch(ringfeed.cache(RANDOM[kind]()), 0)


def resized():
    return volumes(monai.transforms.Resized("x", (4, 4)))


def table(folder):
    rows = datasets.load_from_disk(str(folder))
    return rows.with_transform(lambda batch: {"x": torch.tensor(batch["x"])})


@pytest.mark.parametrize("kind", ["MONAI", "Hugging Face"])
def test_another_rank_hits(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGFEED_DIR", str(tmp_path))
    datasets.Dataset.from_dict({"x": PIXELS.tolist()}).save_to_disk(str(tmp_path / "rows"))
    make = resized if kind == "MONAI" else lambda: table(tmp_path / "rows")
    expected, first = epoch(make(), "auto"), ringfeed.cache(make(), name="ranks")
    assert np.array_equal(epoch(first), expected)

    def second_rank():
        assert np.array_equal(epoch(ringfeed.cache(make(), name="ranks")), expected)

    with contextlib.closing(
        multiprocessing.get_context("fork").Process(target=second_rank)
    ) as rank:
        rank.start(), rank.join()
        assert rank.exitcode == 0
    assert first.stats()["hits"] >= COUNT - 2
