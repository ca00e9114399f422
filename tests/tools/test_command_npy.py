"""`ringfeed send` and `receive`, on files that NumPy writes and reads."""

import io
import os
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tools_rig import Terminal, eventually, finish, kill

NUMBERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def save(rig, arrays, version=None):
    paths = [rig.folder / f"{nth}.npy" for nth in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        path.write_bytes(npy_bytes(array, version))
    return paths


def receive(rig, *words, **how):
    process = rig.start("ringfeed", "receive", "c", "--out", "got/deep", *words, **how)
    eventually(rig.segment().exists)
    return process


def received(rig):
    return [np.load(path) for path in sorted((rig.folder / "got/deep").iterdir())]


def every_kind_of_array():
    cube = np.arange(24).reshape(2, 3, 4)
    text = np.array([["", "a\0b", "é"], ["日本", "😀!", "\x7f\x80\u07ff\u0800\uffff"]])
    arrays = [cube.astype(code) for code in NUMBERS]
    arrays += [(cube * (1 - 2j)).astype(code) for code in ("c8", "c16")]
    arrays += [cube % 3 == 0, np.array([np.nan, -np.inf, -0.0]), text]
    arrays += [np.array([[b"plain", b""], [b"a\0b", b"c"]]), np.array([b"\xff\xfe"])]
    arrays += [cube.astype(code) for code in ("M8[D]", "M8[25ms]", "m8[ns]", "m8")]
    arrays += [np.array(["NaT", "2020-02-29"], "M8[s]")]
    arrays += [array.astype(array.dtype.newbyteorder(">")) for array in arrays]
    arrays += [np.asfortranarray(array) for array in arrays]
    arrays += [np.array(scalar) for scalar in (2.5, True, "é", b"x", "", 1j)]
    arrays += [np.zeros(0), np.zeros((3, 0, 2), "i2"), np.zeros(0, "U3"), np.ones((1,) * 32)]
    return arrays


@pytest.mark.parametrize(
    ("version", "words"), [((1, 0), []), ((2, 0), ["--device", "host"]), ((3, 0), [])]
)
def test_every_kind_of_array_arrives(rig, version, words):
    arrays = every_kind_of_array()
    receiver = receive(rig, *words)
    result = rig.run("ringfeed", "send", "c", *save(rig, arrays, version))
    assert (result.stdout, result.stderr, finish(receiver)) == ("", "", (0, ""))
    for sent, got in zip(arrays, received(rig), strict=True):
        assert (got.shape, got.dtype) == (sent.shape, sent.dtype.newbyteorder("<"))
        np.testing.assert_array_equal(got, sent)
    assert (rig.folder / "got/deep/000000-0.npy").read_bytes() == npy_bytes(arrays[0])
    assert not list(rig.channels.iterdir())


def every_kind_of_record():
    nested = [("id", ">i4"), ("at", "M8[us]"), ("box", [("xy", "f4", (2, 2)), ("tag", "U3")], (2,))]
    odd_names = [("it's", "u1"), ('"\\\n', "S2"), ("größe", "f2"), (("A title", "t"), "?")]
    dtypes = [
        np.dtype(nested),
        np.dtype("u1,f8,u2", align=True),
        np.dtype(odd_names),
        np.dtype([("長さ", "i2")]),
        np.dtype([(f"column_{nth}", "u1") for nth in range(300)]),
        np.dtype("V3"),
    ]
    noise = np.random.default_rng(0).bytes
    arrays = [np.frombuffer(noise(6 * each.itemsize), each).reshape(2, 3) for each in dtypes]
    return [*arrays, np.asfortranarray(arrays[0]), arrays[0][0, 0, ...], arrays[0][:0]]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("words", [[], ["--device", "host"]])
def test_records_arrive_with_their_dtype_and_their_bytes(rig, words):
    paths = save(rig, every_kind_of_record())
    receiver = receive(rig, *words)
    rig.run("ringfeed", "send", "c", *paths)
    assert finish(receiver) == (0, "")
    for sent, got in zip(map(np.load, paths), received(rig), strict=True):
        assert (got.shape, got.dtype) == (sent.shape, sent.dtype)
        for name in sent.dtype.names or [...]:
            assert got[name].tobytes() == sent[name].tobytes()


def test_records_that_python_2_saved(rig):
    header = "{'descr': [(u'a', '<i2', (2L,))], 'fortran_order': False, 'shape': (1L,), }"
    receiver = receive(rig)
    rig.run("ringfeed", "send", "c", "-", feed=with_header(header) + b"\1\0\2\0")
    assert finish(receiver) == (0, "")
    assert received(rig)[0]["a"].tolist() == [[1, 2]]


@pytest.mark.parametrize("last", [np.eye(2), np.array(["text"])])
def test_arrays_saved_one_after_another_are_one_dataset(rig, last):
    data = b"".join(map(npy_bytes, [np.arange(3), np.zeros(0), last]))
    (rig.folder / "three.npy").write_bytes(data)
    receiver = receive(rig)
    rig.run("ringfeed", "send", "c", "three.npy", "-", feed=data)
    assert finish(receiver) == (0, "")
    assert [each.tolist() for each in received(rig)] == [[0, 1, 2], [], last.tolist()] * 2
    assert (rig.folder / "got/deep/000001-2.npy").exists()


def test_large_arrays_go_in_slices_from_files_and_pipes(rig):
    array = np.arange(2100 * 1024).reshape(2100, 1024)  # Over one step of reading.
    receiver = receive(rig, "--capacity", "1MiB")
    piped = npy_bytes(np.asfortranarray(array, ">i8"))
    rig.run("ringfeed", "send", "c", *save(rig, [array]), "-", feed=piped)
    assert finish(receiver) == (0, "")
    assert [np.array_equal(got, array) for got in received(rig)] == [True, True]


def with_header(text):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode()


SOUND = npy_bytes(np.arange(4))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (npy_bytes(np.array([{}, 1])), "object array"),
        (npy_bytes(np.zeros(2, "i4,O")), "object array"),
        (npy_bytes(np.zeros(2, np.longdouble)), "long double"),
        (npy_bytes(np.zeros(2, "M8[s]")).replace(b"[s]", b"[x]"), "unknown dtype"),
        (npy_bytes(np.zeros(2, "i4,f4")).replace(b"f1", b"f0"), "two fields named 'f0'"),
        (with_header("{'descr': " + "[('a', " * 33), "nested over 32"),
        (with_header(f"{{'descr': [('a', '<f8', ({2**40},))]"), "smaller field"),
        (b"", "not a .npy"),
        (SOUND[:40], "cut off"),
        (SOUND[:-1], "cut off"),
        (SOUND + b"\0", "goes on"),
        (SOUND + SOUND[:-1], "cut off"),
        (SOUND[:6] + b"\4" + SOUND[7:], "version 4"),
        (SOUND.replace(b"(4,), ", b"(-4,),"), "impossible shape"),
        (SOUND.replace(b"False", b"Maybe"), "corrupt header"),
        (with_header("{'descr': '<f4'}"), "fortran_order"),
        (
            with_header(f"{{'descr': '<c16', 'fortran_order': False, 'shape': ({2**55},)}}"),
            "impossible",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_anything_is_sent(rig, data, words):
    (rig.folder / "bad.npy").write_bytes(data)
    error = rig.run("ringfeed", "send", "c", *save(rig, [[1]]), "bad.npy", status=1).stderr
    assert words in error and '"bad.npy"' in error and "nothing was sent" in error


@pytest.mark.parametrize(
    ("data", "words"),
    [(SOUND[:-1], "cut off"), (npy_bytes(["\ud800"]), "not valid Unicode")],
    ids=["cut", "surrogate"],
)
def test_a_fault_found_midway_ends_the_stream_abnormally(rig, data, words):
    receiver = receive(rig)
    assert (
        words
        in rig.run("ringfeed", "send", "c", *save(rig, [[7]]), "-", feed=data, status=1).stderr
    )
    status, error = finish(receiver)
    assert status == 1 and "aborted" in error and words in error
    assert received(rig) == [[7]]


def test_one_senders_death_costs_no_other_dataset(rig):
    receiver = receive(rig, "--senders", 2)
    kill(rig.party("send", lane=0, count=0))
    rig.run("ringfeed", "send", "c", *save(rig, [[1], [2]]), "--lane", 1)
    status, error = finish(receiver)
    assert status == 1 and "lane 0" in error and "died" in error
    assert received(rig) == [[1], [2]]


@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (2, 1024)), ("int4", (1024,))])
def test_a_dtype_that_numpy_lacks_is_written_raw(rig, dtype, shape):
    receiver = receive(rig)
    rig.party("send", count=2, rows=2, dtype=dtype, then="leave")
    status, error = finish(receiver)
    assert (status, error.count(f"NumPy has no {dtype}")) == (0, 1)
    assert [each.shape for each in received(rig)] == [shape, (4,)] * 2
    assert (rig.folder / "got/deep/000001-1.npy").exists()


