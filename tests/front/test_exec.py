import contextlib
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from checkpoints import load, random_states, write_files, write_run
from compare import assert_same
from driver import AVGFS, has_exited, is_mounted, run, wait_until
from oracle import average_states

STATES = random_states(3)
PRINT_DAEMON = r"""grep -o '"pid": *[0-9]*' "$(dirname {})/.avgfs/stats.json" | tr -dc '0-9\n'"""


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "files", STATES)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Every test must leave the folder of temporary mount points empty."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert wait_until(lambda: not os.listdir(folder))


@contextlib.contextmanager
def started(files, script):
    """Gives avgfs, once the script has printed its first line, and that line."""
    command = ["env", "--default-signal", AVGFS, "exec", "-q", *files, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        yield process, process.stdout.readline().strip()


def test_the_path_replaces_braces_and_is_in_the_environment(files, temporary):
    script = 'echo "$AVGFS_VIEW" "$@"'
    path, *words = run("exec", *files, "--", "sh", "-c", script, "sh", "{}", "a={},b={}", "-q", "--").stdout.split()
    assert words == [path, f"a={path},b={path}", "-q", "--"]
    assert (Path(path).parent.parent, Path(path).name) == (temporary, "averaged.safetensors")
    assert not os.listdir(temporary)


def test_a_folder_is_read_from_the_callers_working_folder(tmp_path):
    write_run(tmp_path / "run", STATES)
    run("exec", "--last", 2, "run", "--", "cp", "-r", "{}", "copy", cwd=tmp_path)
    assert_same(load(tmp_path / "copy"), average_states(STATES[1:]))


@pytest.mark.parametrize(
    "command, status",
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["./absent"], 127), (["/dev/null"], 126)],
)
def test_the_status_is_the_commands(files, command, status):
    run("exec", *files, "--", *command, status=status)


def test_refused_sources_run_nothing(files, tmp_path):
    run("exec", "--last", 9, *files, "--", "touch", tmp_path / "ran", status=1)
    assert not (tmp_path / "ran").exists()


def test_the_command_inherits_limits_signals_and_no_descriptors(files):
    wrapper = ["prlimit", "--nofile=100:"]
    for command in (["sh", "-c", "ulimit -n; ls /proc/$$/fd"], ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]):
        alone = subprocess.run([*wrapper, *command], capture_output=True, text=True, check=True)
        assert run("exec", *files, "--", *command, wrapper=wrapper).stdout == alone.stdout


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_signals_reach_the_command_while_the_mount_stays(files, name, send):
    script = f"trap 'trap \"\" {name}; cat {{}} >/dev/null && exit 9' {name}; echo; while :; do sleep 0.01; done"
    with started(files, script) as (process, _):
        send(process.pid, signal.Signals["SIG" + name])
        assert process.wait(10) == 9


def test_the_terminals_interrupt_arrives_once(files):
    script = "trap 'echo caught; x=1' INT; echo ready; until [ $x ]; do :; done; sleep 0.2; cat {} >/dev/null"
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "env", "--default-signal", AVGFS, "exec", "-q", *files, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        os.write(ours, b"\x03")
        assert process.stdout.read() == "caught\n" and process.wait(10) == 0
    os.close(ours)
    os.close(theirs)


def test_a_surviving_child_can_finish_reading(files, tmp_path):
    (tmp_path / "copy").mkdir()
    script = f"exec 3<{{}} 4<&0; {PRINT_DAEMON}; (read -r _ <&4; cat <&3 >{tmp_path}/copy/m.safetensors) &"
    with started(files, script) as (process, daemon):
        assert process.wait(10) == 0 and not has_exited(daemon)
    assert wait_until(lambda: has_exited(daemon))
    assert_same(load(tmp_path / "copy"), average_states(STATES))


def test_the_mount_goes_when_avgfs_is_killed(files, temporary):
    with started(files, f"{PRINT_DAEMON}; read -r _") as (process, daemon):
        (point,) = temporary.iterdir()
        assert is_mounted(point)
        process.kill()
        assert wait_until(lambda: has_exited(daemon)) and not is_mounted(point)
