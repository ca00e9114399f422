"""What is known of libraries, by name. Whatever is not named here may keep state between calls."""

import collections
import enum
import io
import mmap
import re
import sys
import types
from array import array

from ..._duck_typing import attribute
from ..._fingerprint.libraries import is_users, package_of
from ..._fingerprint.walk import per_class
from ..._foreign.names import C_MODULES


class Nature(enum.Enum):
    CONTAINER = enum.auto()
    BUFFER = enum.auto()  # An array, whose subscript may be a view.
    STATELESS = enum.auto()  # Only a method with a name like set() or add() changes such an object.
    UNKNOWN = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONTAINERS = dict, list, tuple, set, frozenset, collections.deque
PYTHONS = sys.stdlib_module_names | {each[1:] for each in C_MODULES}
_BUFFERS = _words("numpy torch array mmap ctypes _ctypes")
_COMPUTE = _words("""
    builtins abc array base64 binascii bisect _bisect collections _collections contextlib copy
    dataclasses datetime enum functools _functools hashlib _hashlib heapq _heapq itertools json
    logging math operator _operator pathlib posixpath random re string struct _struct typing urllib
    warnings _warnings numpy scipy pandas polars pyarrow torch torchvision torchaudio albumentations
    kornia timm monai imgaug audiomentations tokenizers transformers sentencepiece tiktoken regex
    pycocotools omegaconf ml_collections pydantic loguru
""")
_SERVER_CLIENTS = _words("""
    urllib3 requests httpx httpx2 aiohttp boto3 botocore aioboto3 aiobotocore s3transfer google
    azure minio obstore fsspec s3fs gcsfs adlfs redis
""")
_CLIENTS = _SERVER_CLIENTS | _words("yarl asyncio _asyncio concurrent ringfeed")
_STORES = _words("h5py zarr xarray datasets safetensors zipfile tarfile")
_STATELESS = _COMPUTE | _CLIENTS | _STORES
# The functions of these keep nothing. Their objects may, as an image keeps its current frame.
_FUNCTIONS = _words("PIL cv2 skimage imageio tifffile soundfile librosa av decord nibabel pydicom")
_FUNCTIONS |= _words("rasterio lmdb einops yaml orjson ujson msgpack lz4 zstandard tqdm xxhash")
_STATELESS_CLASSES = _words("""
    sqlite3.Connection sqlite3.connect lmdb.Environment lmdb.Transaction lmdb.open lmdb.begin
    builtins.Environment builtins.Transaction builtins.begin zarr.open PIL.FreeTypeFont PIL.truetype
    threading.Event threading.local thread.local os.Environ ssl.SSLContext types.SimpleNamespace
    argparse.Namespace
""")
_STATEFUL_PACKAGES = _words("fileinput locale select signal turtle")
_STATEFUL_FUNCTIONS = _words("""
    posix.lseek posix.read posix.readv posix.write posix.dup2 os.fdopen cv2.randu cv2.randn
    cv2.randShuffle
""")
SETTINGS = _words("""
    chdir fchdir putenv umask setlocale set_default_dtype set_default_tensor_type setRNGSeed
    flock
""")
"""Functions that change what any other code does."""
LENIENT_SETTINGS = ("LOAD_TRUNCATED_IMAGES", True), ("MAX_IMAGE_PIXELS", None)
"""These only spare other samples an error of PIL's."""

_MUTATORS = re.compile(
    r"(append|extend|pop)(left|item)?|insert|remove|clear|sort|reverse|rotate|update|move_to_end"
    r"|add|discard|put|fill|resize|partition|itemset|eval|train|reset|seek|frombytes|close"
    r"|set|next|subtract|step|load_state_dict|randomize|fit|no_(padding|truncation)"
    r"|__(set|del)\w+__|(set|add|enable|disable|put)_\w+|\w+_update|[a-z]\w*_"
    r"|(upload|delete)\w*|[hm]set|set(ex|nx)|[lr](push|pop)|(in|de)cr(by)?"
)
_MOVE_POSITION = re.compile(r"(read|write)\w*")
_WRITE_ARGUMENTS = re.compile(
    r"\w*into1?|copyto|shuffle|put|putmask|place|fill_diagonal|at|heap\w+|insort\w*|setitem|memmove"
    r"|[a-z]\w*_"
)
_GIVE_DATA = re.compile(
    r"fetch(one|all|many)|read\w*|loads?|get|tell|(en|de)code\w*|tolist|len|int|float|str|bytes"
)
_LOOK_OUTSIDE = re.compile(
    r"exists?|is_?(file|dir)|stat|open|load$|read|dir$|glob|getsize|file|memmap"
)
_MAY_WRITE_FILES = re.compile(
    r"write|save|dump|export|sink|create|copy_|^to_|open|file|^move$", re.I
)
_QUERY = re.compile(r"\s*(select|pragma|with(?!.*\b(insert|update|delete|replace)\b))", re.I | re.S)