def test_an_earlier_run_is_replaced_only_when_asked(rig):
    for words, arrays in [([], [[1], [2]]), (["--overwrite"], [[3]])]:
        receiver = receive(rig, *words)
        rig.run("ringfeed", "send", "c", *save(rig, arrays))
        assert (finish(receiver)[0], received(rig)) == (0, arrays)
        assert (
            "--overwrite"
            in rig.run("ringfeed", "receive", "c", "--out", "got/deep", status=1).stderr
        )
    rig.party("receive")
    rig.run("ringfeed", "receive", "c", "--out", "got/deep", "--overwrite", status=1)
    assert received(rig) == [[3]]


@pytest.mark.parametrize(("words", "size"), [([], 1000), (["--npz"], 120), (["--npz"], 10**5)])
def test_a_full_disk_leaves_no_half_file(rig, words, size):
    receiver = receive(rig, *words)
    resource.prlimit(receiver.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    rig.run("ringfeed", "send", "c", *save(rig, [[1], np.zeros(size)]), status=None)
    status, error = finish(receiver)
    assert status == 1 and "cannot write" in error and "too large" in error
    assert [each["arr_0"] if words else each for each in received(rig)] == [[1]]


@pytest.mark.parametrize("words", [[], ["--device", "host"]])
def test_an_interrupted_receiver_leaves_nothing_behind(rig, words):
    receiver = receive(rig, *words)
    receiver.send_signal(signal.SIGINT)
    assert finish(receiver) == (1, "ringfeed: interrupted by a signal\n")
    assert not list(rig.channels.iterdir())


def test_an_interrupted_sender_says_so(rig):
    receiver = receive(rig)
    sender = rig.start("ringfeed", "send", "c", *save(rig, [[1]]), "-", stdin=subprocess.PIPE)
    eventually(lambda: os.listdir(rig.folder / "got/deep"))
    eventually(lambda: "S (sleeping)" in Path(f"/proc/{sender.pid}/status").read_text())
    sender.terminate()
    status, error = finish(receiver)
    assert status == 1 and "aborted: interrupted" in error


def test_waiting_in_vain(rig):
    error = rig.run("ringfeed", "send", "c", *save(rig, [[1]]), "--timeout", 0.05, status=1).stderr
    assert "does not exist" in error
    error = rig.run("ringfeed", "receive", "c", "--out", "o", "--timeout", 0.05, status=1).stderr
    assert "timed out" in error


def test_devices(rig):
    assert "host" in [
        line.split()[0] for line in rig.run("ringfeed", "devices").stdout.splitlines()
    ]
    error = rig.run("ringfeed", "receive", "c", "--out", "o", "--device", "abacus", status=1).stderr
    assert '"abacus" is not a device' in error


def test_a_long_transfer_shows_progress_on_a_terminal(rig):
    receiver = receive(rig, "--depth", 1)
    receiver.send_signal(signal.SIGSTOP)
    with Terminal(rig, "ringfeed", "send", "c", *save(rig, [np.zeros(128)] * 4)) as terminal:
        eventually(lambda: "25% sent 1 dataset, 1 KiB" in terminal.text())
        receiver.send_signal(signal.SIGCONT)
        assert "100% sent 4 datasets, 4 KiB" in terminal.finish()
