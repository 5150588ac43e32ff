"""avgfs as users get it: from make install, from the .deb, and from a clone."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import driver
import scripts
from checkpoints import load, random_states, write_run
from compare import assert_same, linked_paths
from isolation import needs_root, private_namespace
from oracle import average_states

pytestmark = pytest.mark.unsanitized
STATES = random_states(3)
SCRIPTS = ["bloom", "deepspeed-to-megatron", "glob", "nemo-ckpt", "nemo-zarr", "sweep"]
# No avgfs is on this PATH, and nothing leads back to the checkout.
PLAIN = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "LC_ALL": "C.UTF-8"}


def run(*command, cwd="/", env=PLAIN):
    __tracebackhide__ = True
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"{command} exited {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout


def make(*words, folder=driver.REPOSITORY):
    """Takes the program under test as built, and so compiles nothing."""
    built = [f"--old-file={driver.AVGFS.with_name(name)}" for name in ("avgfs", "libavgfs.so.0")]
    return run("make", "-C", folder, f"BUILD={driver.AVGFS.parent}", *built, *words)


def clone_into(folder):
    """Clones a new repository of the working tree, so that changes count before they are committed."""
    run("git", "init", "-q", "--bare", folder / "origin")
    git = ("git", f"--git-dir={folder}/origin", f"--work-tree={driver.REPOSITORY}")
    run(*git, "add", "--all", cwd=driver.REPOSITORY)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test")
    run("git", "clone", "-q", f"file://{folder}/origin", folder / "clone")


def files_below(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def check_works(prefix, folder):
    write_run(folder / "run", STATES)
    try:
        run(prefix / "bin/avgfs", "--last", 2, "run", "mnt", cwd=folder)
        assert_same(load(folder / "mnt"), average_states(STATES[1:]))
        output = run(prefix / "bin/avgfs-sweep", "--min", "mnt", "@last:3", "--", "echo", 1, cwd=folder)
        command = shlex.split(output.splitlines()[-1])
        assert command[0] == str(prefix / "bin/avgfs")
        run(*command, cwd=folder)
        assert_same(load(folder / "best-averaged"), average_states(STATES))
    finally:
        driver.detach(folder / "mnt")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / ".local"
    make("install", f"PREFIX={folder}")
    return folder


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    make("deb", f"DEB_FOLDER={folder}")
    (path,) = folder.iterdir()
    return path


def test_a_clone_installs_works_and_uninstalls(tmp_path):
    clone_into(tmp_path)
    places = (f"DESTDIR={tmp_path}/stage d", "PREFIX=/opt/tools")
    prefix = tmp_path / "stage d/opt/tools"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/avgfs-mine").touch()
    make("install", *places, folder=tmp_path / "clone")
    shutil.rmtree(tmp_path / "clone")
    check_works(prefix, tmp_path)
    assert "ExecStart=/opt/tools/bin/avgfs " in (prefix / "lib/systemd/system/avgfs-follow@.service").read_text()
    make("uninstall", *places)
    assert files_below(tmp_path / "stage d") == ["opt/tools/bin/avgfs-mine"]


@pytest.mark.opt_in
@pytest.mark.timeout(1200)
def test_the_release_archive_of_a_clone_builds(tmp_path):
    clone_into(tmp_path)
    run("make", "-C", tmp_path / "clone", "dist")
    run("tar", "-xf", *tmp_path.glob("clone/build/avgfs-*.tar.gz"), cwd=tmp_path)
    (source,) = tmp_path.glob("avgfs-*")
    run("make", "-j2", "-C", source, "install", f"PREFIX={tmp_path}/prefix")
    shutil.rmtree(source)
    check_works(tmp_path / "prefix", tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_has_a_manual_that_covers_its_options(prefix, name):
    options = set(re.findall(r"--[a-z][\w-]+", run(prefix / f"bin/avgfs-{name}", "--help"))) - {"--help"}
    manual = (prefix / f"share/man/man1/avgfs-{name}.1").read_text().replace(r"\-", "-")
    assert options and options <= set(re.findall(r"--[a-z][\w-]+", manual))


def test_the_c_example_builds_through_pkg_config(prefix, tmp_path):
    write_run(tmp_path / "run", STATES)
    environment = PLAIN | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = run("pkg-config", "--cflags", "--libs", "avgfs", env=environment).split()
    example = prefix / "share/doc/avgfs/docs/example/print_tensor.c"
    run("cc", "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", example, *flags, cwd=tmp_path)
    printed = run("./a.out", "run", "norm.bias", cwd=tmp_path, env=environment)
    assert list(map(float, printed.split())) == average_states(STATES, dtype="float64")["norm.bias"].tolist()


def test_links_between_installed_pages_lead_somewhere(prefix):
    pages = (prefix / "share/doc/avgfs").rglob("*.md")
    links = linked_paths(pages)
    assert len(links) > 5 and [link for link in links if not link.exists()] == []


def test_the_package_names_its_dependencies_and_works(package, tmp_path):
    depends = run("dpkg-deb", "--field", package, "Depends")
    names = {item.split()[0] for item in depends.split(",")}
    libraries = re.findall(r"NEEDED +(lib\w+)\.so", run("objdump", "-p", driver.AVGFS))
    known_as = {"libm": "libc6", "libpthread": "libc6", "libz": "zlib1g", "libgcc_s": "libgcc"}
    assert "libfuse3" in libraries and {"fuse3", "python3"} <= names
    for library in libraries:
        assert any(re.match(rf"{known_as.get(library, library)}(?![a-z])", name) for name in names), library
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    assert all(path.exists() for path in (tmp_path / "root").rglob("*")), "a link is broken"
    assert (tmp_path / "root/usr/share/man/man1/avgfs-bloom.1.gz").exists()
    check_works(tmp_path / "root/usr", tmp_path)


@needs_root
def test_the_fstab_examples_mount_with_the_installed_program(prefix):
    with private_namespace() as system:
        top = system.folder
        (top / "bin/avgfs").unlink()
        system.run("mount", "--no-mtab", "--bind", prefix, "/usr/local")
        write_run(top / "runs/llm", random_states(6))
        (top / "etc/avgfs").mkdir(parents=True)
        (top / "etc/avgfs/soup.json").write_text('{"sources": ["../../runs/llm"]}')
        lines = (prefix / "share/avgfs/fstab.example").read_text()
        (top / "fstab").write_text(re.sub(r"(?m)(^|  )/", rf"\1{top}/", lines))
        system.run("mkdir", "-p", "mnt/llm-last5", "mnt/soup")
        system.run("env", "PATH=/usr/local/bin:/usr/bin:/bin", "mount", "--no-mtab", "--all", "--fstab", top / "fstab")
        system.run("cp", "-r", "mnt", "copy")
        assert_same(load(top / "copy/llm-last5"), average_states(random_states(6)[1:]))
        assert_same(load(top / "copy/soup"), average_states(random_states(6)))


def test_the_commands_of_the_systemd_unit(prefix, tmp_path):
    unit = (prefix / "share/systemd/user/avgfs-follow@.service").read_text()
    for specifier, value in {"%E": tmp_path / "config", "%t": tmp_path / "runtime", "%i": "llm"}.items():
        unit = unit.replace(specifier, str(value))
    start, stop = re.findall(r"^Exec\w+=-?(.*)", unit, re.MULTILINE)
    write_run(tmp_path / "run", STATES)
    (tmp_path / "config/avgfs").mkdir(parents=True)
    (tmp_path / "config/avgfs/llm.json").write_text(f'{{"sources": ["{tmp_path}/run"], "last": 2}}')
    point = tmp_path / "runtime/avgfs/llm"
    try:
        run("sh", "-c", start)
        assert driver.wait_until((point / "latest").read_text)
        assert_same(load((point / "latest").read_text().strip()), average_states(STATES[1:]))
        run("sh", "-c", stop)
        assert not scripts.mounts_below(tmp_path)
    finally:
        driver.detach(point)


COMPLETE = """
source "$1"; shift
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
word=${COMP_WORDS[-1]}
_avgfs "$1" "${word#=}" "${COMP_WORDS[-2]}"
printf '%s\n' "${COMPREPLY[@]}"
"""


def test_bash_completion(prefix, mount, tmp_path):
    def complete(*words):
        script = prefix / "share/bash-completion/completions/avgfs"
        return (
            run("bash", "-c", COMPLETE, "bash", script, prefix / "bin/avgfs", *words, cwd=tmp_path).strip().split("\n")
        )

    view = mount(*write_run(tmp_path / "run", STATES), at=tmp_path / "a mount")
    assert complete("ex") == ["exec", "export"]
    assert complete("export", "--for") == ["--format", "--force"]
    assert complete("run", "--for") == ["--format", "--foreground"]
    assert complete("--format", "zarr") == complete("--format", "=", "zarr") == ["zarr2", "zarr3"]
    assert complete("plan", "--missing", "=") == ["error", "present"]
    assert complete("--last", "") == complete("exec", "run", "--", "ls", "--for") == [""]
    assert complete("unmount", tmp_path) == [str(view)]
