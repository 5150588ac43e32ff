"""Builds against the oldest and the newest supported libfuse, and runs the mount tests with each. Needs micromamba."""

import os
import shutil
import subprocess
import sys

import pytest

from driver import REPOSITORY

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(1200)]
PACKAGES = {"3.10": "libfuse=3.10", "3.18": "libfuse3=3.18"}
MOUNT_TESTS = ["test_commands.py", "-k", "not usage"]


@pytest.fixture(scope="module", params=PACKAGES)
def libfuse(request, tmp_path_factory):
    """A folder with libfuse alone, so that every other library stays the distribution's."""
    folder = tmp_path_factory.mktemp("libfuse")
    prefix = folder / "prefix"
    subprocess.run(
        ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", PACKAGES[request.param]], check=True
    )
    for library in prefix.glob("lib*/**/libfuse3.so*"):
        (folder / library.name).unlink(missing_ok=True)
        (folder / library.name).symlink_to(library)
    # auto_unmount needs the helper of the same release.
    (folder / "fusermount3").symlink_to(prefix / "sbin/fusermount3")
    (folder / "fuse3.pc").write_text(
        f"Name: fuse3\nDescription: FUSE\nVersion: {request.param}\n"
        f"Cflags: -I{prefix}/include/fuse3\nLibs: -L{folder} -Wl,-rpath,{folder} -lfuse3\n"
    )
    return request.param, folder


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_builds_and_mounts(libfuse, compiler, builds):
    version, folder = libfuse
    build = builds / compiler
    paths = {"PKG_CONFIG_PATH": str(folder), "PATH": f"{folder}:{os.environ['PATH']}", "AVGFS": str(build / "avgfs")}
    options = {"env": {**os.environ, **paths}, "check": True}
    make = ["make", "-sj2", "-C", REPOSITORY, f"BUILD={build}", f"CC={compiler}"]
    # Only src/front/fuse sees libfuse, so the rest is built once for each compiler.
    subprocess.run([*make, "CFLAGS=-O0"], **options)
    shutil.rmtree(build / "src/front/fuse")
    subprocess.run([*make, "WERROR=1"], **options)
    assert (
        f"version {version}."
        in subprocess.run([build / "avgfs", "-V"], stdout=subprocess.PIPE, text=True, **options).stdout
    )
    subprocess.run([sys.executable, "-m", "pytest", "-q", *MOUNT_TESTS], cwd=REPOSITORY / "tests/front", **options)
