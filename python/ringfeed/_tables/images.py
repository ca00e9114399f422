"""PIL's images. Their own pickle drops a palette's alpha, and copies the pixels twice more."""

import functools
import sys
from typing import Any

import numpy as np

from .. import _native
from .._errors import BadValue

_KEPT = ("format", "format_description", "filename")


def is_image(value: Any) -> bool:
    """Not one of a user's own class, which may have more to it."""
    module = sys.modules.get("PIL.Image")
    return (
        module is not None
        and isinstance(value, module.Image)
        and type(value).__module__.startswith("PIL.")
    )


def needs_no_pickle(image: Any) -> bool:
    image.load()  # Which may add to its info.
    return not getattr(image, "is_animated", False) and _is_plain(tuple(image.info.values()))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (int, float, str, bytes, bool, type(None))


def parts(image: Any) -> tuple[Any, ...]:
    """The arguments for restore()."""
    pixels = np.frombuffer(image.tobytes(), np.uint8)  # First, as it loads the image.
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        mode = image.im.getpalettemode()
        palette = bytes(image.getpalette(mode)), mode
    attributes = {name: getattr(image, name) for name in _KEPT if getattr(image, name, None)}
    if getattr(image, "is_animated", False):
        attributes |= {"is_animated": True, "n_frames": image.n_frames}
        attributes["seek"] = functools.partial(_seek, image.tell())
    return image.mode, image.size, pixels, palette, image.info, attributes


def restore(mode: str, size: Any, pixels: Any, palette: Any, info: Any, attributes: Any) -> Any:
    from PIL import Image

    if mode == "RGB" and pixels.size and _can_lend_pixels():
        image = _lend_pixels(size, pixels)
    else:
        image = Image.new(mode, size, None)
        if pixels.size:
            image.frombytes(pixels.data)
    if palette is not None:
        image.putpalette(*palette)
    image.info = dict(info)
    vars(image).update(attributes)
    return image


def _lend_pixels(size: Any, pixels: Any) -> Any:
    """What Image.frombuffer does for RGBX, and does not offer for RGB."""
    from PIL import Image

    core: Any = Image.core
    memory = core.map_buffer(_native.pad_pixels(pixels), size, "raw", 0, ("RGB", 0, 1))
    return Image.Image()._new(memory)


@functools.cache
def _can_lend_pixels() -> bool:
    """It is no part of PIL's public interface, so it is tried first."""
    pixels = np.arange(36, dtype=np.uint8)
    try:
        image = _lend_pixels((4, 3), pixels)
        image.load()[0, 0] = 0, 1, 2
        return (image.mode, image.tobytes()) == ("RGB", pixels.tobytes())
    except Exception:
        return False


def _seek(kept: int, frame: int) -> None:
    if frame != kept:
        raise BadValue("only one frame of this image was stored; store a list of its frames")
