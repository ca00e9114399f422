"""Every ```python block in the docs is a whole program, and so is each example."""

import re
import runpy
import sys

import pytest
from helpers import FORK, ROOT

pytestmark = pytest.mark.unsanitized
BLOCKS = {
    f"{page.name}:{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"\n```python\n(.*?)```", page.read_text(), re.S), 1)
}


def run_as_main(path, *arguments):
    """In a fork, which need not import torch again."""

    def run():
        sys.argv = [str(path), *arguments]
        runpy.run_path(str(path), run_name="__main__")

    child = FORK.Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("block", BLOCKS)
def test_the_docs_examples(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(BLOCKS[block])
    run_as_main(tmp_path / "example.py")


def test_the_first_pages_changes_apply_to_its_script(tmp_path, capfd):
    """Runs the script with the changes above each report that the page shows."""
    page = (ROOT / "docs/getting-started.md").read_text()
    script = BLOCKS["getting-started.md:1"]
    reports = 0
    for kind, block in re.findall(r"\n```(diff|text)\n(.*?)```", page, re.S):
        lines = block.splitlines(keepends=True)
        if kind == "diff":
            before, after = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
            assert script.count(before) == 1
            script = script.replace(before, after)
            continue
        (tmp_path / "example.py").write_text(script)
        run_as_main(tmp_path / "example.py")
        printed = capfd.readouterr().out.splitlines()
        shown = block.partition("...\n")[0].splitlines()
        assert len(printed) >= len(shown)
        assert [x.split()[0] for x in printed[: len(shown)]] == [x.split()[0] for x in shown]
        assert printed[0].startswith(shown[0].partition(" in ")[0])
        assert ("(auto)" in printed[0]) == ("(auto)" in shown[0])
        reports += 1
    assert reports == 2


def test_training_reaches_the_same_loss_with_either_loader(capfd):
    run_as_main(ROOT / "examples/python/train_fashion_mnist.py", "--samples", "2000")
    assert "The losses are equal. 12,576,000 bytes" in capfd.readouterr().out


def test_self_play_loses_no_episode_to_a_crash(capfd):
    run_as_main(ROOT / "examples/python/self_play.py")
    assert "60 of 60 episodes" in capfd.readouterr().out


def test_both_viewers_of_the_camera_see_frames(capfd):
    run_as_main(ROOT / "examples/python/camera.py", "--frames", "5")
    assert capfd.readouterr().out.count("viewer saw") == 2


def test_the_sweeps_trials_share_and_reach_the_losses_of_lone_trials(capfd):
    path = ROOT / "examples/python/sweep.py"
    run_as_main(path, "0.1", "1.0")
    lines = re.findall(r"rate (.+): loss (.+), (\d+) of 48", capfd.readouterr().out)
    assert len(lines) == 2 and sum(int(taken) for *_, taken in lines) > 0

    def alone():
        for rate, loss, _ in lines:
            losses, taken = runpy.run_path(str(path))["trial"](float(rate), shared=False)
            assert (f"{losses[-1]:.6f}", taken) == (loss, 0) and losses[-1] < losses[0]

    child = FORK.Process(target=alone)
    child.start()
    child.join()
    assert child.exitcode == 0
