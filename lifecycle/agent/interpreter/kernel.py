"""The process that runs a context's Python code, in the manner of a notebook."""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib
import inspect
import io
import linecache
import os
import random
import signal
import site
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from .. import frames
from ..frames import Message
from . import magics, results


class Kernel:
    def __init__(self, events_fd: int) -> None:
        self._events = open(events_fd, "wb")  # noqa: SIM115 - for the life of the process
        self._emitting = threading.Lock()
        self._pid = os.getpid()
        self._interruptible = False
        self._cells = 0
        self._loop: Any = None
        # Pickle looks for the user's classes in __main__.
        self._module = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(builtins).update(display=self.display, **{magics.RUNNER: magics.run})
        signal.signal(signal.SIGINT, self._interrupt)

    def emit(self, event: Message) -> None:
        for output in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                output.flush()
        line = frames.dump(event) + b"\n"
        with self._emitting:
            # An interrupt would leave half a line.
            interruptible, self._interruptible = self._interruptible, False
            self._events.write(line)
            self._events.flush()
            self._interruptible = interruptible

    def display(self, *values: object) -> None:
        for value in values:
            self.emit(results.describe(value, main=False))

    def execute(self, request: Message) -> None:
        if not self._cells:
            _reseed()
        self._cells += 1
        importlib.invalidate_caches()  # A command may have installed a package.
        try:
            try:
                os.environ.update(request["sandbox_env"])
                with _environment(request["env"]):
                    self._interruptible = True
                    self._run(request["code"])
            finally:
                self._interruptible = False
                if os.getpid() != self._pid:
                    os._exit(0)  # A child that the code forked must not answer for it.
        except BaseException as error:
            results.close_figures()
            self.emit(_describe_error(error))

    def _interrupt(self, number: int, frame: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def _run(self, code: str) -> None:
        name = f"<cell {self._cells}>"
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        tree = magics.parse(code, name)
        last = None
        if tree.body and isinstance(statement := tree.body[-1], ast.Expr) and not code.rstrip().endswith(";"):
            last = ast.Expression(statement.value)
            tree.body.pop()
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        steps = [compile(tree, name, "exec", flags, dont_inherit=True)]
        if last is not None:
            steps.append(compile(last, name, "eval", flags, dont_inherit=True))
        for step in steps:
            value = eval(step, vars(self._module))
            if step.co_flags & inspect.CO_COROUTINE:
                value = self._await(value)
        if value is not None:
            vars(builtins)["_"] = value
            self.emit(results.describe(value, main=True))
        results.show_figures(self.display, but=value)

    def _await(self, work: Any) -> object:
        self._loop = self._loop or importlib.import_module("asyncio").new_event_loop()
        task = self._loop.create_task(work)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()


def _reseed() -> None:
    """This process was seeded in the template, so every sandbox would draw the same numbers."""
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _describe_error(error: BaseException) -> Message:
    frame = error.__traceback__
    while frame is not None and not frame.tb_frame.f_code.co_filename.startswith("<cell "):
        frame = frame.tb_next
    try:
        value = str(error)
    except Exception:
        value = "(its message cannot be printed)"
    trace = "".join(traceback.format_exception(type(error), error, frame))
    return {"type": "error", "name": type(error).__name__, "value": value, "traceback": trace}


def _requests(fd: int) -> Iterator[Message]:
    pending = bytearray()
    while data := os.read(fd, 1 << 16):
        pending += data
        if data.endswith(b"\0"):
            yield frames.load(bytes(pending[:-1]))
            pending.clear()


def main(arguments: list[str]) -> None:
    requests_fd, events_fd = int(arguments[1]), int(arguments[2])
    for fd in (requests_fd, events_fd):
        os.set_inheritable(fd, False)
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(encoding="utf-8", errors="replace", line_buffering=True, write_through=False)
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    # Python leaves this out if it does not exist yet, and pip makes it at the first install.
    if site.getusersitepackages() not in sys.path:
        sys.path.append(site.getusersitepackages())
    kernel = Kernel(events_fd)
    results.capture_plots(kernel.display)
    if "preload" in arguments:
        results.preload()
    kernel.emit({"type": "done"})
    for request in _requests(requests_fd):
        kernel.execute(request)
        kernel.emit({"type": "done"})
