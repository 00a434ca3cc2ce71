"""Guests set the pace of these store calls, so they do not share the threads that serve the API."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_THREADS = ThreadPoolExecutor(16, thread_name_prefix="egress")


def in_thread(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> asyncio.Future[_T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, partial(function, *args, **kwargs))
