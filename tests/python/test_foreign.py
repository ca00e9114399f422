"""Each private name of another project is broken here, as a new release might break it."""

import ast
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import random
import sys
import types
import warnings
from multiprocessing import context, popen_fork, reduction, resource_tracker, spawn
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_python
from PIL import Image
from torch.utils import _pytree, data
from torch.utils.data import _utils, dataloader
from torchdata.stateful_dataloader import StatefulDataLoader, stateful_dataloader

import ringfeed
import ringfeed.torch
from ringfeed import _fallback_loader, _native
from ringfeed._foreign import (
    in_cpython,
    in_multiprocessing,
    in_numpy,
    in_pillow,
    in_process_start,
    in_torch,
    in_torch_loader,
    in_torchdata,
    in_torchvision,
    probes,
)
from ringfeed.torch import _torchdata

PACKAGE = Path(ringfeed.__file__).resolve().parent  # The sanitized package is made of links.
UNKNOWN = "ringfeed does not know this version of"
GONE = object()


@pytest.fixture
def change(monkeypatch):
    """Changes or removes an attribute, and makes every probe run again."""
    cached = in_cpython.global_generator, in_numpy.global_generator, in_numpy._state_is_in_fields
    cached += (_fallback_loader._warn_once,)

    def change(owner, name, value=GONE):
        if value is GONE:
            monkeypatch.delattr(owner, name)
        else:
            monkeypatch.setattr(owner, name, value, raising=False)

    for probe in probes.ALL:
        for name, value in {"_is_good": False, "_has_warned": False, "_failure": None}.items():
            monkeypatch.setattr(probe, name, value)
    for each in cached:
        each.cache_clear()
    yield change
    for each in cached:
        each.cache_clear()


