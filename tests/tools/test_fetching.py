"""cmake/fetch.cmake, with an archive of the test's own."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest
from tools_rig import ROOT

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def archive(tmp_path):
    folder = tmp_path / "upstream/tiny-1.0"
    (folder / "include").mkdir(parents=True)
    (folder / "include/tiny.h").write_text("fetched")
    (folder / "huge-tests").touch()
    return Path(shutil.make_archive(folder.parent / "v1.0", "gztar", folder.parent, folder.name))


@pytest.fixture
def configure(tmp_path, archive):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(fetching NONE)
        include({ROOT}/cmake/fetch.cmake)
        ringfeed_find_header(TINY tiny.h libtiny-dev FOLDER tiny-1.0 TAKE include INCLUDE include
          URL {archive.as_uri()} SHA256 {hashlib.sha256(archive.read_bytes()).hexdigest()})
        file(READ ${{TINY}}/tiny.h text)
        message("using the ${{text}} header")
    """)

    def run(*options, build="build"):
        command = ["cmake", "-S", tmp_path, "-B", tmp_path / build, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode == 0) == ("ringfeed needs" not in done.stderr), done.stderr
        return " ".join(done.stderr.split())

    return run


def test_a_missing_library_is_fetched_once(configure, archive, tmp_path):
    keep = f"-DRINGFEED_DOWNLOADS={tmp_path}/kept"
    assert "using the fetched header" in configure(keep)
    assert not list(tmp_path.glob("build/**/huge-tests"))
    archive.unlink()
    assert "using the fetched header" in configure(keep, "-DRINGFEED_FETCH=OFF", build="another")


def test_an_installed_library_is_used(configure, tmp_path):
    (tmp_path / "prefix/include").mkdir(parents=True)
    (tmp_path / "prefix/include/tiny.h").write_text("installed")
    assert "using the installed header" in configure(f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    assert not (tmp_path / "build/fetched").exists()


def test_what_cannot_be_fetched_is_named_with_its_remedies(configure, archive, tmp_path):
    sound = archive.read_bytes()
    archive.write_bytes(sound + b"\0")
    assert "has the SHA-256" in configure()
    assert not list((tmp_path / "build/fetched").iterdir())
    archive.unlink()
    error = configure()
    assert "download failed" in error and "apt-get install libtiny-dev" in error
    archive.write_bytes(sound)
    assert "RINGFEED_FETCH is off" in configure("-DRINGFEED_FETCH=OFF")
    assert "using the fetched header" in configure("-DRINGFEED_FETCH=ON")
