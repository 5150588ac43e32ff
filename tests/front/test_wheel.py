"""avgfs from pip. The opt-in tests compile it three times, and need micromamba, the package registries and root."""

import importlib
import itertools
import operator
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import tomllib

import driver
import scripts
from checkpoints import load, random_states, write_files, write_run
from compare import assert_same
from isolation import needs_root, private_namespace
from oracle import average_states

pytestmark = [pytest.mark.unsanitized, pytest.mark.timeout(1200)]
STATES = random_states(6, shapes={"weight": (3, 4), "bias": (3,)})
COMMANDS = tomllib.loads((driver.REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
DECAYS = (0.5, 0.8, 0.9)
EXAMPLE = f"""
import os, shutil, sys
import avgfs

if sys.argv[1] == "pt":
    import torch
    model = torch.nn.Linear(4, 3)
    weights = model.state_dict()
else:
    import numpy
    model = weights = {{"weight": numpy.zeros((3, 4), "f4"), "bias": numpy.zeros(3, "f4")}}
save_file = __import__("safetensors." + {{"pt": "torch", "np": "numpy"}}[sys.argv[1]], fromlist="*").save_file

with avgfs.open("run", last=5, framework=sys.argv[1]) as view:
    for d in {DECAYS}:
        view.at(weights=f"ema:{{d}}").load_into(model)
        os.mkdir(f"out/ema-{{d}}")
        save_file(weights, f"out/ema-{{d}}/model.safetensors")
    with view.path() as path:
        shutil.copytree(path, "out/path")
"""
# Only the average of the last two has the bytes of the export.
SCORE = "cmp -s {}/model.safetensors out/export/model.safetensors; echo $?"


def run(*command, **options):
    __tracebackhide__ = True
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} exited {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout


def write_inputs(folder):
    write_run(folder / "run", STATES)
    write_files(folder / "files", STATES)
    (folder / "example.py").write_text(EXAMPLE)
    (folder / "out").mkdir()
    run("chmod", "-R", "a+rwX", folder / "run", folder / "files", folder / "out")


def check_works_without_fuse(call, folder, framework):
    """call runs a command in the folder, with the installation on its PATH."""
    out = folder / "out"
    assert "cannot mount" in call("avgfs", "exec", "--last=3", "run", "--", "cp", "-rL", "{}", "out/exec").stderr
    assert_same(load(out / "exec"), average_states(STATES[-3:]))
    call("avgfs", "export", "--last=2", "run", "out/export")
    assert_same(load(out / "export"), average_states(STATES[-2:]))
    sweep = call("avgfs-sweep", "--min", "run", "@last:3", "@last:2", "--", "sh", "-c", SCORE).stdout
    assert scripts.ranking(sweep)[0] == ("@last:2", 0) and ("@last:3", 1) in scripts.ranking(sweep)
    assert "\navgfs export " in sweep
    call("avgfs-glob", "--export", "--input", "files/step", "--output", "out/glob/avg.safetensors")
    assert_same(load(out / "glob"), average_states(STATES))
    call("python", "example.py", framework)
    assert_same(load(out / "path"), average_states(STATES[1:]))
    for decay in DECAYS:
        assert_same(load(out / f"ema-{decay}"), average_states(STATES[1:], ema_weights(decay, 5)))
    for command in COMMANDS:
        assert command in call(command, "--help").stdout


def ema_weights(decay, count):
    return list(itertools.accumulate([decay] * (count - 1), operator.mul, initial=1.0))[::-1]


def test_the_wheel_has_each_command_of_the_source():
    launchers = {path.name for path in scripts.FOLDER.glob("avgfs-*") if not path.suffix}
    assert set(COMMANDS) == {"avgfs", *launchers}
    for target in COMMANDS.values():
        module, function = target.split(":")
        assert callable(getattr(importlib.import_module(module), function))


@pytest.fixture(scope="module")
def wheel():
    run("make", "-C", driver.REPOSITORY, "wheel", "BUILD=build")
    (path,) = driver.REPOSITORY.glob("build/dist/*.whl")
    return path


@pytest.mark.opt_in
def test_auditwheel_accepts_it_and_each_library_has_a_licence(wheel):
    report = run(driver.REPOSITORY / "build/wheel/tools/bin/python", "-m", "auditwheel", "show", wheel)
    assert "-py3-none-manylinux_2_28_" in wheel.name
    assert int(re.search(r'platform\s+tag:\s+"manylinux_2_(\d+)', report)[1]) <= 28
    with zipfile.ZipFile(wheel) as archive:
        libraries = re.findall(r"avgfs\.libs/lib([a-z]+)", " ".join(archive.namelist()))
        licences = [item.filename for item in archive.infolist() if item.file_size > 500]
    owners = {"bz": "bzip2", "crypto": "openssl", "isal": "isa-l"}
    assert "fuse" in libraries
    for name in [*libraries, "msgpack"]:
        assert any(re.search(f"/licenses/(lib)?{owners.get(name, name)}", path) for path in licences), name


@pytest.mark.opt_in
@needs_root
def test_a_user_without_fuse_installs_and_runs_it(wheel):
    with private_namespace() as system:
        top = system.folder
        write_inputs(top)
        shutil.copy(wheel, top)
        # PyTorch and PyYAML are borrowed from the tests, and the checkout is hidden.
        (top / "loaders").mkdir()
        system.run("mount", "--no-mtab", "--bind", sys.prefix, "loaders")
        system.run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", driver.REPOSITORY)
        (top / "bin/avgfs").unlink()

        def call(*command):
            return system.run("env", "-i", f"PATH={top}/out/venv/bin:/usr/bin:/bin", *command, nobody=True)

        call("loaders/bin/python", "-m", "venv", "out/venv")
        packages = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
        (top / "out/venv" / packages / "loaders.pth").write_text(f"{top}/loaders/{packages}\n")
        call("pip", "install", "--no-index", wheel.name)
        system.set_fuse_device("600")
        check_works_without_fuse(call, top, "pt")
        ignored = ("grep", "SigIgn", "/proc/self/status")
        assert call("avgfs", "exec", "run", "--", *ignored).stdout == call(*ignored).stdout

        system.run("chmod", "666", "/dev/fuse")
        call("avgfs", "exec", "--via=fuse", "run", "--", "cp", "-r", "{}/@last:4", "out/mounted")
        assert_same(load(top / "out/mounted"), average_states(STATES[-4:]))
        system.run("umount", "--no-mtab", "loaders")


@pytest.mark.opt_in
@needs_root
def test_it_runs_with_python_3_9_in_a_root_with_glibc_2_28(wheel, tmp_path):
    """The root is conda-forge's sysroot, and has no /dev/fuse and no /dev/shm."""
    packages = ["python=3.9", "pip", "bash", "coreutils", "diffutils", "libstdcxx", "sysroot_linux-64=2.28"]
    prefix, root = tmp_path / "prefix", tmp_path / "root"
    create = ["micromamba", "create", "-yq", "-p", prefix, "--override-channels", "-c", "conda-forge", *packages]
    run(*create, env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.28"})
    run(prefix / "bin/python", "-m", "pip", "install", f"{wheel}[numpy]", "safetensors")
    run("cp", "-a", prefix / "x86_64-conda-linux-gnu/sysroot", root)
    for name in ("libz.so.1", "libgcc_s.so.1", "libstdc++.so.6"):
        shutil.copy(prefix / "lib" / name, root / "lib64")
    for name in ("bin", "dev", "proc", "tmp", "home", f".{prefix}"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "bin/sh").symlink_to(prefix / "bin/bash")
    (root / "tmp").chmod(0o1777)
    (root / "dev/null").touch()
    write_inputs(root / "home")
    with private_namespace() as system:
        for path in (prefix, "/proc", "/dev/null"):
            system.run("mount", "--no-mtab", "--bind", path, f"{root}{path}")

        def call(*command):
            enter = ("chroot", "--userspec=65534:65534", root, prefix / "bin/env", "-i", "--chdir=/home")
            return system.run(*enter, f"PATH={prefix}/bin:/bin", *command)

        code = "import os, sys; print(os.confstr('CS_GNU_LIBC_VERSION'), sys.version_info[:2])"
        assert call("python", "-c", code).stdout == "glibc 2.28 (3, 9)\n"
        check_works_without_fuse(call, root / "home", "np")


@pytest.mark.opt_in
@pytest.mark.parametrize("way", ["folder", "git, without libfuse"])
def test_pip_builds_it_from_source(tmp_path, way):
    source = tmp_path / "source"
    run("git", "init", "-q", source)
    git = ("git", f"--git-dir={source}/.git", f"--work-tree={driver.REPOSITORY}")
    run(*git, "add", "--all", cwd=driver.REPOSITORY)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test")
    run("git", "-C", source, "checkout", ".")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    plain = {name: value for name, value in os.environ.items() if not re.match("AVGFS|MAKE|BUILD|PYTHON", name)}
    plain["CFLAGS"] = "-O0"
    if way != "folder":
        plain["PKG_CONFIG"] = str(tmp_path / "pkg-config")
        Path(plain["PKG_CONFIG"]).write_text('#!/bin/sh\ncase $* in *fuse*) exit 1; esac\nexec pkg-config "$@"\n')
        os.chmod(plain["PKG_CONFIG"], 0o755)
    run(tmp_path / "venv/bin/pip", "install", "." if way == "folder" else f"git+file://{source}", cwd=source, env=plain)
    shutil.rmtree(source)

    write_run(tmp_path / "run", STATES)
    options = {"cwd": tmp_path, "env": plain}
    assert ("without FUSE" in run("venv/bin/avgfs", "--version", **options)) == (way != "folder")
    run("venv/bin/avgfs", "exec", "run", "--", "cp", "-r", "{}", "exec", **options)
    run("venv/bin/python", "-c", "import avgfs; avgfs.open('run').export('export')", **options)
    for name in ("exec", "export"):
        assert_same(load(tmp_path / name), average_states(STATES))
