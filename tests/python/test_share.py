import collections
import copy
import dataclasses
import enum
import fractions
import functools
import gc
import heapq
import importlib.util
import io
import json
import math
import multiprocessing
import operator
import os
import pickle
import random
import sys
import types
import weakref
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from helpers import round_trip, run_python
from PIL import Image
from table_helpers import Records, record
from torch.utils import _pytree
from torch.utils.data import ConcatDataset, Subset, default_collate

import ringfeed
from ringfeed._values import pickling
from ringfeed.torch import DataLoader

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Sample:
    label: int
    boxes: list


@dataclasses.dataclass(slots=True)
class Slotted:
    label: int
    boxes: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    boxes: tuple


class Registered:
    def __init_subclass__(cls, key):
        pass


class AttributeDict(dict):
    def __init__(self, **members):
        super().__init__(**members)
        self.__dict__ = self


class Plain:
    """It compares by identity."""

    def __init__(self, value=None):
        self._value = value

    @functools.cached_property
    def draw(self):
        return random.random()


class Forgetful(Plain):
    def __getstate__(self):
        return {}


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


def share_copy(container):
    """For items that the test holds too."""
    return ringfeed.share(copy.deepcopy(container))


def is_shared(container):
    return type(container) is not container.__class__


def holding(**attributes):
    return types.SimpleNamespace(**attributes)


ITEMS = [
    *(None, True, -(2**63), 2**80, 1.5, "é\udc80", b"\0", (), [], {}, record(3), Point(1, [2])),
    *(PurePosixPath("a/b"), Colour.RED, {1, 2}, frozenset({3}), np.float32(2), np.str_("a")),
    *(Sample(1, [2]), Slotted(1, [2]), Frozen((1,)), types.SimpleNamespace(a=[1]), range(3)),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], 4)),
    *(collections.defaultdict(list, a=[1]), bytearray(b"ab"), AttributeDict(a=[1]), 1j),
]


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_sequence_reads_as_the_original(kind):
    original = kind(ITEMS)
    shared = share_copy(original)
    assert shared == original and original == shared and shared != original[1:]
    assert isinstance(shared, kind) and len(shared) == len(original)
    for got, expected in zip(shared, original, strict=True):
        assert isinstance(got, type(expected)) and repr(got) == repr(expected)
    assert kind(reversed(shared)) == original[::-1]
    chance = random.Random(0)
    for _ in range(100):
        ends = [chance.choice([None, chance.randrange(-40, 40)]) for _ in range(2)]
        part = slice(*ends, chance.choice([None, 2, -1, -3]))
        assert shared[part] == original[part] and type(shared[part]) is kind
    assert shared[-2] == shared[np.int64(len(ITEMS) - 2)] == shared[torch.tensor(-2)] == ITEMS[-2]
    with pytest.raises(IndexError, match=f"{kind.__name__} index out of range"):
        shared[len(ITEMS)]
    with pytest.raises(TypeError, match=f"{kind.__name__} indices must be integers"):
        shared["a"]


def test_a_sequence_has_the_originals_operators():
    shared = ringfeed.share([3, 1, 3])
    assert shared + shared == 2 * shared == [3, 1, 3] * 2
    assert [0] + shared == [0, 3, 1, 3]  # noqa: RUF005
    assert (shared.index(1), shared.count(3), 1 in shared, shared < [4]) == (1, 2, True, True)
    assert shared != (3, 1, 3) and hash(ringfeed.share((1, 2))) == hash((1, 2))
    assert np.array(shared).tolist() == torch.tensor(shared).tolist() == shared.copy() == [3, 1, 3]
    assert sorted(random.sample(shared, 3)) == [1, 3, 3] and not ringfeed.share([])


PLAIN_KEYS = [0, 1, -1, 2**70, 0.5, "1", b"1", "\udc80", None, (1, "a"), (), np.int64(7), 1e300]
ODD_KEYS = [Path("a"), Colour.RED, frozenset({1}), fractions.Fraction(1, 3), Frozen((1,))]
PROBES = [True, False, 1.0, -0.0, np.uint8(1), np.float32(0.5), np.str_("1"), Point(1.0, "a"), 7]
PROBES += [fractions.Fraction(1, 2), collections.UserString("1"), 1 + 0j, float("inf"), 2, "2"]
PROBES += [float("nan"), int(1e300), torch.tensor(1), (1, Path("a"))]


