"""Installs the package as a user would, in a fresh environment outside the checkout."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, folder):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_from_git_runs_the_readme(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    run(pip, "wheel", "--no-deps", f"git+file://{ROOT}", folder=tmp_path)
    (wheel,) = tmp_path.glob("ringfeed-*.whl")
    run(pip, "install", wheel, folder=tmp_path)
    run(python, ROOT / "tests/package/check_installed.py", folder=tmp_path)

    (module,) = tmp_path.glob("venv/lib/*/site-packages/ringfeed/_native*.so")
    needed = set(re.findall(r"NEEDED +lib([\w+]+)", run("objdump", "-p", module, folder=tmp_path)))
    assert needed <= {"c", "m", "stdc++", "gcc_s", "dl", "pthread", "rt"}
