"""What inspect-ring prints: for people, terminals, JSON parsers and Prometheus."""

import re
import shlex
import signal
import termios
import unicodedata

import pytest
from tools_rig import QUICKLY, ROOT, Terminal, eventually, kill

AWKWARD = 'a"b\\c\x1b[31m\n\x9b}é'
SAMPLE = re.compile(r'(ringfeed_[a-z_]+)(\{(?:[a-z]+="(?:[^"\\\n]|\\["\\n])*",?)+\})? ([-+.e\d]+)')
MANUAL = ROOT / "docs/inspect-ring.md"


def metrics(text):
    """{(name, labels): value}, of text that keeps to the exposition format."""
    samples, families = {}, []
    for line in text.removesuffix("\n").split("\n"):
        if line.startswith("# TYPE "):
            families.append(line.split()[2])
        elif not line.startswith("# HELP "):
            name, labels, value = SAMPLE.fullmatch(line).groups()
            assert name == families[-1] and (name, labels) not in samples
            samples[name, labels] = float(value)
    assert len(set(families)) == len(families)
    return samples


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def last_frame(terminal):
    """The lines of the last screen that was drawn in full."""
    frames = terminal.text().split("\x1b[H")
    return re.sub(r"\x1b\[[\d?]*[a-zA-Z]|\r", "", frames[-2] if frames[1:] else "").split("\n")


def cells(line):
    return sum(2 if unicodedata.east_asian_width(each) == "W" else 1 for each in line)


def test_text_from_a_segment_stays_text(rig):
    name = 'x"} 1 y\\'
    rig.party("receive", name, senders=1, count=0, command=AWKWARD[:9])
    rig.party("send", name, count=1, key=AWKWARD, then="abort", reason=AWKWARD + "\udcff")

    for words in ([], [name], [name, "--json"], [name, "--prometheus"]):
        assert not re.search("[\0-\t\v-\x1f\x7f-\x9f]", rig.inspect(*words).stdout)
    assert "\\x1b[31m\\x0a" in rig.inspect(name).stdout
    report = rig.report(name)
    assert (report["name"], report["receivers"][0]["command"]) == (name, AWKWARD[:9])
    assert report["lanes"][0]["reason"] == AWKWARD + "\ufffd"
    assert report["next"][0]["tensors"][0]["key"] == AWKWARD
    labels = [labels for _, labels in metrics(rig.inspect(name, "--prometheus").stdout) if labels]
    assert all(each.startswith('{channel="x\\"} 1 y\\\\",') for each in labels)


def test_every_field_and_metric_is_documented(rig):
    receiver = rig.party("receive", senders=1, count=1, device="host")
    rig.party("send", count=6)
    rig.next_line(receiver)
    documented = set(re.findall(r"`([a-z_]+)`", MANUAL.read_text()))
    assert keys_in(rig.report()) <= documented

    samples = metrics(rig.inspect("c", "--prometheus").stdout)
    assert {name.removeprefix("ringfeed_") for name, _ in samples} <= documented
    channel = f'channel="c",path="{rig.segment()}"'
    assert samples["ringfeed_lane_datasets_total", f'{{{channel},lane="0"}}'] == 6
    assert samples["ringfeed_healthy", f"{{{channel}}}"] == 1
    kill(receiver)
    assert metrics(rig.inspect("--prometheus").stdout)["ringfeed_healthy", f"{{{channel}}}"] == 0


@pytest.mark.parametrize(
    ("env", "colour", "bar"),
    [
        ({}, True, "░"),
        ({"NO_COLOR": "1"}, False, "░"),
        ({"TERM": "dumb", "LC_ALL": "C"}, False, "."),
    ],
)
def test_colour_and_characters_suit_the_terminal(rig, env, colour, bar):
    rig.party("receive", senders=1)
    rig.party("send", count=0)
    with Terminal(rig, "inspect-ring", "c", *QUICKLY, env=env) as terminal:
        text = terminal.finish()
    assert ("\x1b" in text) == colour and bar * 10 in text


def test_the_live_view_fits_and_keeps_its_verdict(rig):
    rig.party("receive", "训练", senders=12, ordered=1, depth=2)
    for lane in range(12):
        rig.party("send", "训练", lane=lane, count=0 if lane == 11 else 2)
    rig.verdict("lane_holds_up", "训练", lanes=[11])
    with Terminal(rig, "inspect-ring", "训练", "--watch", *QUICKLY) as terminal:
        for columns, rows in [(120, 40), (60, 24), (34, 18)]:
            terminal.resize(columns, rows)
            frame = eventually(
                lambda: last_frame(terminal),
                lambda f, rows=rows: len(f) == rows and "holds up" in "".join(f),
            )
            assert max(map(cells, frame)) <= columns
            assert any(line.startswith("Try:") for line in frame)
            assert any(line.startswith("  11 ") for line in frame)


def test_the_live_view_follows_a_restart(rig):
    def await_line(pattern):
        eventually(lambda: last_frame(terminal), lambda frame: re.search(pattern, "\n".join(frame)))

    with Terminal(rig, "inspect-ring", "c", "--watch", *QUICKLY) as terminal:
        await_line("no channel")
        receiver = rig.party("receive", senders=1)
        rig.party("send", pause=5)
        await_line("datasets/s .*█")
        kill(receiver)
        await_line("the receiver is dead")


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM])
def test_the_live_view_puts_the_terminal_back(rig, ending):
    rig.party("receive")
    with Terminal(rig, "inspect-ring", "c", "--watch", "--interval", 1000) as terminal:
        eventually(lambda: "Measuring" in terminal.text())
        (terminal.type if isinstance(ending, bytes) else terminal.process.send_signal)(ending)
        assert terminal.finish().endswith("\x1b[?25h\x1b[?1049l")
        assert terminal.process.returncode == 0
        assert termios.tcgetattr(terminal.inside) == terminal.settings_before


@pytest.mark.parametrize(
    "line",
    [
        "inspect-ring --frobnicate",
        "inspect-ring c --pid 1",
        "inspect-ring --pid x",
        "inspect-ring --json --prometheus",
        "inspect-ring --interval nan",
        "inspect-ring ''",
        "ringfeed",
        "ringfeed sned c a.npy",
        "ringfeed send c",
        "ringfeed receive c",
        "ringfeed receive c --out o --senders 0",
        "ringfeed receive c --out o --capacity lots",
    ],
)
def test_bad_usage(rig, line):
    result = rig.run(*shlex.split(line), status=2)
    assert "--help" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    "line",
    ["inspect-ring", *(f"ringfeed {each}" for each in ["", "send", "receive", "record", "replay"])],
)
def test_help_has_examples(rig, line):
    assert line in rig.run(*line.split(), "--help").stdout.split("Examples:")[1]
