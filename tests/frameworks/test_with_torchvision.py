"""A recipe's last steps as one lookup must give what the real steps give, bit for bit."""

import copy
import functools
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("torchvision", reason="torchvision is not installed")

from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import ringfeed
import ringfeed.torch
from ringfeed._fingerprint import BY_INDEX, fingerprint_of
from ringfeed._recipes import compose, switch

MEAN, STD = [0.485, 0.456, 0.406, 0.5], [0.229, 0.224, 0.225, 0.3]
WARM_UP = 4  # Calls that run the real steps.


@pytest.fixture
def installed(monkeypatch):
    """As in a worker, until the test ends."""
    monkeypatch.setattr(v1.Compose, "__call__", v1.Compose.__call__)
    monkeypatch.setattr(v2.Compose, "forward", v2.Compose.forward)
    monkeypatch.setattr(compose, "_waiting", dict(compose._METHODS))
    monkeypatch.setattr(compose, "_fusions", {})
    monkeypatch.setattr(compose, "_codes", {})
    compose.install()


def pixels(seed, channels=3, size=(21, 35)):
    return np.random.default_rng(seed).integers(0, 256, (*size, channels), np.uint8)


def pil(array):
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[array.shape[2]]
    return Image.frombytes(mode, array.shape[1::-1], array.tobytes())


def interleaved(array):
    return torch.from_numpy(array).permute(2, 0, 1)


def planar(array):
    return interleaved(array).clone(memory_format=torch.contiguous_format)


def described(value):
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    bits = value.detach().as_subclass(torch.Tensor).flatten().contiguous().view(torch.uint8)
    flags = value.requires_grad, value.is_inference(), value.device
    return type(value), value.dtype, value.shape, value.stride(), flags, bytes(bits.numpy())


def one_by_one(recipe, value):
    for step in recipe.transforms:
        value = one_by_one(step, value) if hasattr(step, "transforms") else step(value)
    return value


def fused_among(recipe, make_input, calls=WARM_UP + 2):
    """Compares each call with the real steps, draws and all. Returns how many were lookups."""
    before = switch.count[0]
    for seed in range(calls):
        outcomes = []
        for run in recipe, functools.partial(one_by_one, recipe):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            outcomes.append(
                (described(run(make_input(seed))), float(torch.rand(())), random.random())
            )
        assert outcomes[0] == outcomes[1]
    return switch.count[0] - before


def usual(seed):
    return pil(pixels(seed))


def classic(channels=3):
    return v1.Compose([v1.ToTensor(), v1.Normalize(MEAN[:channels], STD[:channels])])


def modern(channels=3, dtype=torch.float32):
    normalize = v2.Normalize(MEAN[:channels], STD[:channels])
    return v2.Compose([v2.ToImage(), v2.ToDtype(dtype, scale=True), normalize])


