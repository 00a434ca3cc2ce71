"""A context is a kernel that keeps its state, running one piece of code at a time."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from ..frames import Message, dump
from . import languages
from .process import Emit, KernelProcess

_CHECK_CLIENT_S = 0.5
_INTERRUPT_AGAIN_S = 5.0  # The code may not have begun, or may have caught the last one.


class Context:
    def __init__(self, language: str, cwd: str, *, preload: bool) -> None:
        self.id = os.urandom(16).hex()
        self._language = language
        self._cwd = cwd
        self._turn = threading.Lock()
        self._kernel = KernelProcess(language, cwd, {}, preload=True) if preload else None
        self._preloaded_under = languages.start_conditions({}) if preload else None
        self._executions = 0
        self._removed = False

    def describe(self) -> Message:
        return {"id": self.id, "language": self._language, "cwd": self._cwd}

    def wait_until_ready(self) -> None:
        if self._kernel is not None:
            self._kernel.idle.wait()

    def stop(self, *, for_good: bool = False) -> None:
        """End the kernel, even in the middle of an execution. The next one starts another."""
        self._removed = for_good
        if self._kernel is not None:
            self._kernel.kill()

    def execute(
        self,
        code: str,
        env: dict[str, str],
        sandbox_env: dict[str, str],
        emit: Emit,
        left: Callable[[], bool],
    ) -> None:
        """Run code, and interrupt it if its client leaves, as at the SDK's timeout."""
        while not self._turn.acquire(timeout=_CHECK_CLIENT_S):
            if left():
                return
        try:
            if self._removed:
                raise ValueError(f"context {self.id} has been removed")
            if self._preloaded_under and self._preloaded_under != languages.start_conditions(sandbox_env):
                self.stop()
            self._preloaded_under = None
            if self._kernel is None or self._kernel.ended:
                self._kernel = KernelProcess(self._language, self._cwd, sandbox_env, preload=False)
                self._executions = 0
            self._run(self._kernel, code, env, sandbox_env, emit, left)
        finally:
            self._turn.release()

    def _run(
        self,
        kernel: KernelProcess,
        code: str,
        env: dict[str, str],
        sandbox_env: dict[str, str],
        emit: Emit,
        left: Callable[[], bool],
    ) -> None:
        # Only what has changed, or the code's own changes to its environment would be undone.
        news = dict(sandbox_env.items() - kernel.sandbox_env.items())
        request = languages.request(self._language, code, env, news)
        kernel.idle.wait()
        if not kernel.started:
            cause = kernel.last_words.strip().rpartition("\n")[2] or "it ended without a word"
            raise ValueError(f"a {self._language} context cannot start in this sandbox: {cause}")
        if left():
            return
        self._executions += 1
        emit(dump({"type": "number_of_executions", "execution_count": self._executions}))
        kernel.sandbox_env, kernel.emit = sandbox_env, emit
        kernel.submit(request)
        while not kernel.idle.wait(_INTERRUPT_AGAIN_S if kernel.emit is None else _CHECK_CLIENT_S):
            if left():
                kernel.emit = None
                kernel.interrupt()
        kernel.emit = None
