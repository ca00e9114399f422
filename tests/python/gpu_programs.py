"""Programs as users write them. test_gpu.py runs each on a GPU, in an interpreter of its own."""

import gc
import multiprocessing
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from helpers import FORK, PATIENCE, python_command
from torch_helpers import Samples, assert_same

import ringfeed
from ringfeed.torch import DataLoader

PROGRAMS = {}
"""By name, the package that each needs and the variables that it runs with."""
MIB = 1 << 18  # In float32.
IDLE_SECONDS = 5  # By then a sender has freed the blocks that it was not using.
CYCLES_A_MS = 2_000_000


def program(needs=None, **variables):
    def register(function):
        PROGRAMS[function.__name__] = needs, variables
        return function

    return register


def numbered(mebibytes, **options):
    """Batch n is filled with n, and has the nth size."""
    samples = Samples(len(mebibytes), lambda n: torch.full((mebibytes[n] * MIB,), float(n)))
    return DataLoader(samples, 1, **{"num_workers": 3, "device": "cuda"} | options)


def number_in(batch):
    low, high = (each.item() for each in batch.aminmax())
    assert low == high, (low, high)
    return low


def assert_counts_to(count, batches):
    numbers = list(map(number_in, batches))
    assert numbers == list(range(count)), numbers


def calling(actions, batches):
    """Calls actions[n] with batch n before it gives that batch."""
    for number, batch in enumerate(batches):
        if number in actions:
            actions[number](batch)
        yield batch


def pause(_=None):
    time.sleep(IDLE_SECONDS)


@program()
def two_loaders_share_their_batches():
    seeded = (torch.Generator().manual_seed(0) for _ in range(2))
    loaders = [numbered([8] * 100, num_workers="auto", shared=True, generator=g) for g in seeded]
    for number, batches in enumerate(zip(*loaders, strict=True)):
        assert list(map(number_in, batches)) == [number, number]
    assert sum(each.stats()["shared_batches"] for each in loaders) > 50


@program()
def pauses_between_epochs():
    loader = numbered([48] * 15 + [1] * 15, persistent_workers=True, prefetch_factor=4)
    assert_counts_to(30, loader)
    pause()
    assert_counts_to(30, loader)
    assert loader.stats()["refused_pins"] == 0


@program()
def pauses_in_mid_epoch():
    assert_counts_to(36, calling({12: pause}, numbered([16] * 36)))


@program()
def a_sender_pauses():
    def send():
        with ringfeed.Sender(rx.handle) as tx:
            for number in calling({8: pause}, range(20)):
                tx.send(np.full(16 * MIB, number, np.float32))

    with ringfeed.Receiver(senders=1, device="cuda:0") as rx:
        FORK.Process(target=send).start()
        assert_counts_to(20, map(torch.from_dlpack, rx))
        assert rx.stats()["refused_pins"] == 0


@program()
def validates_in_mid_epoch():
    def validate(_):
        assert_counts_to(7, numbered([16] * 7))

    training = numbered([16] * 12, persistent_workers=True)
    assert_counts_to(12, calling(dict.fromkeys(range(0, 12, 2), validate), training))


@program()
def a_child_reads_what_stayed_on_the_cpu():
    """Its block may have been registered for an earlier batch's copy."""

    def read(kept, number):
        assert (kept.numpy() == number).all()

    pairs = Samples(20, lambda n: [torch.full((4 * MIB,), float(n)) for _ in range(2)])
    loader = DataLoader(pairs, 1, num_workers=2, device="cuda", keep_on_cpu=[1])
    for number, (_, kept) in enumerate(loader):
        (child := FORK.Process(target=read, args=(kept, number))).start()
        child.join()
        assert child.exitcode == 0, (number, child.exitcode)


@program()
def a_child_collects_garbage_that_has_a_batch():
    gc.disable()
    cycle = list(numbered([4] * 2))
    cycle.append(cycle)
    del cycle
    (child := FORK.Process(target=gc.collect)).start()
    child.join()
    assert child.exitcode == 0


def _capture_graphs_beside(loader):
    """Each batch is larger than the last, so the loader's thread pins memory during a capture."""
    replays, side = torch.zeros((), device="cuda").add_(0), torch.cuda.Stream()

    def capture(_):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            graph.capture_begin()  # Not torch.cuda.graph(), which first lets the loader settle.
            replays.add_(1)
            time.sleep(0.04)
            graph.capture_end()
        graph.replay()

    assert_counts_to(len(loader), calling(dict.fromkeys(range(len(loader)), capture), loader))
    assert replays.item() == len(loader)