INPUTS = {
    "PIL": pil,
    "PIL over a buffer": lambda array: Image.fromarray(array.squeeze()),
    "NumPy": lambda array: array,
    "planar": planar,
    "interleaved": interleaved,
    "a planar crop": lambda array: planar(array)[:, 1:, 2:],
    "an interleaved crop": lambda array: interleaved(array)[:, 1:, 2:],
    "an Image": lambda array: tv_tensors.Image(interleaved(array)),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("kind", INPUTS)
def test_each_kind_of_image_at_each_size(installed, kind, channels):
    sizes = [(9, 11)] * WARM_UP + [(3, 4), (5, 10), (4, 17), (7, 18), (3, 67), (40, 33)]

    def image(seed):
        return INPUTS[kind](pixels(seed, channels, sizes[seed]))

    recipes = [modern(channels), modern(channels, torch.bfloat16)]
    recipes += [classic(channels)] if "PIL" in kind or kind == "NumPy" else []
    for recipe in recipes:
        assert fused_among(recipe, image, len(sizes)) == len(sizes) - WARM_UP


@pytest.mark.parametrize(("setting", "value"), [("block_size", 4096), ("alignment", 64)])
def test_an_image_whose_rows_are_not_one_run_of_bytes(installed, setting, value):
    usual_value, change = (getattr(Image.core, f"{verb}_{setting}") for verb in ("get", "set"))
    before = usual_value()
    assert fused_among(classic(), usual) == 2
    change(value)
    try:
        assert fused_among(classic(), lambda seed: pil(pixels(seed, size=(50, 51))), 2) == 2
    finally:
        change(before)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # v2's ToTensor is deprecated.
    RECIPES = {
        "ToTensor alone": v1.Compose([v1.ToTensor()]),
        "v2's ToTensor": v2.Compose([v2.ToTensor(), v2.Normalize(MEAN[:3], STD[:3], True)]),
        "half": v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)]),
        "a pure tensor": v2.Compose([*modern().transforms, v2.ToPureTensor()]),
        "unscaled": v2.Compose(
            [v2.PILToTensor(), v2.ToDtype(torch.float), v2.Normalize([99], [57])]
        ),
        "by class": v2.Compose([v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float}, True)]),
        "normalised twice": v1.Compose([*classic().transforms, v1.Normalize(0.1, -3.0)]),
        "arrays": v1.Compose([v1.ToTensor(), v1.Normalize(torch.rand(3), np.array(STD[:3]))]),
        "nested": v1.Compose([v1.RandomHorizontalFlip(), modern()]),
        "random all round": v1.Compose(
            [v1.RandomCrop(16), *classic().transforms, v1.RandomErasing(1, inplace=True)]
        ),
        "resized after": v1.Compose([v1.ToTensor(), lambda x: x.resize_(9999).fill_(1)]),
    }


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe(installed, name):
    assert fused_among(RECIPES[name], usual) == 2


class Noisy(v1.Normalize):
    def forward(self, tensor):
        return tensor + torch.rand(())


class OwnCompose(v1.Compose):
    pass