@pytest.mark.parametrize("keys", [PLAIN_KEYS, PLAIN_KEYS + ODD_KEYS])
def test_a_dict_finds_just_what_the_original_does(keys):
    original = {key: [place] for place, key in enumerate(keys)}
    shared = ringfeed.share(original)
    assert shared == original and original == shared and dict(shared) == {**shared} == original
    assert list(shared.items()) == list(original.items()) and shared.keys() == original.keys()
    assert [type(each) for each in shared] == [type(each) for each in original]
    assert list(reversed(shared.values())) == list(reversed(original.values()))
    for key in PLAIN_KEYS + ODD_KEYS + PROBES:
        assert (shared.get(key, "no"), key in shared) == (original.get(key, "no"), key in original)
    with pytest.raises(KeyError, match="absent"):
        shared["absent"]
    with pytest.raises(TypeError, match="unhashable"):
        shared[[1]]


def test_the_standard_librarys_dicts_keep_their_ways():
    groups = ringfeed.share(collections.defaultdict(list, a=[1]))
    assert (groups["a"], "b" in groups, groups["b"], "b" in groups) == ([1], False, [], True)
    assert (list(groups), len(groups), groups) == (["a", "b"], 2, {"a": [1], "b": []})
    with pytest.raises(TypeError, match="read-only"):
        groups["b"].append(2)
    assert copy.deepcopy(groups).default_factory is list
    counts = ringfeed.share(collections.Counter("aab"))
    assert (counts["z"], counts.most_common(1)) == (0, [("a", 2)])


@pytest.mark.parametrize(
    ("item", "write"),
    [
        (record(1), "item['label'] = 0"),
        (record(1), "del item['label']"),
        (record(1), "item.update(a=1)"),
        (record(1), "item |= {'a': 1}"),
        (record(1), "item.pop('label')"),
        (record(1), "item['box'][0] += 1"),
        (record(1), "item['box'].sort(reverse=True)"),
        (record(1), "box = item['box']; box += [1]"),
        ({"path": Path("a"), "box": [1]}, "item['box'].clear()"),
        (Point(1, [2]), "item.y.append(3)"),
        (Sample(1, [2]), "item.label = 0"),
        (Sample(1, [2]), "item.boxes.append(0)"),
        (Slotted(1, [2]), "item.label = 0"),
        (Slotted(1, [2]), "item.boxes.append(0)"),
        (Frozen(([1],)), "item.boxes[0].append(0)"),
        (types.SimpleNamespace(a=1), "item.b = 1"),
        (types.SimpleNamespace(_a=1), "item._a = 2"),
        (AttributeDict(a=1), "item.a = 2"),
        ({1}, "item.add(2)"),
        (bytearray(1), "item[0] = 1"),
        (collections.deque([1]), "item.appendleft(1)"),
        (collections.OrderedDict(a=1, b=2), "item.move_to_end('a')"),
        (collections.defaultdict(list, a=[]), "item['a'].append(1)"),
        (collections.Counter("a"), "item.subtract('a')"),
    ],
)
def test_a_write_to_an_item_is_an_error_and_one_to_its_copy_is_not(item, write):
    shared = share_copy([item])
    with pytest.raises(TypeError, match="copy the item first"):
        exec(write, {"item": shared[0]})
    expected = copy.deepcopy(item)
    exec(write, {"item": expected})
    for own in (copy.deepcopy(shared[0]), pickle.loads(pickle.dumps(shared[0]))):
        exec(write, {"item": own})
        assert type(own) is type(item) and own == expected
    assert type(copy.copy(shared[0])) is type(item) and shared == [item]


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("wrap", [lambda each: {"x": each}, lambda each: {"x": each, "p": Path()}])
def test_a_write_to_an_array_is_an_error_and_one_to_a_copy_reaches_no_one(size, wrap):
    shared = ringfeed.share([wrap(np.ones(size)), wrap(torch.ones(size))])
    with pytest.raises(ValueError, match="read-only"):
        shared[0]["x"][0] = 5
    for own in (*copy.deepcopy(shared), *map(copy.deepcopy, shared)):
        own["x"] += 1
    assert shared[1]["x"].sum() == shared[0]["x"].sum() == size