_SENDS = re.compile(
    r"(put|post|patch|delete|upload|pipe)(_\w+)?|[hm]?set|set(ex|nx)|[lr](push|pop)|(in|de)cr(by)?"
)
_SIGNS_OF_SENDING = _words("PUT POST PATCH DELETE put post patch delete data body w wb")
_PYTHONS_REQUESTS = _words("urllib.urlopen urllib.urlretrieve urllib.Request http.request")

_IN_C = types.MethodDescriptorType, types.WrapperDescriptorType

LOOK_AT_TYPE = _words("isinstance issubclass id callable hasattr")
GIVE_VIEWS = _words("""
    asarray asanyarray ascontiguousarray frombuffer from_numpy as_tensor memoryview cast reshape
    view ravel flatten squeeze unsqueeze expand_dims transpose permute moveaxis swapaxes narrow
    numpy detach contiguous to cpu float T data flat real __enter__ closing nullcontext
""")
PICK_ITEMS = _words("choice next min max get pop popleft popitem setdefault __getitem__")
HOLD_ARGUMENTS = _words("builtins itertools collections random copy functools contextlib asyncio")
GIVE_COPIES = _words("deepcopy repr str print int float bool bytes bytearray range")
RUN_LATER = _words("map filter zip enumerate iter reversed partial closing")
RELEASE = _words("__exit__ __aexit__ release")
RUN_UNSEEN_CODE = _words("eval exec globals import_module __import__")


@per_class
def is_users_class(kind: type) -> bool:
    """A class that is written in C may name a module that has no file, as a notebook's has none."""
    module: object = kind.__module__
    if not isinstance(module, str) or not is_users(module):
        return False
    return not any(
        (isinstance(each, _IN_C) and each.__objclass__ is kind)
        or type(each).__name__ == "instancemethod"  # pybind11's.
        for each in vars(kind).values()
    )


def package_named(value: object) -> str:
    """Of a class or a function, without the underscore of a module that is written in C."""
    package = package_of(value)
    return package[1:] if package in C_MODULES else package


def package_of_function(function: object) -> str:
    """Many functions that are written in C do not name their module."""
    owner = attribute(function, "__self__")
    if isinstance(owner, types.ModuleType) and not attribute(function, "__module__"):
        return owner.__name__.partition(".")[0]
    for each in (function, owner, attribute(function, "__objclass__")):
        if isinstance(attribute(each, "__module__"), str):
            return package_named(each)
    if attribute(sys.modules.get("cv2"), str(attribute(function, "__name__"))) is function:
        return "cv2"
    package = package_named(type(function))
    return "a library" if package == "builtins" else package


def library_base(kind: type) -> type:
    """The first of a class's bases that a library defines and that does something."""
    bases = (each for each in kind.__mro__ if not is_users_class(each))
    return next(each for each in bases if package_of(each) not in ("abc", "typing"))


@per_class
def nature_of_class(kind: type) -> Nature:
    base = library_base(kind)
    package = package_named(base)
    if issubclass(base, CONTAINERS):
        return Nature.CONTAINER
    is_array = package in _BUFFERS and (hasattr(base, "__array__") or package.endswith("ctypes"))
    if is_array or issubclass(base, bytearray | memoryview | array | mmap.mmap):
        return Nature.BUFFER
    if hasattr(base, "__next__") or hasattr(base, "seek"):
        return Nature.UNKNOWN
    is_listed = f"{package}.{base.__name__.lstrip('_')}" in _STATELESS_CLASSES
    is_known = package in _STATELESS and (package != "builtins" or base is object)
    return Nature.STATELESS if is_listed or is_known else Nature.UNKNOWN


