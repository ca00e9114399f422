"""JPEG files of ImageNet's usual size, cut from the public photographs that scikit-image has."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import skimage.data
from PIL import Image

SIZE = 500, 375
CLASSES = 8


def write_photos(folder: Path, count: int) -> None:
    """In a folder for each class. Each is a crop at about its photograph's own resolution."""
    chance = random.Random(0)
    names = ("astronaut", "coffee", "rocket", "immunohistochemistry")
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in names]
    boxes = [_box_in(photos[number % len(photos)], chance) for number in range(count)]

    def write(number: int) -> None:
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        crop = photos[number % len(photos)].resize(SIZE, box=boxes[number])
        crop.save(path, quality=96, subsampling=0)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(write, range(count)))


def _box_in(photo: Image.Image, chance: random.Random) -> tuple[int, int, int, int]:
    width = chance.randint(photo.width * 9 // 10, photo.width)
    height = min(width * SIZE[1] // SIZE[0], photo.height)
    left, top = chance.randint(0, photo.width - width), chance.randint(0, photo.height - height)
    return left, top, left + width, top + height
