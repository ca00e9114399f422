import collections
import copy
import dataclasses
import enum
import fractions
import json
import multiprocessing
import os
import pickle
import random
import types
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from helpers import round_trip
from PIL import Image
from table_helpers import Records, record
from torch.utils import _pytree
from torch.utils.data import ConcatDataset, Subset, default_collate

import ringfeed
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
    shared = ringfeed.share(original)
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
    assert (groups["a"], groups["b"], "b" in groups) == ([1], [], False)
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
        (collections.defaultdict(list), "item['a'].append(1)"),
        (collections.Counter("a"), "item.subtract('a')"),
    ],
)
def test_a_write_to_an_item_is_an_error_and_one_to_its_copy_is_not(item, write):
    shared = ringfeed.share([item])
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
def test_a_write_to_an_array_or_a_tensor_is_an_error(size, wrap):
    shared = ringfeed.share([wrap(np.ones(size)), wrap(torch.ones(size))])
    with pytest.raises(ValueError, match="read-only"):
        shared[0]["x"][0] = 5
    with pytest.raises(RuntimeError, match="clone"):
        shared[1]["x"].add_(1)
    shared[1]["x"].numpy()[:] = 9  # Past every guard, it still reaches no one else.
    assert shared[1]["x"].sum() == shared[0]["x"].sum() == size
    assert copy.deepcopy(shared[1])["x"].add_(1).sum() == 2 * size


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
    item = ringfeed.share([loop])[0]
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
    index = ringfeed.share({"rows": rows, "splits": {"train": rows}, "name": "a"})
    assert repr(index["rows"]) == repr(index["splits"]["train"]) == "<a shared list of 1,000 items>"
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
    inner.index = types.SimpleNamespace(by_split={"train": dict.fromkeys(range(1500))}, few=[1])
    inner.parent = dataset = ConcatDataset([Subset(inner, list(range(1000))), other])
    expected = list(dataset)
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
    dataset.calls = [lambda: 1] * 1000
    dataset.images = [Image.new("L", (1, 1))] * 1000
    dataset.pair = ([0] * 1000, 1)
    dataset.words = collections.defaultdict(lambda: 0, dict.fromkeys(range(1000)))
    before = dict(vars(dataset))
    ringfeed.share(dataset, exclude="same_rows")
    assert all(vars(dataset)[name] is each for name, each in before.items())
    said = capsys.readouterr().err
    for why in (
        "excluded",
        "a set may",
        "pickled",
        "Image cannot",
        "in a tuple",
        "default_factory",
    ):
        assert why in said
    assert said.count("skipped") == 6


def test_what_every_item_refers_to_is_not_copied_into_each():
    names = [f"class {each}" for each in range(2000)]
    with pytest.raises(TypeError, match="all refer to the same"):
        ringfeed.share([{"id": each, "names": names} for each in range(2000)])


def test_what_is_shared_already_stays_shared_inside_another():
    rows = ringfeed.share(list(range(1000)))
    assert repr(ringfeed.share({"rows": rows})["rows"]) == "<a shared list of 1,000 items>"


def test_a_class_that_watches_its_subclasses_gets_none():
    with pytest.warns(RuntimeWarning, match="cannot be made read-only"):
        assert type(ringfeed.share([Registered()])[0]) is Registered


@pytest.mark.parametrize("is_named", [False, True])
def test_an_item_that_is_also_elsewhere_cannot_be_written_there(is_named):
    def make():
        dataset = Records(1000)
        dataset.hard = dataset.rows[:10]
        return dataset

    name = f"aliases-{os.getpid()}"
    dataset = ringfeed.share(name=name, make=make) if is_named else ringfeed.share(make())
    with pytest.raises(TypeError, match="read-only"):
        dataset.hard[0]["label"] = 5
    dataset = ringfeed.share(make(), exclude="hard")
    dataset.hard[0]["label"] = 5
    assert dataset[0]["label"] == 5


def test_a_failure_changes_nothing():
    class Interrupting:
        def __reduce__(self):
            raise KeyboardInterrupt

    dataset = Records(1000)
    dataset.later = [Interrupting()] * 1000
    with pytest.raises(KeyboardInterrupt):
        ringfeed.share(dataset)
    with pytest.raises(ValueError, match="no attribute 'row' to exclude.*rows = same_rows"):
        ringfeed.share(dataset, exclude=["row"])
    assert type(dataset.rows) is list


def test_an_item_that_cannot_be_guarded_is_warned_of():
    with pytest.warns(RuntimeWarning, match="Image cannot be made read-only"):
        shared = ringfeed.share([Image.new("L", (2, 1), 7)])
    assert shared[0].tobytes() == b"\7\7"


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