def test_a_write_to_the_container_is_an_error():
    rows, table = ringfeed.share([1, 2]), ringfeed.share({"a": 1})
    writes = "rows[0] = 1", "rows.append(1)", "rows += [1]", "del rows[0]", "random.shuffle(rows)"
    for write in (*writes, "table['b'] = 1", "table.setdefault('b')", "table |= {}", "rows.a = 1"):
        with pytest.raises(TypeError, match="read-only"):
            exec(write, {"rows": rows, "table": table, "random": random})


def test_an_item_passes_for_a_dict_and_its_copies_are_ordinary():
    item = ringfeed.share([record(1)])[0]
    assert type(item) == dict and type(item["box"]) == list  # noqa: E721
    assert _pytree.tree_flatten(item)[0] == _pytree.tree_flatten(record(1))[0]
    assert json.dumps(item) == json.dumps(record(1))
    for own in (item.copy(), dict(item), type(item)(item), item | {}, {**item}):
        assert type(own) is dict
    assert dataclasses.replace(ringfeed.share([Sample(1, [])])[0], label=2) == Sample(2, [])


def test_aliases_and_cycles_within_an_item_are_kept():
    inner = [1]
    loop = {"a": inner, "b": inner}
    loop["self"] = loop
    item = share_copy([loop])[0]
    assert item["a"] is item["b"] and item["self"] is item
    own = copy.deepcopy(item)
    assert own["a"] is own["b"] and own["self"] is own and type(own) is dict


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_items_collate_and_can_be_sent():
    original = [record(each) | {"x": torch.full((2,), each), "y": np.ones(3)} for each in range(8)]
    shared = ringfeed.share(original)
    expected = repr(default_collate(original))
    assert repr(default_collate(list(shared))) == expected
    assert repr(ringfeed.collate(list(shared))) == repr(ringfeed.collate(original))
    for kind in (DataLoader, torch.utils.data.DataLoader):
        assert [repr(each) for each in kind(shared, 8, num_workers=1)] == [expected]
    arrived = round_trip(shared[3])
    assert repr(arrived) == repr(original[3]) and type(arrived) is dict
    assert type(round_trip(ringfeed.share([1, 2]))) is list


def test_the_large_lists_of_an_index_are_not_decoded_whole():
    rows = [record(each) for each in range(1000)]
    index = share_copy({"rows": rows, "splits": {"train": rows}, "name": "a"})
    assert is_shared(index["rows"]) and index["rows"] is index["splits"]["train"]
    assert index == {"rows": rows, "splits": {"train": rows}, "name": "a"}
    own = copy.deepcopy(index)
    assert type(own["rows"]) is list and own["rows"] is own["splits"]["train"]


@pytest.mark.parametrize("original", [[record(1)], (record(1),), {"a": record(1)}])
def test_pickle_deepcopy_and_queues_give_the_contents(original):
    shared = ringfeed.share(original)
    dumps = [pickle.dumps(shared), multiprocessing.reduction.ForkingPickler.dumps(shared)]
    assert not any(b"ringfeed" in bytes(each) for each in dumps)
    for own in (*map(pickle.loads, dumps), copy.deepcopy(shared)):
        assert type(own) is type(original) and own == original
        assert type(own["a" if type(own) is dict else 0]) is dict


def test_a_datasets_containers_are_replaced_wherever_they_are(capsys):
    inner, other = Records(1000), Records(2000)
    inner.index = holding(by_split={"train": {each: each for each in range(1500)}}, few=[1])
    inner.parent = dataset = ConcatDataset([Subset(inner, list(range(1000))), other])
    expected = copy.deepcopy(list(dataset))
    assert ringfeed.share(dataset) is dataset and list(dataset) == expected
    assert inner.rows is inner.same_rows and type(inner.rows) is not list
    assert type(inner.index.few) is list
    assert capsys.readouterr().err.replace("ringfeed.share(ConcatDataset): ", "").splitlines() == [
        "shared datasets[0].dataset.rows = datasets[0].dataset.same_rows (1,000 items)",
        "shared datasets[0].dataset.index.by_split.train (1,500 items)",
        "shared datasets[0].indices (1,000 items)",
        "shared datasets[1].rows = datasets[1].same_rows (2,000 items)",
    ]
    ringfeed.share(dataset)
    assert "found no list" in capsys.readouterr().err
    twin = copy.deepcopy(other)
    assert twin.rows is twin.same_rows and type(twin.rows) is list


