"""For pip: compiles the program and the library with make, and puts them inside the package."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CANNOT_BUILD = """\
avgfs did not compile. It needs make, a C compiler, pkg-config and the libraries in tests/env/apt-build.txt.
On Debian or Ubuntu, `make deps` installs them. The wheel from `make wheel` needs none of them."""


class Hook(BuildHookInterface):  # type: ignore[misc]
    def succeeds(self, *command: str) -> bool:
        try:
            return subprocess.run(command, cwd=self.root).returncode == 0
        except FileNotFoundError:
            return False

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """$BUILD and $FUSE mean what they mean to make."""
        # An editable package finds both in build/.
        build = "build" if version == "editable" else os.environ.get("BUILD", "build")
        has_fuse = self.succeeds(os.environ.get("PKG_CONFIG", "pkg-config"), "--exists", "fuse3")
        fuse = os.environ.get("FUSE", str(int(has_fuse)))
        if not self.succeeds("make", f"-j{len(os.sched_getaffinity(0))}", f"BUILD={build}", f"FUSE={fuse}", "all"):
            sys.exit(CANNOT_BUILD)
        if version == "editable":
            return
        top = Path(self.root)
        build_data["force_include"][str(top / build / "avgfs")] = "avgfs/bin/avgfs"
        build_data["force_include"][str(top / build / "libavgfs.so.0")] = "avgfs/libavgfs.so.0"
        for page in top.glob("man/*.[1-8]"):
            build_data["shared_data"][str(page)] = f"share/man/man{page.suffix[1:]}/{page.name}"
        # The package calls the library through ctypes, so it suits every Python.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
