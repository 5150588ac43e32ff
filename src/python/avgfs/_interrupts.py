"""Answering Ctrl-C during a call into C.

Python handles signals only on its main thread, between its own steps. So that thread waits while another works.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from ctypes import c_int
from typing import Generic, TypeVar

# A signal that lands on another thread does not end a wait.
LOOK_SECONDS = 0.1
# Without memory a thread can die before its first line, and threading.Thread.start would wait for it for ever.
LOOKS_AT_A_SILENT_THREAD = 20

T = TypeVar("T")


class _Call(Generic[T]):
    result: T

    def __init__(self, work: Callable[[c_int], T]) -> None:
        self.work, self.stop = work, c_int(0)
        self.error: BaseException | None = None
        self.is_finished = False
        self.begun, self.running = threading.Lock(), threading.Lock()
        self.running.acquire()

    def run_unless_begun(self) -> None:
        if self.begun.acquire(blocking=False):
            try:
                self.result = self.work(self.stop)
            except BaseException as error:
                self.error = error
            finally:
                self.is_finished = True
                self.running.release()

    def wait(self) -> None:
        looks = 0
        while not self.is_finished and not self.running.acquire(timeout=LOOK_SECONDS):
            looks += 1
            if looks >= LOOKS_AT_A_SILENT_THREAD:
                self.run_unless_begun()

    def take_outcome(self) -> T:
        """Lets go of what the work holds, which the other thread might otherwise keep for a moment longer."""
        del self.work
        try:
            if self.error:
                raise self.error
            return self.result
        finally:
            self.error = None


def interruptibly(work: Callable[[c_int], T], *, writes: bool = False) -> T:
    """After Ctrl-C the work's flag is set. If it writes, it is waited for, unless there is a second Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return work(c_int(0))
    call = _Call(work)
    try:
        try:
            _thread.start_new_thread(call.run_unless_begun, ())
        except RuntimeError:
            # The process is at a limit, or is exiting.
            call.run_unless_begun()
        call.wait()
    except BaseException:
        call.stop.value = 1
        if not call.begun.acquire(blocking=False) and writes:
            call.wait()
        raise
    return call.take_outcome()