def test_what_cannot_be_shared_is_named_and_left(capsys):
    dataset = Records(1000)
    dataset.seen = set(range(1000))
    dataset.calls = [lambda: 1 for _ in range(1000)]
    dataset.images = [Image.new("L", (1, 1)) for _ in range(1000)]
    dataset.pair = ([0] * 1000, 1)
    dataset.words = collections.defaultdict(lambda: 0, dict.fromkeys(range(1000)))
    ringfeed.share(dataset, exclude="same_rows")
    assert not any(map(is_shared, vars(dataset).values()))
    said = capsys.readouterr().err
    for why in ("excluded", "a set may", "pickled", "has a Image", "in a tuple", "default_factory"):
        assert why in said
    assert said.count("skipped") == 6


def test_what_is_shared_already_stays_shared_inside_another():
    rows = ringfeed.share([record(each) for each in range(1000)])
    again = ringfeed.share({"rows": rows, "first": rows[:2]})
    assert is_shared(again["rows"]) and again == {"rows": rows, "first": rows[:2]}


def test_adding_in_place_extends_the_very_list():
    shared = ringfeed.share([1, 2])
    for kind in (list, collections.deque):
        given = extended = kind([0])
        extended += shared
        assert extended is given and operator.iadd(given, shared) is given
        assert list(given) == [0, 1, 2, 1, 2]
    start = (0,)
    start += ringfeed.share((1,))
    assert start == (0, 1)


@pytest.mark.parametrize("kind", [list, tuple, dict, collections.OrderedDict, collections.Counter])
def test_text_and_numpy_get_the_contents(kind):
    original = kind({f"{each}.jpg": each for each in range(30)})
    shared = ringfeed.share(original)
    assert (str(shared), repr(shared), f"{shared}") == (str(original),) * 3
    if isinstance(original, dict):
        for view in ("keys", "values", "items"):
            assert str(getattr(shared, view)()) == str(getattr(original, view)())
    file = io.BytesIO()
    np.save(file, shared)
    file.seek(0)
    assert np.load(file, allow_pickle=True).tolist() == np.array(original).tolist()


@pytest.mark.parametrize("kind", [list, tuple, lambda rows: dict(enumerate(rows))])
def test_torch_takes_it_for_a_tree(kind):
    original = kind([{"a": [1, 2]}, collections.OrderedDict(b=3)])
    shared = share_copy(original)
    assert _pytree.tree_leaves(shared) == [1, 2, 3]
    assert repr(_pytree.tree_map(str, shared)) == repr(_pytree.tree_map(str, original))


def in_inference_mode(write):
    with torch.inference_mode():
        write()


def numbers(size):
    return np.arange(size, dtype=np.float32)