def nature_of(value: object) -> Nature:
    if isinstance(value, io.IOBase) and not value.closed and not value.readable():
        return Nature.STATELESS  # A log.
    return nature_of_class(type(value))


def nature_of_result(package: str, name: str) -> Nature:
    if f"{package}.{name}" in _STATELESS_CLASSES:
        return Nature.STATELESS
    if name in ("open", "cursor", "iter"):
        return Nature.UNKNOWN
    if package in _BUFFERS:
        return Nature.BUFFER
    if package == "builtins" or gives_data(name):
        return Nature.CONTAINER
    return Nature.STATELESS if package in _STATELESS else Nature.UNKNOWN


def _is_known(package: str) -> bool:
    return package in _STATELESS or package in _FUNCTIONS or package in PYTHONS


def keeps_state(package: str, name: str) -> bool:
    """Whether a function may keep something in its library from one call to the next."""
    is_listed = package in _STATEFUL_PACKAGES or f"{package}.{name}" in _STATEFUL_FUNCTIONS
    return is_listed or not _is_known(package)


def may_write_in_c(package: str, name: str) -> bool:
    """Whether a function may write a file with no audit event."""
    is_audited = package in _CLIENTS or package in PYTHONS or package == "PIL"
    is_named = not is_audited and bool(_MAY_WRITE_FILES.search(name))
    return is_named or package.endswith("ctypes") or not _is_known(package)


def changes_database(method: str, statement: object) -> bool:
    """For SQLite. A statement that is not a constant may be any statement."""
    if method == "execute":
        return not (isinstance(statement, str) and _QUERY.match(statement))
    return method in ("executemany", "executescript", "backup", "deserialize", "blobopen")


def may_ask_server(package: str, name: str, is_in_call: bool) -> bool:
    """An unknown library that a marked function uses is likely to be a client."""
    is_client = package in _SERVER_CLIENTS or f"{package}.{name}" in _PYTHONS_REQUESTS
    return is_client or (is_in_call and not _is_known(package))


def changes_server(package: str, name: str, positional: int, words: set[object]) -> bool:
    """`words` are the call's keywords and constants. A method that is not a constant may be any."""
    if name == "request":
        return words.isdisjoint(("GET", "HEAD", "get", "head"))
    if name in ("urlopen", "Request", "stream", "open"):
        return (package == "urllib" and positional > 1) or not words.isdisjoint(_SIGNS_OF_SENDING)
    return bool(_SENDS.fullmatch(name))


def changes_owner(nature: Nature, name: str) -> bool:
    if nature is Nature.UNKNOWN or (nature is Nature.BUFFER and _MOVE_POSITION.fullmatch(name)):
        return True
    return bool(_MUTATORS.fullmatch(name))


def writes_arguments(name: str) -> bool:
    return bool(_WRITE_ARGUMENTS.fullmatch(name))


def may_fill(package: str, nature: Nature) -> bool:
    """OpenCV takes the array to fill among its other arguments."""
    return (package == "cv2" and nature is Nature.BUFFER) or keeps_state(package, "")


def gives_data(name: str) -> bool:
    """Whether the result is no way back to the object that gave the result."""
    return bool(_GIVE_DATA.fullmatch(name))


def looks_outside(package: str, name: str) -> bool:
    """Whether the result may differ in another run with the same seeds."""
    return package not in _COMPUTE or bool(_LOOK_OUTSIDE.search(name))


def may_hold_code(value: object) -> bool:
    package = package_named(type(value))
    return package not in _CLIENTS and package not in ("logging", "pandas", "numpy", "pycocotools")


@per_class
def is_dataset(kind: type) -> bool:
    """A library's dataset calls the user's functions in an order that matters, so it is read."""
    is_named = any("Dataset" in each.__name__ for each in kind.__mro__)
    is_store = package_of(kind) in _STORES | {"pyarrow", "netCDF4"}
    return is_named and not is_store and attribute(kind, "__getitem__") is not None
