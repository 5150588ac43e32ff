"""Builds against the oldest and the newest supported libfuse, and runs the mount tests with each. Needs micromamba."""

import os
import subprocess
import sys

import pytest

from driver import REPOSITORY

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(1200)]
PACKAGES = {"3.10": "libfuse=3.10", "3.18": "libfuse3=3.18"}
MOUNT_TESTS = ["test_commands.py", "test_exec.py", "test_system.py"]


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
    (folder / "fuse3.pc").write_text(
        f"Name: fuse3\nDescription: FUSE\nVersion: {request.param}\n"
        f"Cflags: -I{prefix}/include/fuse3\nLibs: -L{folder} -Wl,-rpath,{folder} -lfuse3\n"
    )
    return request.param, folder


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_builds_and_mounts(libfuse, compiler, tmp_path):
    version, folder = libfuse
    environment = {**os.environ, "PKG_CONFIG_PATH": str(folder), "AVGFS": str(tmp_path / "avgfs")}
    options = {"env": environment, "check": True}
    subprocess.run(["make", "-sj2", "-C", REPOSITORY, f"BUILD={tmp_path}", f"CC={compiler}", "WERROR=1"], **options)
    assert (
        f"version {version}."
        in subprocess.run([tmp_path / "avgfs", "-V"], capture_output=True, **options).stdout.decode()
    )
    # Another user cannot reach this libfuse.
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not user", *MOUNT_TESTS]
    subprocess.run(command, cwd=REPOSITORY / "tests/loaders", **options)
