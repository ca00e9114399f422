"""Finding, copying, damaging and removing segments; and saved messages."""

import json
import os
import random
import shutil
import signal
import struct

import pytest
from tools_rig import eventually, kill

LANE = 64 * 1024  # Where the first lane starts.
SLOTS = LANE + 36 * 1024


@pytest.fixture
def wreck(rig):
    """What a crash left: two datasets unread, and a sender's last words."""
    receiver = rig.party("receive", senders=1, count=0, capacity=512 * 1024)
    kill(rig.party("send", count=2, then="abort", reason="disk full"))
    kill(receiver)
    return shutil.copy(rig.segment(), rig.folder / "copy")


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def test_listing(rig):
    rig.party("receive", "named", senders=1)
    loader = rig.party("loader", workers=2, step=30)
    path = rig.report(loader.handle)["path"]
    assert path == loader.handle.split("@")[0]

    rows = [line.split() for line in rig.inspect().stdout.splitlines()]
    (row,) = (row for row in rows if row[1:2] == [str(loader.pid)])
    assert rig.report(row[0])["receivers"][0]["pid"] == loader.pid
    assert ["named"] in [row[:1] for row in rows]
    text = rig.inspect("--pid", loader.pid).stdout
    assert text.count("Verdict:") == 1 and "2 index channels" in " ".join(text.split())
    assert "named" not in text


def test_pid_finds_descendants_and_other_directories(rig):
    parent = rig.start("party", "receive", "elsewhere", under=["sh", "-c", '"$@"; :', "sh"])
    rig.next_line(parent)
    env = {"RINGFEED_DIR": str(rig.folder)}
    assert "elsewhere" not in rig.inspect(env=env).stdout
    assert (
        f"Channel {rig.segment('elsewhere')}:" in rig.inspect("--pid", parent.pid, env=env).stdout
    )
    report = rig.report("--pid", parent.pid, env=env)
    assert (report["name"], report["path"]) == ("elsewhere", str(rig.segment("elsewhere")))


def test_what_is_not_there(rig):
    assert 'no channel "c"' in rig.inspect("c", status=1).stderr
    assert 'no channel "c"' in rig.inspect("c", "--check", status=1).stderr
    assert "no process" in rig.inspect("--pid", 2**31 - 1, status=1).stderr
    sender = rig.start("party", "send", "c")
    assert rig.inspect("--pid", sender.pid, "--check", status=1).stdout == "There is no channel.\n"


def test_looking_changes_nothing(rig, wreck):
    before = rig.segment().stat()
    for how in ("--json", "--prometheus", "--check"):
        rig.inspect("c", how, status=None)
    after = rig.segment().stat()
    assert (after.st_blocks, after.st_mtime_ns) == (before.st_blocks, before.st_mtime_ns)
    assert rig.segment().read_bytes() == wreck.read_bytes()


def test_a_copy_after_a_crash(rig, wreck):
    wreck.chmod(0o400)
    report = rig.report("./copy")
    assert report["verdict"]["code"] == "receiver_dead"
    assert (report["lanes"][0]["reason"], report["lanes"][0]["waiting_datasets"]) == (
        "disk full",
        2,
    )
    assert report["next"][0]["tensors"] == [
        {"key": "image", "dtype": "uint8", "shape": [64, 1024]},
        {"key": "label", "dtype": "int64", "shape": [4]},
    ]
    assert "put ./ before it" in rig.inspect("copy", status=1).stderr


@pytest.mark.parametrize(
    ("offset", "data", "words"),
    [
        (0, b"other", "not a ringfeed segment"),
        (8, b"\x63", "layout version 99"),
        (16, b"\x07", "header of"),
        (LANE + 40, struct.pack("<Q", 2**40), "lane 0 is corrupt"),
        (LANE + 128, struct.pack("<Q", 99), "lane 0 is corrupt"),
        (SLOTS + 16, b"\xff", "lane 0 is corrupt"),
    ],
)
def test_a_damaged_copy(rig, wreck, offset, data, words):
    patch(wreck, offset, data)
    assert words in rig.inspect(wreck, status=1).stderr


