"""Guests set the pace of these store calls, so they do not share the threads that serve the API."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from snapstore.threads import ThreadPool

_P = ParamSpec("_P")
_T = TypeVar("_T")
_THREADS = ThreadPool(16, "egress")


def in_thread(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> asyncio.Future[_T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, partial(function, *args, **kwargs))
