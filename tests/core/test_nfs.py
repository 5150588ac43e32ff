"""Linux's own NFS server and two clients, in a User-Mode Linux guest that has no network.

Needs Debian on x86-64, from which it downloads the guest's kernel and the NFS tools without installing them.
"""

import json
import os
import subprocess

import pytest

import driver

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(600)]
PROGRAMS = "user-mode-linux nfs-kernel-server nfs-common rpcbind kmod iproute2"
LIBRARIES = "libbpf1 libelf1 libevent-core-2.1-7 libkmod2 libmnl0 libnfsidmap1 libtirpc3 libwrap0"
EXPECTED = {
    "unchanged": [1.5],
    "file_rewritten": "EIO",
    "file_deleted_here": [1.5],
    "chunk_never_written": [0, 2],
    "chunk_deleted": "EIO",
    "store_deleted": "EIO",
    "chunk_remembered_as_absent": [2],
    "save_followed": [6],
    "shared_with_everyone": True,
    "shared_but_for_one_user": False,
}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    subprocess.run(["apt-get", "download", "-qq", *PROGRAMS.split(), *LIBRARIES.split()], cwd=folder, check=True)
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
    return folder / "root"


@pytest.mark.parametrize("version", [3, 4])
def test_what_a_reader_sees_while_another_machine_changes_the_sources(packages, tmp_path, version):
    settings = {"mem": "384M", "uml_dir": tmp_path, "con": "null", "con0": "null,fd:1", "loglevel": 1}
    settings |= {"root": "/dev/root", "rootfstype": "hostfs", "rootflags": "/", "init": driver.SUPPORT / "nfs/init"}
    settings |= {"PACKAGES": packages, "VERSION": version, "AVGFS": driver.AVGFS}
    guest = [packages / "usr/bin/linux.uml", "ro", *(f"{name}={value}" for name, value in settings.items())]
    # The guest ends by signalling its whole process group.
    with open(tmp_path / "console", "wb") as console:
        subprocess.run(
            ["timeout", "--kill-after=5", "240", "setsid", "--wait", *guest],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            env={**os.environ, "TMPDIR": "/dev/shm"},
            start_new_session=True,
        )
    output, seen = (tmp_path / "console").read_text(errors="replace"), {}
    for line in output.splitlines():
        seen |= json.loads(line.removeprefix("seen ")) if line.startswith("seen ") else {}
    assert seen == EXPECTED, output
