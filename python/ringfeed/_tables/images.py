"""PIL's images. Their own pickle drops a palette's alpha, and copies the pixels twice more."""

import functools
import sys
from typing import Any

import numpy as np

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

    image = Image.new(mode, size, None)
    if pixels.size:
        image.frombytes(pixels.data)
    if palette is not None:
        image.putpalette(*palette)
    image.info = info
    vars(image).update(attributes)
    return image


def _seek(kept: int, frame: int) -> None:
    if frame != kept:
        raise BadValue("only one frame of this image was stored; store a list of its frames")