def twice_with_one_warning(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = call(), call()
    assert sum(UNKNOWN in str(each.message) for each in caught) == 1
    return results


def test_every_probe_holds_and_leaves_the_global_generators_alone(change):
    """Lightning's are tried in tests/frameworks, as importing it takes seconds."""

    def states():
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before, torchs = states(), torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        failures = [each.failure() for each in probes.ALL if each._subject != "Lightning"]
    assert len(failures) > 20 and not any(failures)
    assert states() == before and torch.equal(torch.get_rng_state(), torchs)


def test_an_interrupted_probe_runs_again(monkeypatch):
    def check(outcomes=[True, KeyboardInterrupt]):  # noqa: B006
        if (outcome := outcomes.pop()) is not True:
            raise outcome
        return True

    monkeypatch.setattr(probes, "ALL", [])
    probe = probes.Probe("a project", "", check)
    with pytest.raises(KeyboardInterrupt):
        probe.holds()
    assert probe.holds()


def always(value):
    return lambda *_, **__: value


class Subclass(torch.Tensor):
    pass


ONES = torch.ones(2)
IMAGE = Image.new("L", (1, 1))
REFUSALS = {
    "random._inst": ((random, "_inst", random.Random()), in_cpython.global_generator),
    "environ._data": (
        (os, "environ", types.SimpleNamespace(_data=[])),
        in_cpython.environment_dict,
    ),
    "mtrand._rand": (
        (np.random.mtrand, "_rand", np.random.RandomState()),
        in_numpy.global_generator,
    ),
    "randbits": ((np.random, "PCG64", list), lambda: in_numpy.watch_fresh_seeds(print)),
    "_exif": (
        (Image.Image, "getexif", lambda _: Image.Exif()),
        lambda: in_pillow.has_opened_exif(IMAGE),
    ),
    "_ifds": ((Image.Exif, "get_ifd", always({})), lambda: in_pillow.set_exif_tables(IMAGE, {})),
    "_cdata": ((torch.UntypedStorage, "_cdata", 0), lambda: in_torch.storage_id(ONES)),
    "_storage_Use_Count": (
        (torch._C, "_storage_Use_Count", always(2)),
        lambda: in_torch.storage_users(ONES.untyped_storage()),
    ),
    "_base": ((torch.Tensor, "_base", None), lambda: in_torch.base_of(ONES)),
    "_version": ((torch.Tensor, "_version", 0), lambda: in_torch.write_count(ONES)),
    "_set_neg": (
        (torch._C, "_set_neg", always(None)),
        lambda: in_torch.set_conj_and_neg(ONES, False, True),
    ),
    "_rebuild": (
        (torch._tensor, "_rebuild_from_type_v2"),
        lambda: in_torch.as_subclass(ONES, Subclass, {}),
    ),
    "DisableTorchFunction": (
        (torch._C, "DisableTorchFunctionSubclass"),
        lambda: in_torch.as_plain(ONES.as_subclass(Subclass)),
    ),
    "_values": (
        (torch.Tensor, "_values", always(ONES[1:])),
        lambda: in_torch.indices_and_values(ONES),
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_has_no_public_way_raises(change, monkeypatch, name):
    breakage, use = REFUSALS[name]
    change(*breakage)
    try:
        with pytest.raises(ringfeed.Error, match=UNKNOWN + ".*upgrade ringfeed"):
            use()
    finally:
        monkeypatch.undo()  # pytest itself needs os.environ.


@pytest.mark.parametrize(
    ("module", "generator"),
    [
        (in_cpython, random.Random(0)),
        (in_numpy, np.random.RandomState(0)),
        (in_numpy, np.random.default_rng(0)),
    ],
)
def test_a_draw_is_noticed_when_the_state_has_left_the_object(change, module, generator):
    change(_native, "fields_of", always(b""))
    first, second = twice_with_one_warning(
        lambda: (generator.random(), module.state_mark(generator))[1]
    )
    assert first != second == module.state_mark(generator)


def test_variables_go_unreported_if_environ_no_longer_encodes_their_names(change):
    change(type(os.environ), "get", lambda self, name, default=None: default)
    before = vars(os.environ)["encodekey"]
    twice_with_one_warning(in_cpython.report_reads_of_environment.__wrapped__)
    assert vars(os.environ)["encodekey"] is before


def test_reducers_are_found_in_the_public_table(change):
    def init(self, *_):
        self.dispatch_table = {Subclass: repr}

    change(reduction.ForkingPickler, "_extra_reducers")
    change(reduction.ForkingPickler, "__init__", init)
    assert twice_with_one_warning(in_multiprocessing.reducers) == ({Subclass: repr},) * 2


def test_settings_that_are_not_inherited_are_kept_for_this_process(change):
    change(multiprocessing.current_process(), "_config")
    first, second = twice_with_one_warning(in_multiprocessing.inherited_settings)
    assert first is second


def test_autocast_is_seen_by_the_public_call(change):
    change(torch._C, "_is_any_autocast_enabled", always(False))
    with torch.autocast("cpu"):
        assert twice_with_one_warning(in_torch.is_autocasting) == (True, True)


def test_pixels_are_copied_if_their_export_shows_others(change):
    image, other = Image.new("RGB", (3, 2), "teal"), Image.new("RGB", (3, 2))
    export = other.__arrow_c_array__
    change(in_pillow, "_crashes_on_lent_pixels", always(False))
    change(Image.Image, "__arrow_c_array__", lambda _: export())
    copies = twice_with_one_warning(lambda: in_pillow.pixels_of(image).tobytes())
    assert copies == (image.tobytes(),) * 2


def test_transforms_are_not_fused_if_hooks_or_modes_cannot_be_seen(change):
    change(torch._C, "_len_torch_dispatch_stack", always(0))
    assert twice_with_one_warning(in_torchvision.modes_are_seen.holds) == (False, False)


def test_what_only_adds_to_the_public_way_is_left_out(change):
    change(_pytree, "register_pytree_node")
    assert twice_with_one_warning(in_torch.pytrees) == (None, None)

    change(in_pillow, "_crashes_on_lent_pixels", always(False))
    change(Image.core, "map_buffer")
    assert twice_with_one_warning(lambda: in_pillow.rgb_image((1, 1), np.zeros(3, "u1"))) == (
        None,
        None,
    )

    fetchers = _utils.fetch._MapDatasetFetcher
    change(fetchers, "fetch", lambda self, indices: self.collate_fn(indices))
    assert twice_with_one_warning(in_torch.fetchers_are_known.holds) == (False, False)


def imported_again(module):
    again = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(again)
    return again


LOADER_CHANGES = {
    "_get_iterator": (
        data.DataLoader,
        "__iter__",
        lambda self: dataloader._SingleProcessDataLoaderIter(self),
    ),
    "_reset": (data.DataLoader, "__iter__", lambda self: self._get_iterator()),
    "_worker_info": (
        data,
        "get_worker_info",
        eval("lambda: None", {"__name__": "torch.elsewhere"}),
    ),
    "_base_seed": (dataloader._BaseDataLoaderIter, "_base_seed", property(always(0), always(None))),
    "_generate_state": (_utils.worker, "_generate_state"),
    "_sharding_worker_init_fn": (dataloader, "_sharding_worker_init_fn"),
    "_set_worker_signal_handlers": (_utils.signal_handling, "_set_worker_signal_handlers"),
    "collate_str_fn": (_utils.collate, "collate_str_fn"),
}


@pytest.mark.parametrize("name", LOADER_CHANGES)
def test_torchs_own_loader_takes_over(change, name):
    change(*LOADER_CHANGES[name])
    front = imported_again(ringfeed.torch)

    def make():
        return front.DataLoader(range(3), 2, device="meta", restart_workers=1)

    loader, _ = twice_with_one_warning(make)
    assert [(len(batch), batch.is_meta) for batch in loader] == [(2, True), (1, True)]
    with pytest.raises(ringfeed.Error, match=UNKNOWN):
        loader.state_dict()
    before = data.DataLoader._get_iterator
    with front.install():
        assert data.DataLoader._get_iterator is before


def test_a_missing_base_class_fails_the_probe_and_not_the_import(change, monkeypatch):
    change(dataloader, "_MultiProcessingDataLoaderIter")
    change(popen_fork, "Popen")
    monkeypatch.setattr(probes, "ALL", [])
    assert UNKNOWN in imported_again(in_torch_loader).loader_is_known.failure()
    assert UNKNOWN in imported_again(in_process_start).is_known.failure()


def test_ringfeed_is_imported_without_the_private_names_and_without_torch():
    code = """
        import importlib, os, pkgutil, random, sys, numpy.random
        from multiprocessing import reduction, spawn
        del random._inst, numpy.random.mtrand._rand, spawn._main
        del reduction.ForkingPickler._extra_reducers
        reduction.register = reduction.ForkingPickler.register = {}.__setitem__
        import ringfeed._foreign
        for each in pkgutil.iter_modules(ringfeed._foreign.__path__):
            if each.name != "in_torch_loader":
                importlib.import_module("ringfeed._foreign." + each.name)
        print(sys.modules.keys() & {"torch", "lightning", "PIL"})
    """
    assert run_python(code) == "set()\n"


START_CHANGES = {
    "_main": (spawn, "_main", lambda fd, sentinel: os.close(fd)),
    "a new hook": (context.SpawnProcess, "_before_start", print),
    "_fd": (resource_tracker, "_resource_tracker", types.SimpleNamespace()),
    "_args_from_interpreter_flags": (sys.modules["subprocess"], "_args_from_interpreter_flags"),
}


@pytest.mark.parametrize("name", START_CHANGES)
def test_a_change_to_how_processes_start_is_noticed(change, name):
    change(*START_CHANGES[name])
    assert twice_with_one_warning(in_process_start.is_known.holds) == (False, False)


@pytest.mark.parametrize(("method", "workers"), [("spawn", 1), ("fork", "auto")])
def test_workers_then_start_in_the_standard_way(change, method, workers):
    def epoch():
        loader = ringfeed.Loader(range(4), 2, num_workers=workers, multiprocessing_context=method)
        batches = iter(loader)
        first = next(batches)
        kinds = {type(each) for each in multiprocessing.active_children()}
        return kinds, np.concatenate([first, *batches]).tolist()

    change(*START_CHANGES["a new hook"])
    expected = {multiprocessing.get_context(method).Process}, [0, 1, 2, 3]
    assert twice_with_one_warning(epoch) == (expected, expected)


def batches_carried(loader):
    assert [int(each) for each in loader] == [0, 1]
    return ringfeed.torch.stats(loader)["batches"]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_install_leaves_an_unknown_torchdata_alone_and_switches_torch(change):
    theirs = stateful_dataloader._StatefulMultiProcessingDataLoaderIter
    change(stateful_dataloader, "_StatefulMultiProcessingDataLoaderIter")
    change(StatefulDataLoader, "_get_iterator", lambda self: theirs(self, None))

    def carried():
        with ringfeed.torch.install():
            kinds = data.DataLoader, StatefulDataLoader
            return [batches_carried(kind(range(2), num_workers=1)) for kind in kinds]

    assert twice_with_one_warning(carried) == ([2, 0], [2, 0])
    assert in_torchdata.loader_class() is None


def test_a_batch_is_unboxed_wherever_torchdata_puts_it():
    assert pickle.loads(pickle.dumps({"data": _torchdata._boxed(sum, [1, 2])})) == {"data": 3}


@pytest.mark.parametrize("is_installed_first", [False, True])
def test_uninstall_keeps_another_librarys_patch(monkeypatch, is_installed_first):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    if is_installed_first:
        ringfeed.torch.install()
    inner = data.DataLoader._get_iterator
    patch = data.DataLoader._get_iterator = lambda loader: inner(loader)
    ringfeed.torch.install()
    assert batches_carried(data.DataLoader(range(2), num_workers=1)) == 2
    ringfeed.torch.uninstall()
    assert data.DataLoader._get_iterator is patch
    assert batches_carried(data.DataLoader(range(2), num_workers=1)) == 0


def test_the_fallback_loader_takes_every_option_and_knows_every_method():
    real, fallback = ringfeed.torch.DataLoader, _fallback_loader.DataLoader

    def options(kind):
        return {
            name
            for name, each in inspect.signature(kind.__init__).parameters.items()
            if "VAR_" not in each.kind.name
        }

    taken = options(fallback) | options(data.DataLoader) | set(_fallback_loader._IGNORED_OPTIONS)
    assert options(real) == taken
    lacking = {name for name in vars(real) if name[0] != "_" and not hasattr(fallback, name)}
    assert lacking == {"state_dict", "load_state_dict"}


# Documented, in spite of their underscores.
PUBLIC = {
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_exit",
    "_getframe",
    "_getvalue",
    "_name_",
    "_value_",
}


def is_private(name):
    return name.isidentifier() and name[0] == "_" and name[1:2].isalpha() and name not in PUBLIC


def names_defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def foreign_names(tree, own):
    """The private names that are reached through another project's module, or are not ours."""
    imported = set()
    for node in ast.walk(tree):
        names, is_theirs = [], False
        match node:
            case ast.Import() | ast.ImportFrom(level=0):
                imported |= {(each.asname or each.name).split(".")[0] for each in node.names}
                names, is_theirs = (
                    [getattr(node, "module", ""), *(each.name for each in node.names)],
                    True,
                )
            case ast.Attribute():
                names, is_theirs = [node.attr], ast.unparse(node).split(".")[0] in imported
            case ast.Constant(value=str()) if not node.value.isupper():
                names = [node.value]
        for name in filter(is_private, ".".join(names).split(".")):
            if is_theirs or not (name in own or name.startswith("_ringfeed")):
                yield node.lineno, name


def test_the_search_for_private_names_finds_each_kind():
    code = "import torch._C\nfrom a import _b\ntorch.x._own\nloader._kind\ngetattr(x, '_y')\nx._own"
    assert sorted(foreign_names(ast.parse(code), {"_own"})) == [
        (1, "_C"),
        (2, "_b"),
        (3, "_own"),
        (4, "_kind"),
        (5, "_y"),
    ]


def test_no_private_name_of_another_project_is_used_outside_its_folder():
    files = [each for each in PACKAGE.rglob("*.py") if each.parent.name != "_foreign"]
    trees = {each: ast.parse(each.read_bytes()) for each in files}
    own = {name for tree in trees.values() for name in names_defined(tree)}
    own |= {"_native", *(each.stem for each in PACKAGE.rglob("_*"))}
    own |= {
        name for each in vars(_native).values() if isinstance(each, type) for name in vars(each)
    }
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in foreign_names(tree, own)
    ]
    assert not found, "\n".join(found)
