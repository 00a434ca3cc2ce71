"""Finding the service, sending it requests, and turning its refusals into `ApiError`."""

import contextlib
import functools
import json
import logging
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, Self
from urllib.parse import quote

import httpx

DEFAULT_URL = "http://127.0.0.1:8990"


class ApiError(Exception):
    """The service refused or failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def segment(text: str) -> str:
    """`text` as one part of a URL's path, even if it is `..`."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")


def sandbox_path(sandbox_id: str, rest: str = "") -> str:
    return f"/sandboxes/{segment(sandbox_id)}{rest}"


class Transport:
    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        timeout_s: float = 300,
        *,
        on_notice: Callable[[str], object] | None = None,
        team: str | None = None,
    ) -> None:
        """By default from SNAPBOX_URL and SNAPBOX_API_KEY, or else the SDK's E2B_API_URL and E2B_API_KEY.

        `on_notice` gets what the service warns of beside a success, such as lost work; or it is logged.
        With the operator's key, `team` is the team to act in.
        """

        def variable(name: str) -> str:
            # A file of settings that was saved on Windows leaves a carriage return on each value.
            return os.environ.get(name, "").strip()

        self._on_notice = on_notice or functools.partial(logging.getLogger(__package__).warning, "%s")
        self.url = (url or variable("SNAPBOX_URL") or variable("E2B_API_URL") or DEFAULT_URL).rstrip("/")
        # A key meant for E2B's cloud goes only to the address that it was set beside.
        beside = variable("E2B_API_URL").rstrip("/") == self.url
        key = (key or variable("SNAPBOX_API_KEY") or (variable("E2B_API_KEY") if beside else "")).strip()
        if not key or not (key.isascii() and key.isprintable()):
            raise ApiError(401, "no usable key: set SNAPBOX_API_KEY to the one that `snapbox serve` has")
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"X-API-Key": key} | ({} if team is None else {"Snapbox-Team": segment(team)}),
                timeout=timeout_s,
                # Loading the trusted certificates is slow, and plain HTTP needs none.
                verify=not self.url.startswith("http:"),
            )
        except httpx.InvalidURL as error:
            raise ApiError(0, f"{self.url!r} is not a URL: {error}") from None

    @classmethod
    def from_args(cls, args: Namespace) -> Self:
        on_notice, team = getattr(args, "on_notice", None), getattr(args, "team", None)
        return cls(args.url, args.key, on_notice=on_notice, team=team)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Any route, with httpx's options. Yields only a successful answer."""
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    reply.read()
                    try:
                        message = str(reply.json()["message"])
                    except (ValueError, KeyError, TypeError):
                        message = f"{self.url} answered {reply.status_code}: {reply.text[:200]}"
                    raise ApiError(reply.status_code, message)
                for notice in reply.headers.get_list("Snapbox-Notice"):
                    self._on_notice(notice)
                yield reply
        except httpx.ConnectError as error:
            raise ApiError(0, f"cannot reach {self.url} ({error}); is `snapbox serve` running?") from None
        except httpx.HTTPError as error:
            raise ApiError(0, f"no answer from {self.url}: {str(error) or type(error).__name__}") from None
        except UnicodeEncodeError:
            raise ApiError(400, "the request holds text that is not valid Unicode") from None

    def request(self, method: str, path: str, json: Any = None, params: Any = None) -> Any:
        """Any route that speaks JSON."""
        with self.stream(method, path, json=json, params=params) as reply:
            return self._parse(reply)

    @contextlib.contextmanager
    def _lines(self, path: str, body: object) -> Iterator[Iterator[dict[str, Any]]]:
        """For a route that answers in lines of JSON. The caller stops at the one that it knows to be last."""

        def lines(chunks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
            # httpx's own `iter_lines` also splits at characters that JSON leaves unescaped, such as U+2028.
            waiting = b""
            for chunk in chunks:
                *whole, waiting = (waiting + chunk).split(b"\n")
                for line in filter(None, map(json.loads, whole)):
                    if "error" in line:
                        raise ApiError(line["error"]["code"], line["error"]["message"])
                    yield line
            raise ApiError(0, f"{self.url} ended its answer early")

        with self.stream("POST", path, json=body, timeout=None) as reply:
            yield lines(chunks := reply.iter_bytes())
            for _ in chunks:  # Only an answer that was read to its end leaves its connection for the next.
                pass

    def _parse(self, reply: httpx.Response) -> Any:
        try:
            return reply.json() if reply.read() else None
        except ValueError:
            raise ApiError(0, f"{self.url} does not answer as snapbox does") from None