@program()
def captures_graphs_beside_the_drain():
    _capture_graphs_beside(numbered(range(1, 37), device_prefetch=4))


@program()
def captures_graphs_beside_the_pin_thread():
    _capture_graphs_beside(numbered(range(1, 37), device=None, pin_memory=True))


@program()
def changes_streams_and_sizes():
    torch.use_deterministic_algorithms(True)  # torch.empty() then queues a kernel that fills it.
    streams = torch.cuda.current_stream(), torch.cuda.current_stream(), torch.cuda.Stream()
    batches, extremes = iter(numbered([2 + 2 * (n % 11) for n in range(99)])), []
    for number in range(99):
        with torch.cuda.stream(streams[number % 3]):
            batch = next(batches)
            torch.cuda._sleep(5 * CYCLES_A_MS)
            extremes.append(torch.stack([batch.min(), batch.max()]))
            del batch
        if number % 10 == 0:
            torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert_counts_to(99, extremes)


@program(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def has_expandable_segments():
    changes_streams_and_sizes()


@program(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def has_the_drivers_allocator():
    changes_streams_and_sizes()


@program()
def has_many_layouts_and_dtypes():
    images = torch.randn(6, 3, 80, 80)
    dense = [
        *(each.to(memory_format=torch.channels_last) for each in (images, images[:, :1].clone())),
        *(images.mT, images[..., ::3], images[:1].expand(4, -1, -1, -1), images[:0], images.max()),
        *(images.bfloat16(), images < 0, images.to(torch.complex64).mul(1j).conj()),
    ]
    sent = [*dense, torch.eye(9).to_sparse()]
    for workers in (0, 1):
        (got,) = DataLoader([sent], None, num_workers=workers, device="cuda")
        assert all(each.is_cuda for each in got)
        assert_same([each.cpu() for each in got], sent)
        assert [each.stride() for each in got[:-1]] == [each.cuda().stride() for each in dense]


@program()
def loses_workers():
    def kill(batch):
        os.kill(batch[1], signal.SIGKILL)

    samples = Samples(60, lambda n: (torch.full((32 * MIB,), float(n)), os.getpid()))
    loader = DataLoader(samples, None, num_workers=3, device="cuda", restart_workers=3)
    assert_counts_to(60, (batch for batch, _ in calling({9: kill, 25: kill, 41: kill}, loader)))
    assert loader.stats()["restarts"] == 3


@program()
def exits_with_copies_in_flight():
    code = """
        import sys, torch, gpu_programs
        batches = iter(gpu_programs.numbered([16] * 50, num_workers=2, persistent_workers=True))
        next(batches)
        torch.cuda._sleep(2000 * gpu_programs.CYCLES_A_MS)
        next(batches)
        sys.exit(7)
    """
    done = subprocess.run(python_command(code), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (7, ""), done


def _made_on_the_gpu(number):
    return torch.full((4 * MIB,), float(number), device="cuda")


def _load_from_the_gpu(samples, **options):
    loader = DataLoader(samples, 1, num_workers=2, multiprocessing_context="spawn", **options)
    batches = list(loader)
    assert all(each.is_cuda for each in batches)
    assert_counts_to(len(samples), batches)


@program()
def has_workers_that_use_the_gpu():
    torch.cuda.init()
    for device in (None, "cuda"):
        _load_from_the_gpu(Samples(10, _made_on_the_gpu), device=device)


@program()
def keeps_its_dataset_on_the_gpu():
    rows = torch.stack([_made_on_the_gpu(number) for number in range(10)])
    assert_counts_to(10, DataLoader(rows, 1, device="cuda"))
    _load_from_the_gpu(rows)


def _put_and_stay(queue, taken):
    for number in range(5):
        queue.put(_made_on_the_gpu(number))
    taken.wait(PATIENCE)  # The memory is this process's.


@program()
def queues_tensors_on_the_gpu():
    spawn = multiprocessing.get_context("spawn")
    queue, taken = ringfeed.Queue(), spawn.Event()
    spawn.Process(target=_put_and_stay, args=(queue, taken), daemon=True).start()
    assert_counts_to(5, (queue.get(timeout=PATIENCE) for _ in range(5)))
    taken.set()


@program()
def streams_frames_to_the_gpu():
    name = f"frames-{os.getpid()}"
    with ringfeed.Publisher(name) as camera, ringfeed.Subscriber(name, device="cuda:0") as viewer:
        for number in range(40):
            camera.send(np.full((1080, 1920, 3), number, np.uint8))
            assert number_in(torch.from_dlpack(viewer.latest(PATIENCE))) == number


@program()
def takes_frames_on_a_thread_that_has_no_context():
    name = f"frames-{os.getpid()}"
    with ringfeed.Publisher(name) as camera, ringfeed.Subscriber(name, device="cuda:0") as viewer:
        for number in range(4):
            camera.send(np.full(MIB, number, np.float32))
            with ThreadPoolExecutor(1) as thread:
                frame = thread.submit(viewer.latest, PATIENCE).result()
            assert number_in(torch.from_dlpack(frame)) == number


@program()
def publishes_weights_from_the_gpu():
    name, model = f"weights-{os.getpid()}", torch.nn.Linear(512, 512).cuda()
    with ringfeed.Publisher(name) as learner, ringfeed.Subscriber(name) as actor:
        for number in range(4):
            torch.nn.init.constant_(model.weight, number)
            learner.send(model.state_dict())
            assert number_in(actor.latest(PATIENCE)["weight"]) == number


@program()
def broadcasts():
    ranks = ringfeed.broadcast(None, ["cuda:0"] * 2, senders=1)
    with ringfeed.Sender(ranks[0].handle) as tx:
        for number in range(20):
            tx.send(np.full(16 * MIB, number, np.float32))
            got = [number_in(torch.from_dlpack(rank.receive(PATIENCE))) for rank in ranks]
            assert got == [number] * 2
    assert [rank.stats()["refused_pins"] for rank in ranks] == [0, 0]


@program()
def caches_what_the_gpu_made():
    features = ringfeed.cache(_made_on_the_gpu)
    for _ in range(3):
        epoch = list(map(features, range(8)))
        assert all(each.is_cuda for each in epoch)
        assert_counts_to(8, epoch)


@program()
def has_no_thread_pinned_but_the_drain():
    """The driver starts threads of its own, which take the affinity of the caller."""
    batches = iter(numbered([16] * 20))
    assert_counts_to(5, (next(batches) for _ in range(5)))
    threads = Path("/proc/self/task").iterdir()
    pinned = [each for each in threads if len(os.sched_getaffinity(int(each.name))) == 1]
    names = [(each / "comm").read_text().strip() for each in pinned]
    assert [each for each in names if each != "ringfeed-tidy"] == ["ringfeed-drain"], names


@program()
def never_asks_for_the_gpu():
    assert_counts_to(4, numbered([4] * 4, device=None))
    assert not torch.cuda.is_initialized()


@program()
def forbids_synchronizing():
    torch.cuda.set_sync_debug_mode("error")
    batches = list(numbered([4] * 8))
    torch.cuda.set_sync_debug_mode("default")
    assert_counts_to(8, batches)


@program(needs="lightning")
def trains_with_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(10_000))

        def training_step(self, rows, _):
            return (rows @ self.weight - rows[:, 0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    def trained(kind, **options):
        torch.manual_seed(1)
        model, rows = Regression(), torch.randn(256, 10_000)
        loader = kind(rows, 16, shuffle=True, num_workers=2, **options)
        lightning.Trainer(accelerator="gpu", devices=1, max_epochs=2, barebones=True).fit(
            model, loader
        )
        return model.weight.detach().cpu()

    expected = trained(torch.utils.data.DataLoader, pin_memory=True)
    assert expected.any() and torch.equal(trained(DataLoader, device="cuda"), expected)
    ringfeed.torch.install()
    assert torch.equal(trained(torch.utils.data.DataLoader, pin_memory=True), expected)


@program(needs="transformers")
def trains_with_transformers():
    import transformers

    def trained():
        transformers.set_seed(1)
        sizes = {"vocab_size": 50, "n_positions": 32, "n_embd": 16, "n_head": 1, "n_layer": 1}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        texts = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(50, (96, 32))]
        arguments = transformers.TrainingArguments(
            "model", learning_rate=1e-3, dataloader_num_workers=2, save_strategy="no", report_to=[]
        )
        transformers.Trainer(model, arguments, train_dataset=texts).train()
        return model.lm_head.weight.detach()

    expected = trained()
    ringfeed.torch.install()
    assert expected.is_cuda and torch.allclose(trained(), expected, atol=1e-5)
    assert ringfeed.torch.stats()["ring_bytes"]


@program(needs="jax", XLA_PYTHON_CLIENT_PREALLOCATE="false")
def feeds_jax():
    samples = [np.full(MIB, number, np.float32) for number in range(16)]
    options = {"num_workers": 2, "device": "cuda:0", "multiprocessing_context": "spawn"}
    arrays = [batch.jax() for batch in ringfeed.Loader(samples, batch_size=1, **options)]
    assert [float(each.mean()) for each in arrays] == list(range(16))
