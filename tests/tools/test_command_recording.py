"""`ringfeed record` and `replay`."""

import signal
import struct

import pytest
from tools_rig import eventually, finish, kill

HEADER = b"\x89ringfeedrec\1\0\0\0"


def record(rig, path, *words):
    process = rig.start("ringfeed", "record", "c", "--out", path, *words)
    eventually(rig.segment().exists)
    return process


def messages(data):
    assert data.startswith(HEADER)
    found, at = [], len(HEADER)
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        found.append(data[at + 8 : at + 8 + size])
        at += 8 + size
    return found


def kinds(data):
    return [["dataset", "end", "abnormal"][message[4]] for message in messages(data)]


def play(rig, data, status):
    """Replays `data` into a new recording. Returns the replay's error, and that recording."""
    (rig.folder / "played").write_bytes(data)
    recorder = record(rig, "again", "--overwrite")
    error = rig.run("ringfeed", "replay", "c", "played", status=status).stderr
    assert finish(recorder)[0] == status
    return error, (rig.folder / "again").read_bytes()


@pytest.fixture
def recording(rig):
    recorder = record(rig, "first")
    rig.party("send", count=3, then="leave")
    assert finish(recorder) == (0, "")
    return (rig.folder / "first").read_bytes()


def test_a_replay_is_the_same_stream(rig, recording):
    assert kinds(recording) == ["dataset"] * 3 + ["end"]
    assert (
        "image  uint8[64, 1024]" in rig.inspect("--file", "-", feed=messages(recording)[0]).stdout
    )
    assert play(rig, recording, 0) == ("", recording)


def test_through_pipes(rig, recording):
    recorder = record(rig, "-")
    rig.run("ringfeed", "replay", "c", "-", feed=recording[: len(HEADER)] + recording[-72:])
    assert kinds(recorder.communicate()[0]) == ["end"]
    assert "only once" in rig.run("ringfeed", "replay", "c", "-", "--epochs", 2, status=1).stderr


def test_several_epochs(rig, recording):
    rig.party("receive", senders=1)
    rig.run("ringfeed", "replay", "c", "first", "--epochs", 4)
    eventually(rig.report, lambda report: report["receivers"][0]["datasets"] == 12)


@pytest.mark.parametrize(("cut", "whole"), [(1, 3), (68, 3), (72, 3), (73, 2), (150_000, 0)])
def test_a_cut_recording_gives_its_whole_datasets_and_then_an_error(rig, recording, cut, whole):
    error, again = play(rig, recording[:-cut], 1)
    assert f"is cut off after {whole} datasets" in error
    assert messages(again)[:-1] == messages(recording)[:whole]
    assert kinds(again)[-1] == "abnormal" and b"is cut off" in messages(again)[-1]


def test_a_damaged_recording(rig, recording):
    assert "cut off after 0" in play(rig, HEADER + b"\xff" * 8 + recording[24:], 1)[0]
    assert "corrupt after 0" in play(rig, recording[:24] + b"\x63" + recording[25:], 1)[0]
    assert "goes on after its end" in play(rig, recording * 2, 1)[0]
    for data, words in [(b"notes", "not a recording"), (HEADER[:12] + b"\2\0\0\0", "version 2")]:
        assert words in rig.run("ringfeed", "replay", "c", "-", feed=data, status=1).stderr


@pytest.mark.parametrize("words", ["died", "interrupted"])
def test_a_bad_end_is_never_replayed_as_a_clean_one(rig, words):
    recorder = record(rig, "first")
    sender = rig.party("send", count=2)
    if words == "interrupted":
        recorder.send_signal(signal.SIGINT)
        recorder.wait()
    kill(sender)
    assert finish(recorder)[0] == 1
    error, again = play(rig, (rig.folder / "first").read_bytes(), 1)
    assert words in error and kinds(again) == ["dataset", "dataset", "abnormal"]


def test_the_start_of_an_endless_stream(rig, recording):
    assert "--overwrite" in rig.run("ringfeed", "record", "c", "--out", "first", status=1).stderr
    assert (rig.folder / "first").read_bytes() == recording
    recorder = record(rig, "first", "--count", 2, "--overwrite")
    rig.party("send")
    assert finish(recorder) == (0, "")
    assert kinds((rig.folder / "first").read_bytes()) == ["dataset", "dataset", "end"]


def test_a_refused_channel_leaves_no_file(rig):
    record(rig, "first")
    rig.run("ringfeed", "record", "c", "--out", "second", status=1)
    assert not (rig.folder / "second").exists()