LEFT_ALONE = {
    "a palette": (classic(1), lambda seed: usual(seed).convert("P")),
    "one bit": (classic(1), lambda seed: usual(seed).convert("1")),
    "floats": (modern(), lambda seed: planar(pixels(seed)) / 255),
    "one row": (classic(), lambda seed: pil(pixels(seed, size=(1, 9)))),
    "a mask": (modern(), lambda seed: tv_tensors.Mask(planar(pixels(seed)))),
    "a video": (modern(), lambda seed: planar(pixels(seed))[None]),
    "transposed": (modern(), lambda seed: planar(pixels(seed)).transpose(1, 2)),
    "a dict": (modern(), lambda seed: {"image": usual(seed), "label": 1}),
    "doubles": (modern(dtype=torch.float64), usual),
    "grey to colour": (modern(), lambda seed: pil(pixels(seed, 1))),
    "a subclass of Compose": (OwnCompose(classic().transforms), usual),
    "a mean image": (v1.Compose([v1.ToTensor(), v1.Normalize(torch.rand(3, 21, 35), 1)]), usual),
    "a learnt mean": (
        v1.Compose([v1.ToTensor(), v1.Normalize(torch.ones(3, requires_grad=True), 1)]),
        usual,
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_a_table_is_not_made_for_takes_the_real_steps(installed, name):
    assert fused_among(*LEFT_ALONE[name]) == 0


def test_several_inputs_and_errors_are_as_they_were(installed):
    recipe = modern()
    assert fused_among(recipe, usual) == 2
    mask = tv_tensors.Mask(torch.ones(2, 2))
    assert described(recipe(usual(0), mask)) == described([one_by_one(recipe, usual(0)), mask])
    recipe.transforms[2].std[0] = 0
    with pytest.raises(ValueError, match="std evaluated to zero"):
        recipe(usual(0))


def jittered(function):
    return functools.wraps(function)(lambda *given, **more: function(*given, **more) + next(COUNT))


COUNT = (number // 2 for number in range(10**6))  # The same for a call and for its comparison.
FOLLOWED = {
    "a mean in place": lambda steps: steps[1].mean.__setitem__(0, 0.1),
    "a new deviation": lambda steps: setattr(steps[1], "std", (1, 2, 3)),
    "a step less": list.pop,
    "a step more": lambda steps: steps.append(v1.Normalize(1, 2)),
    "a subclass": lambda steps: setattr(steps[1], "__class__", Noisy),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_later_change_is_followed(installed, name):
    recipe = classic()
    assert fused_among(recipe, usual) == 2
    FOLLOWED[name](recipe.transforms)
    assert fused_among(recipe, usual) == 2


def test_a_tensor_that_changes_in_place_is_followed(installed):
    mean = torch.rand(3)
    recipe = v1.Compose([v1.ToTensor(), v1.Normalize(mean, 1)])
    assert fused_among(recipe, usual) == 2
    mean.numpy()[1] = 7
    assert fused_among(recipe, usual) == 2


@pytest.mark.parametrize("name", ["forward", "instance", "function", "inner function"])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_patched_step_is_run(installed, monkeypatch, name, is_late):
    recipe = classic()
    assert not is_late or fused_among(recipe, usual) == 2
    owner, member = {
        "forward": (v1.Normalize, "forward"),
        "instance": (recipe.transforms[1], "forward"),
        "function": (v1.functional, "normalize"),
        "inner function": (v1.functional.F_t, "normalize"),
    }[name]
    monkeypatch.setattr(owner, member, jittered(getattr(owner, member)))
    assert fused_among(recipe, usual) == 0


def test_a_hidden_step_that_is_not_pointwise_is_found_by_the_ramp(installed, monkeypatch):
    monkeypatch.setattr(compose.patches, "is_original", lambda *given: len(given) == 1)
    monkeypatch.setattr(v1.functional.F_t, "normalize", lambda x, **_: x.flip(0))
    assert fused_among(classic(), lambda seed: pil(pixels(seed, 1).repeat(3, 2))) == 0
    monkeypatch.setattr(v1.functional.F_t, "normalize", lambda x, **_: x.roll(1, 2))
    assert fused_among(classic(1), lambda _: Image.new("L", (5, 5))) == 0


def test_a_new_kernel_or_property_is_followed(installed, monkeypatch):
    recipe = modern()
    assert fused_among(recipe, usual) == 2
    monkeypatch.setattr(v2.Normalize, "std", property(lambda _: [9, 8, 7]), raising=False)
    assert fused_among(recipe, usual) == 2
    kernels = v2.functional._utils._KERNEL_REGISTRY[v2.functional.normalize]
    monkeypatch.setitem(kernels, tv_tensors.Image, jittered(kernels[tv_tensors.Image]))
    assert fused_among(recipe, usual) == 0


def test_a_change_that_no_signature_shows_is_found_by_a_later_comparison(installed, monkeypatch):
    monkeypatch.setattr(compose, "_BETWEEN_COMPARISONS", WARM_UP + 2)
    assert fused_among(classic(), usual) == 2
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda step, image: -step.forward(image))
    assert fused_among(classic(), usual) == 0


DEEP_PATCHES = {
    "a helper": (classic, v1.functional.F_t, "_assert_image_tensor", lambda image: image.neg_()),
    "a native helper": (classic, v1.functional.F_t, "_assert_image_tensor", torch.Tensor.neg_),
    "a function's code": (
        classic,
        v1.functional.F_t._assert_image_tensor,
        "__code__",
        (lambda image: image.neg_()).__code__,
    ),
    "a function of torch's": (classic, torch, "as_tensor", lambda *_, **__: torch.ones(3)),
    "a tensor's method": (classic, torch.Tensor, "div", torch.Tensor.mul),
    "a helper of v2's": (modern, v2.functional._misc, "_max_value", lambda _: 100),
}


@pytest.mark.parametrize("name", DEEP_PATCHES)
def test_a_patch_at_any_depth_is_run_from_the_next_sample(installed, monkeypatch, name):
    make, *patch = DEEP_PATCHES[name]
    assert fused_among(make(), usual) == 2
    before = make()(usual(0))
    monkeypatch.setattr(*patch)
    assert fused_among(make(), usual, 1) == 0 and not torch.equal(make()(usual(0)), before)


def test_vmap_takes_the_real_steps(installed):
    recipe = v1.Compose([v1.ConvertImageDtype(torch.float), v1.Normalize(0.5, 0.2)])
    assert fused_among(recipe, lambda seed: planar(pixels(seed))) == 2
    images = torch.stack([planar(pixels(seed)) for seed in range(3)])
    assert torch.equal(torch.vmap(recipe)(images), one_by_one(recipe, images))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "is_whole"), [(v1, False), (v2, False), (v2, True)])
def test_a_compiled_recipe_takes_the_real_steps(installed, version, is_whole):
    """v1's Normalize branches on a tensor, so it is never one whole graph."""
    steps = [version.ConvertImageDtype(torch.float), version.Normalize(MEAN[:3], STD[:3])]
    recipe, before = version.Compose(steps), switch.count[0]
    torch.compiler.reset()
    compiled = torch.compile(recipe, backend="eager", fullgraph=is_whole)
    for image in (planar(pixels(seed)) for seed in range(WARM_UP + 2)):
        assert described(compiled(image)) == described(one_by_one(recipe, image))
    assert switch.count[0] == before


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, given=(), more=None):
        return function(*given, **more or {})


