"""libavgfs as a C programmer gets it."""

import os
import re
import subprocess
import tempfile

import pytest

import every_format
from driver import REPOSITORY, SUPPORT

pytestmark = pytest.mark.unsanitized
LIBRARY = os.environ["AVGFS_LIBRARY"]


def test_the_exports_the_header_and_the_man_page_agree():
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--portability", LIBRARY], text=True)
    exported = {line.split()[0] for line in listing.splitlines()}
    assert exported == set(re.findall(r"(avgfs_\w+)\(", (REPOSITORY / "include/avgfs.h").read_text()))
    assert exported == set(re.findall(r"\\fB(avgfs_\w+)\\fP\(", (REPOSITORY / "man/libavgfs.3").read_text()))
    assert "fuse" not in subprocess.check_output(["objdump", "-p", LIBRARY], text=True).partition("Dynamic Section")[2]


@pytest.fixture(scope="module")
def starved_host(tmp_path_factory):
    program = tmp_path_factory.mktemp("starved") / "host"
    paths = [f"-I{REPOSITORY}/include", LIBRARY, f"-Wl,-rpath,{os.path.dirname(LIBRARY)}"]
    subprocess.run(["cc", SUPPORT / "starved_host.c", *paths, "-o", program], check=True)
    return program


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.opt_in)], ids=["some", "all"])
@pytest.mark.parametrize("name", [name for name in every_format.FORMATS if name != "deflated"])
def test_a_failed_allocation_leaks_nothing(starved_host, tmp_path, name, stride):
    """libzip, which inflates, leaks by itself when one of its allocations fails."""
    run = every_format.write_run(tmp_path / "run", name, "small")
    # An export waits for its disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        report = subprocess.check_output([starved_host, str(stride), f"{folder}/average", run], text=True)
    assert re.fullmatch(r"[1-9]\d+ refusals\n", report), report