PAST_THE_GUARDS = [
    (lambda: [3, 5], lambda item: heapq.heappush(item, 1)),
    (lambda: {"a": ([3, 5],)}, lambda item: heapq.heapreplace(item["a"][0], 4)),
    (lambda: {"a": 1}, lambda item: dict.update(item, b=dict.pop(item, "a"))),
    (lambda: collections.defaultdict(list), lambda item: item["new"]),
    (lambda: Sample(1, []), lambda item: vars(item).update(label=2)),
    (lambda: Slotted(1, []), lambda item: object.__setattr__(item, "label", 2)),
    (lambda: Frozen(()), lambda item: object.__setattr__(item, "boxes", (1,))),
    (lambda: holding(_label=None), lambda item: setattr(item, "_label", 1)),
    (lambda: bytearray(2), lambda item: operator.setitem(memoryview(item), 0, 1)),
    (lambda: numbers(4), lambda item: torch.from_numpy(item).add_(1)),
    (lambda: numbers(100_000), lambda item: torch.from_numpy(item[-2:]).add_(1)),
    (lambda: numbers(8)[::2], lambda item: torch.from_numpy(item).add_(1)),
    (lambda: Sample(1, numbers(4)), lambda item: torch.from_numpy(item.boxes).add_(1)),
    pytest.param(
        lambda: numbers(4),
        lambda item: item.resize(2, 2),
        marks=pytest.mark.skipif(
            np.lib.NumpyVersion(np.__version__) >= "2.6.0", reason="this NumPy refuses it"
        ),
    ),
    (lambda: torch.zeros(4), lambda item: in_inference_mode(lambda: item.add_(1))),
    (lambda: torch.zeros(4), lambda item: in_inference_mode(lambda: item.unsqueeze_(0))),
    (lambda: torch.zeros(4), lambda item: item.add_(1)),
    (lambda: torch.zeros(4), lambda item: setattr(item, "data", torch.ones(4))),
    (lambda: torch.zeros(100_000), lambda item: item.numpy().fill(1)),
    (lambda: torch.zeros(2, 3).T, lambda item: item.numpy().fill(1)),
    (lambda: Sample(1, torch.zeros(4)), lambda item: item.boxes.data.numpy().fill(1)),
]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(("make", "write"), PAST_THE_GUARDS)
def test_a_write_that_asks_no_class_is_kept(make, write):
    plain = [make() for _ in range(5)]
    shared = ringfeed.share([make() for _ in range(5)])
    for rows in (plain, shared):
        write(rows[1])
    assert repr(plain[1]) != repr(plain[0])
    for _ in range(2):
        assert [repr(each) for each in shared] == [repr(each) for each in plain]
    assert repr(copy.deepcopy(shared)) == repr(pickle.loads(pickle.dumps(shared))) == repr(plain)


def test_a_write_is_kept_long_after_the_read():
    shared = ringfeed.share([{"heap": [1], "x": torch.zeros(2)} for _ in range(20)])
    heap, memory = shared[0]["heap"], shared[1]["x"].numpy()
    assert len(list(shared)) == len(list(shared)) == 20
    heapq.heappush(heap, 0)
    memory[:] = 7
    del heap, memory
    for _ in range(3):
        assert [each["heap"][0] + int(each["x"][0]) for each in shared][:3] == [0, 8, 1]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.usefixtures("spawns_without_torch")
def test_a_worker_sees_a_write_that_was_kept(method):
    dataset = ringfeed.share(Records(1000), quiet=True)
    heapq.heappush(dataset[0]["box"], -1.0)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
    assert next(iter(ringfeed.Loader(dataset, **options)))["box"][0] == -1


def test_a_write_that_another_container_could_not_show_is_an_error():
    dataset = Records(1000)
    dataset.by_file = {each["file"]: each for each in dataset.rows}
    ringfeed.share(dataset, quiet=True)
    assert is_shared(dataset.by_file) and dataset.by_file["0.jpg"] == dataset[0]
    heapq.heappush(dataset[0]["box"], -1.0)
    for use in (lambda: dataset.by_file["0.jpg"], lambda: copy.deepcopy(dataset)):
        with pytest.raises(TypeError, match="has been changed"):
            use()


def test_an_item_is_one_object_while_it_is_in_use_and_is_then_freed():
    shared = ringfeed.share([Plain(each) for each in range(100)])
    chosen = {shared[3], shared[50]}
    assert [each._value for each in shared if each in chosen] == [3, 50]
    assert shared.index(shared[7]) == 7 and shared == shared[:]
    draw = shared[9].draw
    references = [weakref.ref(each) for each in shared[:]]
    for _ in range(100):
        shared[0]
    assert [place for place, each in enumerate(references) if each() and place] == [3, 9, 50]
    assert shared[9].draw == draw


def test_a_table_goes_with_its_containers():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    shared = ringfeed.share([{"rows": list(range(1000))}])
    assert shared[0]["rows"][5] == 5
    del shared
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before  # An earlier test's thread may close one.


def thousand(make):
    return [make(each) for each in range(1000)]


