"""The build keeps each layer to the doors of those below it."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from tools_rig import BUILD

ROOT = Path(__file__).resolve().parents[2]


def can_include(target, header):
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(each["command"] for each in commands if f"/{target}.dir/" in each["command"])
    compiler, *flags = shlex.split(command)
    source = f'#if !__has_include("{header}")\n#error\n#endif\n'
    paths = [flag for flag in flags if flag.startswith("-I")]
    run = [compiler, *paths, "-E", "-x", "c++", "-"]
    return subprocess.run(run, input=source, text=True, capture_output=True).returncode == 0


@pytest.mark.parametrize("target", ["ringfeed_device", "ringfeed_dataflow", "_native"])
def test_the_channel_is_the_only_way_to_the_ring(target):
    assert can_include(target, "dataset_writer.hpp")
    for header in ("lane_writer.hpp", "layout.hpp", "block_pool.hpp", "entry_writer.hpp"):
        assert not can_include(target, header)


@pytest.mark.parametrize("target", ["ringfeed_channel", "inspect-ring"])
def test_the_rings_own_headers_are_closed_to_its_users(target):
    assert can_include(target, "lane_rules.hpp")
    assert not can_include(target, "block_pool.hpp")


@pytest.mark.parametrize(
    ("file", "header", "is_allowed"),
    [
        ("ring/internal/a.hpp", "../src/loans.hpp", True),
        ("channel/src/a.cpp", "../src/loans.hpp", False),
        ("channel/internal/a.hpp", "../../ring/src/loans.hpp", False),
    ],
)
def test_a_relative_path_does_not_get_round_them(tmp_path, file, header, is_allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{header}"\n')
    check = [shutil.which("cmake"), "-P", ROOT / "cmake/check_includes.cmake"]
    assert (subprocess.run(check, cwd=tmp_path, capture_output=True).returncode == 0) == is_allowed


def test_the_way_into_the_code_names_at_most_a_dozen_files_that_exist():
    files = set(re.findall(r"[\w/]+\.(?:[ch]pp|py)\b", (ROOT / "docs/one-batch.md").read_text()))
    assert 0 < len(files) <= 12
    assert [file for file in files if not (ROOT / file).exists()] == []