MODES = {
    "a hook": lambda steps: steps[2].register_forward_hook(lambda *given: -given[2]),
    "a global hook": lambda _: torch.nn.modules.module.register_module_forward_pre_hook(print),
    "autocast": lambda _: torch.autocast("cpu"),
    "a default device": lambda _: torch.device("cpu"),
    "a dispatch mode": lambda _: Watching(),
    "the return type": lambda _: tv_tensors.set_return_type("TVTensor"),
}


@pytest.mark.parametrize("name", MODES)
def test_hooks_and_modes_take_the_real_steps_while_they_last(installed, name):
    recipe, before = modern(), switch.count[0]
    assert fused_among(recipe, usual) == 2
    with MODES[name](recipe.transforms):
        results = recipe(usual(0)), one_by_one(recipe, usual(0))
    assert described(results[0]) == described(results[1]) and switch.count[0] == before + 2
    assert fused_among(recipe, usual, 1) == 1


def test_the_default_dtype_and_inference_mode_are_followed(installed):
    assert fused_among(classic(), usual) == 2
    with torch.inference_mode():
        assert fused_among(classic(), usual) == 2
    torch.set_default_dtype(torch.float64)
    try:
        assert fused_among(classic(), usual) == 0
    finally:
        torch.set_default_dtype(torch.float32)


class Photos(data.Dataset):
    def __init__(self, transform, size=(21, 35)):
        self.transform, self.size = transform, size

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(pil(pixels(index, size=self.size))), index


@pytest.mark.parametrize("make", [classic, modern])
def test_fingerprints_and_pickles_do_not_change(request, make):
    def identity():
        return fingerprint_of({"": (dataset, BY_INDEX)}).digest, pickle.dumps(dataset)

    dataset = Photos(make())
    before, found = identity(), fingerprint_of({"": (dataset, BY_INDEX)})
    request.getfixturevalue("installed")
    assert fused_among(dataset.transform, usual) == 2
    assert identity() == before and found.is_unchanged()
    assert fused_among(copy.deepcopy(dataset.transform), usual, 1) == 1


class Inline(Photos):
    def __getitem__(self, index):
        return {"image": modern()(usual(index))}


def mixed_up(samples):
    return v2.MixUp(num_classes=24)(*data.default_collate(samples))


def folder(root):
    (root / "cats").mkdir()
    for number in range(24):
        usual(number).save(root / "cats" / f"{number}.jpg")
    steps = [v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), *classic().transforms]
    return ImageFolder(root, v1.Compose(steps))


