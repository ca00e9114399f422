"""RINGFEED_TRACE."""

import json
import resource
from collections import defaultdict

import numpy as np
import pytest
from tools_rig import eventually, finish, kill

TRACED = {"RINGFEED_TRACE": "trace.json"}


def timeline(rig):
    """The spans of each row and the names, having checked that the spans in a row nest."""
    spans, names = defaultdict(list), {}
    for event in json.loads((rig.folder / "trace.json").read_text())[1:]:
        if event["ph"] == "X":
            spans[event["pid"], event["tid"]].append(event)
        else:
            names[event["name"], event["tid"]] = event["args"]["name"]
    for track in spans.values():
        open_until = []
        for span in sorted(track, key=lambda span: (span["ts"], -span["dur"])):
            open_until = [end for end in open_until if end > span["ts"] + 0.01]
            ends = span["ts"] + span["dur"]
            assert span["ts"] <= ends <= min(open_until, default=ends) + 0.01
            open_until.append(ends)
    return spans, names


def span_names(spans, pid):
    return [span["name"] for key, track in spans.items() if key[0] == pid for span in track]


def transfer(rig, env, **how):
    np.save(rig.folder / "a.npy", np.arange(3))
    receiver = rig.start("ringfeed", "receive", "c", "--out", "got", "--overwrite", env=env)
    sender = rig.start("ringfeed", "send", "c", *["a.npy"] * 3, env=env, **how)
    (sent, error), (received, _) = finish(sender), finish(receiver)
    assert (sent, received) == (0, 0)
    return sender.pid, receiver.pid, error


def test_many_processes_lose_no_span_to_a_kill(rig):
    receiver = rig.party("receive", senders=4, count=1200, env=TRACED, command='a"\\\n')
    senders = [rig.start("party", "send", "c", "count=300", env=TRACED) for _ in range(4)]
    for party in [*senders, receiver]:
        rig.next_line(party)
    for party in [*senders, receiver]:
        kill(party)
    spans, names = timeline(rig)
    assert [span_names(spans, sender.pid).count("fill") for sender in senders] == [300] * 4
    assert span_names(spans, receiver.pid).count("unpack") == 1200
    assert "wait" in span_names(spans, receiver.pid)
    assert names["process_name", receiver.pid] == 'a"\\\\x0a'


def test_forked_workers_have_their_own_tracks(rig):
    loader = rig.party("loader", workers=2, step=5, env=TRACED)

    def workers():
        report = rig.report("--pid", loader.pid)
        return [lane["pid"] for lane in report["lanes"] if lane["datasets"] > 3]

    pids = eventually(workers, lambda pids: len(pids) == 2)
    spans, _ = eventually(lambda: settled_timeline(rig))
    assert all("fill" in span_names(spans, pid) for pid in pids)
    assert "copy in" in span_names(spans, loader.pid)
    assert "fill" not in span_names(spans, loader.pid)


def settled_timeline(rig):
    """Nothing, if the file was read in the middle of a write."""
    try:
        return timeline(rig)
    except json.JSONDecodeError:
        return None


def test_the_drain_has_its_own_track(rig):
    receiver = rig.party("receive", senders=1, count=5, device="host", env=TRACED)
    rig.party("send", count=5)
    rig.next_line(receiver)
    kill(receiver)
    spans, names = timeline(rig)
    rows = {span["name"]: names["thread_name", key[1]] for key in spans for span in spans[key]}
    assert rows["copy to device"] == "ringfeed-drain: copy to device"
    assert rows["unpack"] == "ringfeed-drain"


def test_a_new_run_replaces_the_last_and_a_bystander_does_not(rig):
    transfer(rig, TRACED)
    rig.run("ringfeed", "devices", env=TRACED)
    assert len(timeline(rig)[0]) == 2
    sender, receiver, _ = transfer(rig, TRACED)
    assert {pid for pid, _ in timeline(rig)[0]} == {sender, receiver}


def test_senders_that_never_meet_are_of_one_run(rig):
    rig.party("receive", count=0, env=TRACED)  # It has nothing to record.
    for _ in range(2):
        kill(rig.party("send", count=1, env=TRACED))
        rig.inspect("c")
    assert len(timeline(rig)[0]) == 2


@pytest.mark.parametrize(
    ("path", "words"),
    [("missing/trace.json", "No such file"), (".", "Is a directory"), ("a.npy", "not a timeline")],
)
def test_a_bad_path_costs_one_line(rig, path, words):
    *_, error = transfer(rig, {"RINGFEED_TRACE": path})
    assert words in error and error.count("\n") == 1
    assert list(np.load(rig.folder / "a.npy")) == [0, 1, 2]


def test_a_full_file_ends_the_timeline_and_not_the_job(rig):
    rig.party("receive", senders=1, capacity=64 * 1024)
    sender = rig.start(
        "party",
        *("send", "c", "count=4000", "rows=0"),
        env=TRACED,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (256 * 1024,) * 2),
    )
    assert rig.next_line(sender) == "done"
    kill(sender)
    assert finish(sender)[1].count("its file is full") == 1
    assert 1000 < span_names(timeline(rig)[0], sender.pid).count("fill") < 4000


def test_it_is_off_when_empty(rig):
    assert transfer(rig, {"RINGFEED_TRACE": ""})[2] == ""
    assert sorted(path.name for path in rig.folder.iterdir()) == ["a.npy", "got"]