# Each makes a container, and what the program holds besides.
HELD = {
    "an item": lambda: (rows := thousand(record), rows[999]),
    "a part of an item": lambda: (rows := thousand(record), rows[5]["box"]),
    "a tuple with a list": lambda: (rows := thousand(lambda n: ([n],)), rows[5]),
    "attributes": lambda: (rows := thousand(Plain), vars(rows[5])),
    "a weak reference": lambda: (rows := thousand(Plain), weakref.ref(rows[5])),
    "a closure": lambda: (rows := thousand(record), lambda row=rows[5]: row),
    "a large list": lambda: (rows := thousand(lambda n: [n] * (1 + 20_000 * (n == 5))), rows[5]),
    "an array's base": lambda: (list(matrix := np.zeros((1000, 2))), matrix),
    "a view of an array": lambda: (rows := thousand(lambda n: np.ones(2)), rows[5][1:]),
    "a buffer": lambda: (list(np.frombuffer(data := bytearray(8000)).reshape(-1, 1)), data),
    "a tensor's base": lambda: (list(matrix := torch.zeros(1000, 2)), matrix),
    "a tensor's storage": lambda: (rows := thousand(lambda n: torch.ones(2)), rows[5].detach()),
    "a tensor's array": lambda: (list(torch.from_numpy(data := np.ones((1000, 2)))), data),
    "an array of objects": lambda: (rows := thousand(lambda n: np.array([{}])), rows[5][0]),
}
UNGUARDED = {
    "one list in two items": (lambda: thousand(record) * 2, "two of its items have one dict"),
    "one object in two": (lambda: thousand(lambda n, one=Plain(): (n, one)), "one Plain"),  # noqa: B008
    "a long text in each": (lambda: thousand(lambda n, t="a" * 50_000: (n, t)), "same large"),
    "its own pickle": (lambda: thousand(Forgetful), "has a Forgetful"),
    "its own filling": (lambda: thousand(lambda n: Doubling(a=n)), "has a Doubling"),
    "watches its subclasses": (lambda: thousand(lambda n: Registered()), "has a Registered"),
    "an image": (lambda: thousand(lambda n: Image.new("L", (1, 1))), "has a Image"),
    "a gradient": (lambda: thousand(lambda n: torch.ones(1).requires_grad_()), "gradient"),
    "a large set": (lambda: [*range(1000), set(range(20_000))], "so many objects"),
    "a cycle": (lambda: (rows := thousand(record), rows.append([rows]))[0], "leads back"),
    "deep": (lambda: [*range(1000), functools.reduce(lambda a, _: [a], range(300))], "deep"),
}


@pytest.mark.parametrize("case", [*HELD, *UNGUARDED])
def test_what_a_copy_could_not_stand_for_is_left_or_refused(case, capsys, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It takes long, and there is no garbage.
    dataset = Records(1000)
    if case in HELD:
        (dataset.other, _held), why = HELD[case](), "could change"
    else:
        dataset.other, why = UNGUARDED[case][0](), UNGUARDED[case][1]
    ringfeed.share(dataset)
    assert is_shared(dataset.rows) and not is_shared(dataset.other)
    assert why in capsys.readouterr().err
    with pytest.raises(TypeError, match=why):
        ringfeed.share(dataset.other)


@pytest.mark.parametrize("case", [each for each in HELD if each != "a tensor's array"])
def test_it_is_shared_once_nothing_else_holds_it(case):
    dataset = ringfeed.share(holding(rows=HELD[case]()[0]), quiet=True)
    assert is_shared(dataset.rows)


def test_values_may_be_held_elsewhere_and_garbage_does_not_count():
    values = (1, "a"), Frozen((1,)), Path("a"), Colour.RED, frozenset({1}), np.float32(1), Sample
    dataset = holding(rows=thousand(lambda n: [n, *values]), pairs=(pairs := tuple(range(1000))))
    garbage = [dataset.rows]
    garbage.append(garbage)
    del garbage
    ringfeed.share(dataset, quiet=True)
    assert is_shared(dataset.rows) and dataset.rows[1] == [1, *values]
    assert is_shared(dataset.pairs) and dataset.pairs == pairs


def test_a_container_that_the_program_holds_is_left(capsys):
    labels = list(range(1000))
    dataset = ringfeed.share(holding(labels=labels))
    assert dataset.labels is labels and "outside the dataset" in capsys.readouterr().err


@pytest.mark.parametrize("is_named", [False, True])
def test_what_has_the_items_of_what_is_left_is_left_too(is_named):
    def make():
        dataset = Records(1000)
        dataset.hard = dataset.rows[:10]
        dataset.boxes = {each["file"]: each["box"] for each in dataset.rows}
        dataset.objects = thousand(Plain)
        dataset.same_objects = dataset.objects[:]
        return dataset

    name = f"aliases-{os.getpid()}"
    dataset = ringfeed.share(name=name, make=make) if is_named else ringfeed.share(make())
    dataset.hard[0]["box"][0] = 5
    assert dataset[0]["box"][0] == dataset.boxes["0.jpg"][0] == 5
    assert dataset.objects == dataset.same_objects


def test_placeholders_are_left_to_be_filled():
    dataset = holding(
        nothing=[None] * 1000,
        some=[*range(999), None],
        zeros=[0.0] * 1000,
        empty=thousand(lambda n: []),
        by_key=dict.fromkeys(range(1000)),
    )
    assert not any(map(is_shared, vars(ringfeed.share(dataset, quiet=True)).values()))
    with pytest.raises(TypeError, match="exclude='losses'"):
        ringfeed.share(holding(losses=thousand(float)), quiet=True).losses[0] = 1


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda rows: rows, lambda item: item),
        (lambda rows: {"a": [(rows, np.ones(2))]}, lambda item: item["a"][0][0]),
        (lambda rows: Sample(1, rows), lambda item: item.boxes),
    ],
)
def test_a_large_container_in_an_item_is_shared_by_itself(wrap, unwrap):
    def make():
        return [*range(2000), wrap(thousand(record)), wrap([[0] * 200 + [""] for _ in range(200)])]

    shared = ringfeed.share(make())
    for place in (-2, -1):
        assert is_shared(unwrap(shared[place])) and unwrap(shared[place]) == unwrap(make()[place])
    own = copy.deepcopy(shared)
    assert repr(own) == repr(make()) and type(unwrap(own[-2])[0]) is dict


