"""Each verdict, on a real pipeline that is put in that state."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from tools_rig import eventually, kill

KIB = 1024


def states(report):
    return [lane["state"] for lane in report["lanes"]]


def test_slow_senders(rig):
    receiver = rig.party("receive", senders=2)
    senders = [rig.party("send", lane=lane, pause=20) for lane in range(2)]
    rig.verdict("senders_slow")
    report = eventually(
        lambda: rig.report("c", "--interval", 0.2),
        lambda report: all(lane["datasets_per_second"] > 0 for lane in report["lanes"]),
    )
    assert report["receivers"][0]["pid"] == receiver.pid
    assert [lane["pid"] for lane in report["lanes"]] == [sender.pid for sender in senders]
    for lane in report["lanes"]:
        assert lane["datasets_per_second"] < 60
        assert lane["bytes_per_second"] / lane["datasets_per_second"] == pytest.approx(66000, 0.5)
    assert report["verdict"]["healthy"]


def test_slow_senders_of_a_receiver_that_polls(rig):
    rig.party("receive", senders=1, poll=1)
    rig.party("send", pause=40)
    assert rig.verdict("senders_slow")["receivers"][0]["waited_seconds"] == 0


def test_slow_receiver(rig):
    rig.party("receive", senders=1, depth=3, pause=30)
    rig.party("send")
    report = rig.verdict("receiver_slow")
    assert report["lanes"][0]["waited_seconds"] > 0
    text = eventually(lambda: rig.inspect("c").stdout, lambda text: "█" * 10 in text)
    assert "image uint8[64, 1024], label int64[4]" in text
    assert text.splitlines()[-1].startswith(("Try:", " "))


@pytest.mark.parametrize("how", [{"pause": 150}, {"count": 0, "then": "reserve"}, None])
def test_one_lane_holds_up_an_ordered_channel(rig, how):
    rig.party("receive", senders=4, ordered=1, depth=3)
    for lane in range(3):
        rig.party("send", lane=lane)
    if how is not None:
        rig.party("send", lane=3, **how)
    verdict = rig.verdict("lane_holds_up", lanes=[3])["verdict"]
    assert verdict["headline"] == "lane 3 holds up an ordered channel"
    assert ("Start a sender in lane 3" in verdict["advice"]) == (how is None)


def test_a_slow_lane_holds_up_nothing_without_order(rig):
    rig.party("receive", senders=2, depth=3, pause=20)
    rig.party("send", lane=0)
    rig.party("send", lane=1, count=0, then="reserve")
    lanes = rig.verdict("receiver_slow")["lanes"]
    assert lanes[1]["reserved_seconds"] > 0.1


def test_bursts_make_both_sides_wait(rig):
    rig.party("receive", senders=1, depth=1, pause=5)
    rig.party("send", burst=10, pause=60)
    rig.verdict("uneven")


def test_both_sides_keep_up(rig):
    rig.party("receive", senders=1, poll=1, pause=5)
    rig.party("send", burst=6, pause=70)
    rig.verdict("balanced")


def test_a_receiver_that_keeps_too_much(rig):
    rig.party("receive", senders=1, capacity=1024 * KIB, keep=20)
    rig.party("send", pause=5)
    report = rig.verdict("receiver_copies")
    assert report["lanes"][0]["kept_bytes"] >= 512 * KIB
    assert report["receivers"][0]["copied_bytes"] >= 64 * KIB


def test_keeping_a_few_is_no_fault(rig):
    rig.party("receive", senders=1, capacity=1024 * KIB, keep=3)
    rig.party("send", pause=5)
    rig.verdict("senders_slow")
    eventually(rig.report, lambda report: report["lanes"][0]["kept_bytes"] == 3 * 64 * KIB)


def test_slices_are_not_taken_for_keeping(rig):
    rig.party("receive", senders=1, capacity=256 * KIB, pause=50)
    rig.party("send", rows=512)
    report = rig.verdict("receiver_slow")
    assert "slices" in report["verdict"]["notes"][0]


@pytest.mark.parametrize(("kib", "datasets"), [(2 * KIB, 4), (90 * KIB, 2)])
def test_a_lane_is_full_when_its_sender_must_wait(rig, kib, datasets):
    if shutil.disk_usage(rig.channels).free < (datasets + 1) * kib * KIB:
        pytest.skip("/dev/shm has no room for these datasets")
    rig.party("receive", senders=1, count=0, capacity=2**30)
    rig.party("send", rows=kib)
    lanes = eventually(
        lambda: rig.report("c")["lanes"],
        lambda lanes: lanes and lanes[0]["waiting_datasets"] == datasets,
    )
    assert lanes[0]["fill"] == 1


def test_dead_receiver(rig):
    receiver = rig.party("receive", senders=1, count=0)
    rig.party("send", count=3)
    kill(receiver)
    report = rig.report("c", "--check", status=1)
    assert report["verdict"]["headline"] == "the receiver is dead"
    assert (report["receivers"][0]["state"], report["receivers"][0]["pid"]) == (
        "dead",
        receiver.pid,
    )
    assert (states(report), report["lanes"][0]["waiting_datasets"]) == (["alive"], 3)


@pytest.mark.parametrize(
    ("then", "code"), [("close", "receiver_closed"), ("stop", "channel_stopped")]
)
def test_an_orderly_end_is_no_death(rig, then, code):
    receiver = rig.party("receive", senders=1, count=1, then=then)
    rig.party("send", count=1)
    rig.next_line(receiver)
    assert rig.report("c", "--check")["verdict"]["code"] == code


def test_every_state_of_a_lane(rig):
    rig.party("receive", senders=7, count=0)
    rig.party("send", lane=0, count=1)
    rig.party("send", lane=1, count=1).send_signal(signal.SIGSTOP)
    rig.party("send", lane=2, count=1, then="finish")
    rig.party("send", lane=3, count=1, then="leave")
    rig.party("send", lane=4, count=1, then="abort", reason="disk full")
    kill(rig.party("send", lane=5, count=1, then="reserve"))
    wanted = ["alive", "stopped", "finished", "finished", "aborted", "dead"]
    report = eventually(rig.report, lambda report: states(report) == wanted)
    assert report["lanes"][4]["reason"] == "disk full"
    assert report["lanes"][5]["reserved_seconds"] is None
    assert (report["verdict"]["code"], report["verdict"]["lanes"]) == ("sender_aborted", [4, 5])


def test_dead_sender_and_its_successor(rig):
    rig.party("receive", senders=1)
    kill(rig.party("send", count=1))
    assert rig.report("c", "--check", status=1)["verdict"]["code"] == "sender_dead"
    rig.party("send", pause=5)
    assert states(rig.report("c", "--check")) == ["alive"]


def test_one_death_is_no_fault_where_senders_come_and_go(rig):
    rig.party("receive")
    rig.party("send", lane=0, pause=5)
    kill(rig.party("send", lane=1, count=1))
    assert "lane 1 failed" in rig.report("c", "--check")["verdict"]["notes"][0]


@pytest.mark.parametrize("who", ["receiver", "sender"])
def test_a_stopped_process(rig, who):
    parties = {"receiver": rig.party("receive", senders=1), "sender": rig.party("send", pause=5)}
    parties[who].send_signal(signal.SIGSTOP)
    assert f"kill -CONT {parties[who].pid}" in rig.verdict(f"{who}_stopped")["verdict"]["advice"]
    parties[who].send_signal(signal.SIGCONT)
    rig.verdict("senders_slow")


def test_a_sender_in_another_pid_namespace(rig):
    contained = ["unshare", "--user", "--map-current-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"], check=False).returncode:
        pytest.skip("this system allows no PID namespace")
    rig.party("receive", senders=1)
    outside = rig.start("party", "send", "c", "count=0", under=contained)
    rig.next_line(outside)
    pid = rig.report()["lanes"][0]["pid"]
    assert f"PPid:\t{outside.pid}\n" in Path(f"/proc/{pid}/status").read_text()


def test_no_sender_then_idle(rig):
    receiver = rig.party("receive", senders=2, count=2)
    rig.party("send", lane=0, count=1, then="leave")
    rig.verdict("no_sender", lanes=[1])
    rig.party("send", lane=1, count=1)
    rig.next_line(receiver)
    rig.verdict("idle")


def test_broadcast(rig):
    rig.party("receive", senders=1, receivers=2, depth=2)
    rig.party("send")
    rig.verdict("receiver_missing")
    slow = rig.party("receive", senders=1, receivers=2, depth=2, pause=30)
    assert f"process {slow.pid}" in rig.verdict("receiver_slow")["verdict"]["headline"]
    kill(slow)
    assert f"{slow.pid} is dead" in rig.report("c", "--check")["verdict"]["notes"][0]
    newcomer = rig.party("receive", senders=1, receivers=2, depth=2, pause=30)
    assert f"process {newcomer.pid}" in rig.verdict("receiver_slow")["verdict"]["headline"]
    assert [seat["state"] for seat in rig.report()["receivers"]] == ["alive", "alive"]


def test_drain(rig):
    rig.party("receive", senders=1, device="host")
    rig.party("send", pause=5)
    report = eventually(
        rig.report, lambda report: report["receivers"][0]["drain"]["bytes_per_second"]
    )
    drain = report["receivers"][0]["drain"]
    assert drain["device"] == "host"
    assert f"host, CPU {drain['cpu']}" in rig.inspect("c").stdout


@pytest.mark.parametrize(
    ("options", "code", "lanes"),
    [
        ({"workers": 3, "step": 30}, "receiver_slow", []),
        ({"workers": 1, "step": 30}, "receiver_slow", []),
        ({"workers": 3, "work": 40}, "senders_slow", []),
        ({"workers": 3, "slow_worker": 1}, "lane_holds_up", [1]),
        ({"workers": 3, "slow_worker": 2, "prefetch": 1, "eager": 1}, "lane_holds_up", [2]),
    ],
)
def test_loader(rig, options, code, lanes):
    loader = rig.party("loader", **options)
    report = rig.verdict(code, "--pid", loader.pid, lanes=lanes)
    assert report["receivers"][0]["pid"] == loader.pid
    rig.verdict(code, report["path"], lanes=lanes)
    assert all(lane["waited_seconds"] == 0 for lane in report["lanes"])
    channels = json.loads(rig.inspect("--pid", loader.pid, "--json").stdout)["channels"]
    assert [each["feeds"] for each in channels].count(report["path"]) == options["workers"]


@pytest.mark.parametrize(
    ("receiver", "sender"),
    [({"count": 0}, {}), ({"count": 0}, {"count": 1}), ({}, {"count": 0, "then": "reserve"})],
)
def test_check_fails_once_a_stall_has_lasted(rig, receiver, sender):
    rig.party("receive", senders=1, **receiver)
    rig.party("send", **sender)
    assert not rig.report("c", "--stall-after", 1000)["verdict"]["stalled"]
    report = eventually(
        lambda: rig.report("c", "--check", "--stall-after", 0.3, status=None),
        lambda report: report["verdict"]["stalled"],
    )
    assert report["quiet_seconds"] >= 0.3
    assert "stalled: " in rig.inspect("c", "--check", "--stall-after", 0.1, status=1).stdout


def test_check_waits_for_a_slow_channel_to_move(rig):
    rig.party("receive", senders=1)
    rig.party("send", pause=300)
    assert rig.report("c", "--check")["verdict"]["healthy"]


def test_check_passes_a_server_with_nothing_to_do(rig):
    rig.party("receive")
    report = rig.report("c", "--check", "--stall-after", 0.01)
    assert report["verdict"]["code"] == "no_sender"


def test_a_flood_never_looks_corrupt_or_dead(rig):
    rig.party("receive", senders=1, capacity=64 * KIB)
    rig.party("send", rows=0)
    watcher = rig.start("inspect-ring", "c", "--watch", "--json", "--interval", 0.01, bufsize=-1)
    for _ in range(10):
        (report,) = json.loads(watcher.stdout.readline())["channels"]
        assert states(report) == ["alive"]