def hugging_face(_):
    datasets = pytest.importorskip("datasets", reason="datasets is not installed")
    recipe, table = classic(), datasets.Dataset.from_dict({"seed": range(24)})
    table.set_transform(lambda rows: {"image": [recipe(usual(each)) for each in rows["seed"]]})
    return table


LOADERS = {
    "ImageFolder": (lambda root: data.Subset(data.ConcatDataset([folder(root)]), range(24)), {}),
    "tv_tensors": (lambda _: Photos(modern()), {}),
    "a recipe made in each call": (lambda _: Inline(None), {}),
    "mixup": (lambda _: Photos(RECIPES["a pure tensor"]), {"collate_fn": mixed_up}),
    "no batches": (lambda _: Photos(modern()), {"batch_size": None}),
    "set_transform": pytest.param(hugging_face, {}, marks=pytest.mark.slow),
    "spawn": pytest.param(folder, {"multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
}


def epoch_of(kind, dataset, **options):
    torch.manual_seed(0)
    loader = kind(dataset, **{"batch_size": 4, "num_workers": 2} | options)
    return described(list(loader)), loader


@pytest.mark.parametrize(("make", "options"), LOADERS.values(), ids=LOADERS)
def test_a_loader_gives_the_stock_batches_and_reports_it(tmp_path, make, options):
    dataset, original = make(tmp_path), vars(v1.Compose)["__call__"]
    batches, loader = epoch_of(ringfeed.torch.DataLoader, dataset, **options)
    assert batches == epoch_of(data.DataLoader, dataset, **options)[0]
    assert loader.report()["epochs"][-1]["fused_images"] == 24 - 2 * WARM_UP
    assert "in one pass (fuse_transforms): 16" in str(loader.report())
    assert vars(v1.Compose)["__call__"] is original


def test_the_option_turns_it_off_and_the_trainer_is_left_alone():
    dataset, original = Photos(classic()), vars(v1.Compose)["__call__"]
    expected, _ = epoch_of(data.DataLoader, dataset)
    outcomes = [epoch_of(ringfeed.torch.DataLoader, dataset, fuse_transforms=False)]
    outcomes.append(epoch_of(ringfeed.torch.DataLoader, dataset, num_workers=0))
    with ringfeed.torch.install(fuse_transforms=False):
        outcomes.append(epoch_of(data.DataLoader, dataset))
    for batches, loader in outcomes:
        assert batches == expected and "fuse_transforms" not in str(ringfeed.torch.report(loader))
    assert vars(v1.Compose)["__call__"] is original


@pytest.mark.parametrize("make", [classic, modern])
def test_a_cached_validation_set_takes_a_quarter_of_the_room(make):
    dataset, room = Photos(make(), (128, 160)), {}
    expected, _ = epoch_of(data.DataLoader, dataset)
    for is_on in True, False:
        cached = ringfeed.cache(dataset)
        for _ in range(2):
            batches, loader = epoch_of(
                ringfeed.torch.DataLoader, cached, num_workers="auto", fuse_transforms=is_on
            )
            assert batches == expected
        assert cached.stats()["hits"] == 24
        assert (loader.report()["epochs"][-1]["fused_images"] >= 24) == is_on
        assert described(cached[3]) == described(dataset[3])
        room[is_on] = cached.stats()["bytes"]
    assert room[False] > 3.5 * room[True]


@pytest.mark.filterwarnings("error:a cache")
def test_a_cache_on_disk_keeps_bytes_for_a_later_run(tmp_path):
    dataset = Photos(classic(), (128, 160))
    expected, _ = epoch_of(data.DataLoader, dataset)
    first = ringfeed.cache(dataset, dir=tmp_path)
    assert epoch_of(ringfeed.torch.DataLoader, first)[0] == expected
    later = ringfeed.cache(dataset, dir=tmp_path)
    assert described([later[n] for n in range(24)]) == described([dataset[n] for n in range(24)])
    assert later.stats()["hits"] > 0 and later.stats()["bytes"] < 24 * dataset[0][0].nbytes / 3