def test_the_nans_that_have_names_are_found_by_identity():
    shared = ringfeed.share([np.nan, {"age": math.nan}, Sample(1, [np.nan]), float("nan")])
    assert np.nan in shared and shared[1]["age"] is math.nan and shared[2] == Sample(1, [np.nan])
    assert copy.deepcopy(shared)[0] is np.nan and shared[3] is not np.nan


def test_a_samples_tokens_stay_a_list():
    shared = ringfeed.share([*range(1000), {"tokens": list(range(2048))}])
    assert json.loads(json.dumps(shared[-1])) == {"tokens": list(range(2048))}


def test_a_failure_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    dataset = Records(1000)
    dataset.later = thousand(Plain)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickling, "dumps", interrupt)
        ringfeed.share(dataset)
    with pytest.raises(ValueError, match="no attribute 'row' to exclude.*rows = same_rows"):
        ringfeed.share(dataset, exclude=["row"])
    assert type(dataset.rows) is list


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": 5}, "give a list"),
        ({"data": np.ones(3)}, "do not copy an array"),
        ({"data": Point(1, 2)}, r"list\(\) or dict\(\)"),
        ({"data": [lambda: 1]}, "cannot be pickled"),
        ({"data": {object(): 1}}, "only its identity"),
        ({"data": [], "name": "a"}, "either the data"),
        ({"name": "a"}, "make="),
        ({"data": [], "exclude": "a"}, "for a dataset"),
        ({"name": "a/b", "make": list}, "no slash"),
        ({"data": [], "version": 1}, "give name="),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    with pytest.raises(ringfeed.Error, match=words):
        ringfeed.share(**arguments)


@pytest.mark.parametrize("kind", [list, tuple, lambda rows: dict(enumerate(rows))])
def test_json_and_yaml_write_what_they_would_of_the_original(kind):
    original = kind([record(1), {"rows": thousand(str)}])
    shared = share_copy(original)
    for options in ({}, {"default": str}, {"default": repr, "indent": 1}):
        assert json.dumps([shared], **options) == json.dumps([original], **options)
    assert json.dumps(Path("a"), default=str) == '"a"'
    yaml = pytest.importorskip("yaml")
    for dump in (yaml.dump, yaml.safe_dump):
        assert dump([shared, shared]) == dump([original, original])


