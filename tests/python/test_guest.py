"""The library in a Python process that has ideas of its own. tests/front/test_library.c has more."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import avgfs
import pytest
import torch

from checkpoints import random_states, write_files, write_run, write_sparse
from compare import assert_same
from oracle import average_states

pytestmark = pytest.mark.unsanitized
PRELUDE = "import os, sys, signal, threading, time, pytest, avgfs, numpy as np\n"


def python(code, folder, prelude=PRELUDE, **environment):
    """Nothing may be printed."""
    __tracebackhide__ = True
    environment = os.environ | {"PYTHONPATH": str(Path(avgfs.__file__).parents[1])} | environment
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_importing_loads_nothing(tmp_path):
    python("assert not {'torch', 'numpy'} & set(sys.modules)", tmp_path, "import sys, avgfs\n", AVGFS_LIBRARY="/absent")


def test_flush_to_zero_changes_no_bit(tmp_path):
    states = [{"w": state["w"] * 1e-39} for state in random_states(3, shapes={"w": (600, 1000)})]
    sources, expected = write_files(tmp_path, states), average_states(states)
    assert torch.set_flush_denormal(True)
    try:
        result = avgfs.open(*sources).state_dict()
        assert not (states[0]["w"][0] * 1.5).view(torch.int32).abs().remainder(2**31).any()
    finally:
        torch.set_flush_denormal(False)
    assert expected["w"].any()
    assert_same(result, expected)


def test_a_decimal_comma(tmp_path):
    write_run(tmp_path / "run", random_states(3))
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"], check=True)
    code = """
        import locale
        locale.setlocale(locale.LC_ALL, "de_DE")
        view = avgfs.open("run", weights="ema:0.5")
        view.export("soup")
        assert [source["weight"] for source in avgfs.open("soup.recipe.json").sources] == [0.25, 0.5, 1]
        assert view.check()["sources"][0]["weight"] == pytest.approx(1 / 7, 1e-3)
        assert locale.str(0.5) == "0,5"
    """
    python(code, tmp_path, LOCPATH=str(tmp_path))


def test_a_truncated_source_beside_faulthandler(tmp_path):
    write_files(tmp_path, random_states(2, shapes={"w": (600, 1000)}))
    code = """
        import faulthandler
        view = avgfs.open(".", framework="np")
        view.state_dict()
        faulthandler.enable()
        os.truncate(view.sources[0]["path"], 8192)
        with pytest.raises(avgfs.Refused, match="changed after it was opened") as caught:
            view.state_dict()
        assert caught.value.cause == "source-changed" and "mount" not in str(caught.value)
    """
    python(code, tmp_path)


def test_a_forked_child_reopens_the_same_sources(tmp_path):
    write_run(tmp_path / "run", random_states(4), steps=[1, 2, 3, 4])
    code = """
        os.rename("run/checkpoint-4", "later")
        view = avgfs.open("run", last=3, framework="np").at(last=2)
        expected = view.get_tensor("norm.bias")

        def child_succeeds(work):
            # The thread of the last call may still be ending, and Python warns of any at a fork.
            while len(os.listdir("/proc/self/task")) > 1:
                time.sleep(0.001)
            if not (child := os.fork()):
                os._exit(0 if work() else 1)
            return os.waitpid(child, 0)[1] == 0

        def is_refused():
            with pytest.raises(avgfs.Refused, match="have changed"):
                view.keys()
            return True

        os.rename("later", "run/checkpoint-4")
        os.chdir("run")
        assert child_succeeds(lambda: (view.get_tensor("norm.bias") == expected).all())
        os.utime("checkpoint-3/model.safetensors", (2e9, 2e9))
        assert child_succeeds(is_refused)
    """
    python(code, tmp_path, OPENBLAS_NUM_THREADS="1")


def test_ctrl_c_stops_each_long_call(tmp_path):
    """Unless they are stopped, these calls run for minutes."""
    for step in (1, 2):
        write_sparse(tmp_path / f"step-{step}.safetensors", {f"w{n}": 1 << 22 for n in range(1 << 10)})
    code = """
        view = avgfs.open("step-1.safetensors", "step-2.safetensors", framework="np")
        array = view.get_tensor("w0")
        request = avgfs._arrays.request_into(array, view._live().tensors["w0"], None)
        waiting = avgfs._interrupts._Call.wait.__code__
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for call in (view.check, lambda: view.export("out"), lambda: view._live().read([request] * 200_000)):
            def press():
                while not any(frame.f_code is waiting for frame in sys._current_frames().values()):
                    time.sleep(0.001)
                time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=press).start()
            with pytest.raises(KeyboardInterrupt):
                call()
        assert len(os.listdir()) == 2 and not view.get_tensor("w1").any()
    """
    python(code, tmp_path)


def test_exhausted_address_space(tmp_path):
    for step in (1, 2):
        write_sparse(tmp_path / f"step-{step}.safetensors", {"w": 1 << 21})
    code = """
        import resource
        avgfs.open(".", framework="np").state_dict()
        outcomes, sys.unraisablehook = set(), id  # Python reports a thread of its own that could not start.
        for room in range(0, 40 << 20, 1 << 20):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, -1))
            try:
                outcomes.add(not avgfs.open(".", framework="np").get_tensor("w").view("u1").max())
            except (MemoryError, avgfs.Refused):
                outcomes.add("raised")
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert outcomes == {True, "raised"}
    """
    python(code, tmp_path)


def test_closing_lets_go_at_once(tmp_path):
    sources = write_files(tmp_path, random_states(2))
    before = len(os.listdir("/proc/self/fd"))
    with avgfs.open(*sources) as view:
        view.at(last=1).state_dict()
        assert len(os.listdir("/proc/self/fd")) > before
    assert len(os.listdir("/proc/self/fd")) == before
