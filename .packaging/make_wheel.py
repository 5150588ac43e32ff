"""Usage: make_wheel.py BUILD

Leaves one wheel in BUILD/dist that runs on glibc 2.28 and holds the libraries that it needs, with their licences.
The compiler and the libraries come from conda-forge. It has no cJSON, so that one is Debian's.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
MACHINE = platform.machine()
SUBDIR = {"x86_64": "linux-64"}.get(MACHINE, f"linux-{MACHINE}")
GLIBC = "2.28"
# A later gcc would need a later libgcc_s than such systems have.
TOOLS = [f"gcc_{SUBDIR}=12", f"sysroot_{SUBDIR}={GLIBC}", "patchelf", "python=3.12", "pip"]
PYTHON_TOOLS = ["auditwheel>=6", "hatchling>=1.27", "wheel"]
LIBRARIES = "blosc bzip2 isa-l libfuse3 liblzma-devel libzip lz4-c msgpack-c pcre2 yaml zlib zstd".split()
HEADER_ONLY = {"msgpack-c"}
CJSON_LICENCE = Path("/usr/share/doc/libcjson-dev/copyright")


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, cwd=REPOSITORY, env={**os.environ, **variables}, check=True)


def create(prefix: Path, packages: list[str], *options: str) -> None:
    record = prefix / "avgfs-packages"
    if record.exists() and record.read_text().split() == packages:
        return
    shutil.rmtree(prefix, ignore_errors=True)
    command = ["micromamba", "create", "-yq", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
    run(*command, *options, *packages, CONDA_OVERRIDE_GLIBC=GLIBC)
    record.write_text(" ".join(packages))


def add_cjson(prefix: Path) -> None:
    """auditwheel refuses it if it needs a later glibc. Debian 12's does not."""
    folder = Path(subprocess.check_output(["pkg-config", "--variable=libdir", "libcjson"], text=True).strip())
    shutil.copytree("/usr/include/cjson", prefix / "include/cjson", dirs_exist_ok=True)
    for library in folder.glob("libcjson.so*"):
        shutil.copy(library, prefix / "lib")
    (prefix / "lib/pkgconfig/libcjson.pc").write_text(
        "Name: cJSON\nDescription: JSON\nVersion: 1\nCflags: -I/usr/include/cjson\nLibs: -lcjson\n"
    )


def compile_wheel(work: Path, tools: Path, prefix: Path, folder: Path) -> Path:
    compiler = f"{tools}/bin/{MACHINE}-conda-linux-gnu-"
    run(
        *(tools / "bin/python", "-m", "hatchling", "build", "-t", "wheel", "-d", folder),
        BUILD=str(work / "objects"),
        FUSE="1",
        CC=f"{compiler}gcc",
        AR=f"{compiler}ar",
        CFLAGS="-O2 -fstack-protector-strong",
        CPPFLAGS=f"-isystem {prefix}/include",
        LDFLAGS=f"-s -L{prefix}/lib -Wl,-rpath,{prefix}/lib,--as-needed,-z,relro,-z,now,-z,defs",
        PKG_CONFIG_PATH="",
        PKG_CONFIG_LIBDIR=f"{prefix}/lib/pkgconfig",
        PKG_CONFIG_SYSROOT_DIR=str(prefix.parent),
    )
    return next(folder.glob("*.whl"))


def add_licences(unpacked: Path, prefix: Path) -> None:
    packages = [json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json")]
    owners = {Path(file).name: package["name"] for package in packages for file in package["files"]}
    # auditwheel puts a hash in each name.
    bundled = [re.sub(r"-[0-9a-f]{8}\.", ".", path.name) for path in (unpacked / "avgfs.libs").iterdir()]
    names = HEADER_ONLY | {owners[name] for name in bundled if not name.startswith("libcjson.")}
    folder = next(unpacked.glob("*.dist-info")) / "licenses"
    lines = ["cjson: MIT; Debian's package"]
    for package in sorted(packages, key=lambda package: str(package["name"])):
        if package["name"] in names:
            shutil.copytree(Path(package["link"]["source"], "info/licenses"), folder / package["name"])
            lines.append(f"{package['name']} {package['version']}: {package['license']}; conda-forge's package")
            # PCRE2's own file only points to this one.
            for text in prefix.glob(f"share/doc/{package['name']}/LICEN[CS]E*"):
                shutil.copy(text, folder / package["name"])
    (folder / "cjson").mkdir()
    shutil.copy(CJSON_LICENCE, folder / "cjson")
    (folder / "BUNDLED").write_text("".join(f"{line}\n" for line in lines))


def check_names_no_folder(unpacked: Path, work: Path) -> None:
    """A library that was taken from among the tools would look there for its settings and modules."""
    for library in unpacked.glob("avgfs.libs/*"):
        if os.fsencode(work) in library.read_bytes():
            sys.exit(f"make wheel: {library.name} names {work}")


def main(build: Path) -> None:
    if not shutil.which("micromamba") or not CJSON_LICENCE.exists():
        sys.exit("make wheel needs micromamba on the PATH, and the packages of `make deps`")
    work = build / "wheel"
    tools, prefix = work / "tools", work / "root/usr"
    python = tools / "bin/python"
    create(tools, TOOLS)
    run(python, "-m", "pip", "install", "-q", "--root-user-action=ignore", *PYTHON_TOOLS)
    # libfuse runs PREFIX/bin/fusermount3, which must be the system's and no path of this build.
    create(prefix, LIBRARIES, "--relocate-prefix", "/usr")
    add_cjson(prefix)
    with tempfile.TemporaryDirectory(dir=work) as name:
        scratch = Path(name)
        plain = compile_wheel(work, tools, prefix, scratch)
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
        run(
            *(python, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat", "-w", scratch / "repaired", plain),
            PATH=f"{tools}/bin:{os.environ['PATH']}",
        )
        run(python, "-m", "wheel", "unpack", "-d", scratch / "unpacked", *scratch.glob("repaired/*.whl"))
        (unpacked,) = scratch.glob("unpacked/*")
        check_names_no_folder(unpacked, work)
        add_licences(unpacked, prefix)
        (build / "dist").mkdir(exist_ok=True)
        for earlier in build.glob("dist/avgfs-*.whl"):
            earlier.unlink()
        run(python, "-m", "wheel", "pack", "-d", build / "dist", unpacked)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]).resolve())
    except subprocess.CalledProcessError as error:
        sys.exit(f"make wheel: {' '.join(map(str, error.cmd[:3]))} failed")