SERIALISERS = {
    "msgpack": "packb(data, default=str), Packer(default=repr).pack(data)",
    "orjson": "dumps(data, default=str), dumps(data, str)",
    "ujson": "dumps(data, default=str)",
    "rapidjson": "dumps(data, default=str)",
    "simplejson": "dumps(data, default=str)",
    "ormsgpack": "packb(data, default=str)",
    "msgspec": "json.encode(data, enc_hook=str), msgpack.encode(data, enc_hook=str)",
    "pydantic_core": "to_json(data, fallback=str)",
}


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_serialisers_hook_is_not_given_a_shared_container(is_imported_first):
    pytest.importorskip("msgpack", reason="msgpack is not installed")
    found = {name: call for name, call in SERIALISERS.items() if importlib.util.find_spec(name)}
    code = f"""
        import pathlib, sys, ringfeed
        sys.path += {sys.path}
        def make():
            return [[{{"box": [1, 2]}}, pathlib.Path("a")], {{"a": [1]}}]
        if not {is_imported_first}:
            ringfeed.share([1])
        modules = {{name: vars(__import__(name)) for name in {found}}}
        from msgpack import Packer as Alias, packb
        shared = [ringfeed.share(each) for each in make()]
        for name, call in {found}.items():
            ours, plain = (eval(call, modules[name], {{"data": each}}) for each in (shared, make()))
            assert ours == plain, name
        assert Alias(default=str).pack(shared) == packb(make(), default=str)
    """
    run_python(code)


INDICES = [(1, 2), (), (None, ..., 0), ([0, 1], [2, 0]), (np.array([0, 1]), np.int64(2)), (1,)]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_tuple_indexes_as_the_original(index):
    shared = share_copy(index)
    for grid in (np.arange(9).reshape(3, 3), torch.arange(9).reshape(3, 3)):
        assert grid[shared].tolist() == grid[index].tolist()


def test_a_tuple_is_real_wherever_a_stand_in_would_mean_something_else():
    def pair():
        return tuple([[n % 2] * 100 for _ in range(100)] for n in range(2))

    grid = np.arange(4).reshape(2, 2)
    rows = ringfeed.share([pair(), Sample(1, pair())])
    for index in (rows[0], rows[1].boxes, copy.deepcopy(rows)[0]):
        assert grid[index].tolist() == grid[pair()].tolist()
    assert grid[ringfeed.share(name=f"index-{os.getpid()}", make=lambda: (1, 0))] == 2
    assert "%s!" % ringfeed.share(("a",)) == "a!"  # noqa: UP031
    assert is_shared(ringfeed.share((np.ones(2), np.arange(2))))


def indexed(make):
    dataset = holding(rows=thousand(make))
    dataset.by_name = {str(n): each for n, each in enumerate(dataset.rows)}
    dataset.pairs = [dataset.rows[n : n + 2] for n in range(0, 1000, 2)] + thousand(str)
    dataset.wrapped = [Sample(n, each) for n, each in enumerate(dataset.rows)]
    return ringfeed.share(dataset, quiet=True)


@pytest.mark.parametrize(
    "make", [record, lambda n: Sample(n, [np.nan]), lambda n: ([n],), lambda n: np.full(2, n)]
)
def test_a_record_in_several_containers_is_one_object(make):
    dataset = indexed(make)
    assert all(map(is_shared, vars(dataset).values()))
    for each in (dataset, copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        first = each.pairs[3][1]
        assert repr(first) == repr(make(7)) and len(list(each.wrapped)) == 1000
        assert first is each.rows[7] is each.by_name["7"] is each.wrapped[7].boxes


def test_a_part_of_a_record_is_one_object_too():
    def make():
        rows = thousand(record)
        return {"rows": rows, "boxes": [{"row": each, "box": each["box"]} for each in rows]}

    index = ringfeed.share(make())
    assert index == make()
    assert index["boxes"][5]["box"] is index["boxes"][5]["row"]["box"] is index["rows"][5]["box"]
    with pytest.raises(TypeError, match="read-only"):
        index["boxes"][5]["row"]["box"].append(1)


def test_records_are_freed_once_no_item_has_them():
    dataset = indexed(lambda n: Sample(n, []))
    references = [weakref.ref(each) for pair in dataset.pairs[:500] for each in pair]
    for _ in range(2000):
        dataset.rows[0]
    assert not any(each() for each in references[1:])