@pytest.mark.parametrize("size", [0, 20, 1000, LANE + 100])
def test_a_cut_copy(rig, wreck, size):
    os.truncate(wreck, size)
    assert ("cut off" if size else "not a ringfeed") in rig.inspect(wreck, status=1).stderr


def test_what_is_no_plain_file(rig):
    os.mkfifo(rig.segment())
    assert "not a plain file" in rig.inspect("c", status=1).stderr
    assert "not a plain file" in rig.inspect(rig.folder, status=1).stderr
    assert "not a plain file" in rig.inspect().stderr


def test_random_damage_never_crashes_it(rig, wreck):
    sound = wreck.read_bytes()[: 4 * LANE]
    used = [at for at in range(56, len(sound), 8) if any(sound[at : at + 8])]
    chance = random.Random(6)
    for _ in range(40):
        patch(wreck, 0, sound)
        for at in chance.sample(used, 4):
            patch(wreck, at + chance.randrange(8), chance.randbytes(chance.choice([1, 8])))
        result = rig.inspect(wreck, "--json", status=None)
        assert result.returncode in (0, 1) and "Sanitizer" not in result.stderr
        assert json.loads(result.stdout)["channels"] if result.stdout else result.stderr


def test_clean_removes_only_what_is_dead(rig):
    kill(rig.party("receive", "dead"))
    kill(rig.party("receive", "old"))
    patch(rig.segment("old"), 8, b"\x63")
    rig.party("receive", "alive")
    rig.party("receive", "stopped").send_signal(signal.SIGSTOP)
    receiver = rig.party("receive", "orphan")
    sender = rig.party("send", "orphan", count=1)
    kill(receiver)
    rig.segment("foreign").write_text("someone's notes")

    assert "in use" in rig.inspect("--clean", "orphan", status=1).stderr
    assert "2 channels removed, 3 in use" in rig.inspect("--clean").stdout
    left = sorted(path.suffix for path in rig.channels.iterdir())
    assert left == [".alive", ".foreign", ".orphan", ".stopped"]
    kill(sender)
    eventually(lambda: rig.inspect("--clean", "orphan", status=None).returncode == 0)
    assert not rig.segment("orphan").exists()


def item(index, count, dtype, dims, payload, version=0, kind=0):
    header = struct.pack(
        "<iiIIiIIHH24xQ", version, kind, index, count, dtype, len(dims), 0, 0, 0, len(payload)
    )
    return header + struct.pack(f"<{len(dims)}q", *dims) + payload


MESSAGE = item(0, 2, 13, [], b"a\x1b[2J", version=1) + item(1, 2, 0, [2, 3], bytes(24))


def test_a_message_is_explained(rig):
    text = rig.inspect("--file", "-", feed=MESSAGE).stdout
    assert text.splitlines()[1].split() == ["0", "0", "name", "64", "5", '"a\\x1b[2J"']
    assert text.splitlines()[2].split() == ["1", "69", "tensor", "149", "24", "float32[2,", "3]"]
    marker = item(0, 1, -1, [], b"why", kind=2)
    (explained,) = json.loads(rig.inspect("--file", "-", "--json", feed=marker).stdout)["items"]
    assert (explained["kind"], explained["text"]) == ("abnormal", "why")


@pytest.mark.parametrize(
    ("message", "index", "field", "offset"),
    [
        (MESSAGE[:85] + b"\x63" + MESSAGE[86:], 1, "tensorType", 85),
        (MESSAGE[:-1], 1, "dataLen", 125),
        (item(0, 1, 13, [2], bytes(8)), 0, "payload of the item", 0),
        (b"", 0, "header", 0),
    ],
)
def test_the_first_bad_field_is_pointed_at(rig, message, index, field, offset):
    (rig.folder / "message").write_bytes(message)
    fault = json.loads(rig.inspect("--file", "message", "--json", status=1).stdout)["fault"]
    assert (fault["item"], fault["field"], fault["offset"]) == (index, field, offset)
    *_, row, marks = rig.inspect("--file", "message", status=1).stdout.splitlines()
    assert row.split()[0] == str(offset) and marks.endswith(f"^ {field}")
    assert not message or row[marks.index("^") :].startswith(f"{message[offset]:02x}")


def test_another_kind_of_file_is_named(rig, wreck):
    assert "but a segment" in rig.inspect("--file", wreck, status=1).stderr
