"""Signed requests to one bucket, in whichever region it turns out to be, and the meaning of its errors."""

import re
import threading
import time
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from snapstore.backends.aws_config import REGION, AwsConfig
from snapstore.backends.connection import Reply
from snapstore.backends.hedging import Hedging
from snapstore.backends.pool import HttpRequest, Pool
from snapstore.backends.signing import sign
from snapstore.errors import (
    Denied,
    InvalidInput,
    NoSpace,
    NoSuchBucket,
    NotFound,
    SnapstoreError,
    Unsupported,
)

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "InternalError", "SlowDown"}
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_FULL_CODES = {"QuotaExceeded", "XMinioStorageFull"}
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"}

_found_regions: dict[str, str] = {}
"""By the URL that the configuration gives a bucket, so that a process is redirected only once."""


class ErrorReply(Exception):
    """The server answered with an error."""

    def __init__(self, reply: Reply) -> None:
        self.status = reply.status
        self.code = _element(reply, "Code")
        message = _element(reply, "Message")[:200] or "no reason given"
        super().__init__(" ".join(f"answered {self.status} {self.code} ({message})".split()))

    def final_error(self, action: str, bucket: str, server: str) -> SnapstoreError | None:
        """The error to raise, or None if trying again may help."""
        status, code, failed = self.status, self.code, f"cannot {action}: {server} {self}"
        if code == "NoSuchKey":
            return NotFound(f"cannot {action}: it does not exist")
        if code == "NoSuchBucket":
            return NoSuchBucket(f"the bucket {bucket} does not exist at {server}")
        if code in _CREDENTIAL_CODES or status == 401:
            return Denied(f"the AWS credentials are wrong or have expired: {server} {self}")
        if code in _FULL_CODES or status == 507:
            return NoSpace(failed)
        if status == 403 or (code.startswith("KMS.") and "Throttling" not in code and status < 500):
            return Denied(f"access denied: {failed}")
        # AWS answers 409 while another conditional write to the same key is under way.
        if status in _PASSING_STATUSES or status == 409 or code in _PASSING_CODES or "Throttling" in code:
            return None
        if code in ("InvalidBucketName", "KeyTooLongError"):
            return InvalidInput(failed)
        # That includes a bare 404, as from a web server in the wrong place: it says nothing of the object.
        return Unsupported(failed)


class _Route:
    """Where the bucket is, and the connections to there."""

    def __init__(self, config: AwsConfig, bucket: str, region: str) -> None:
        self.url, self.region, self.service = config.endpoint(bucket, region)
        parts = urlsplit(self.url)
        try:
            usual_port = {"http": 80, "https": 443}[parts.scheme]
            name, port = parts.hostname or "", parts.port or usual_port
        except (KeyError, ValueError):
            raise InvalidInput(
                f"the AWS configuration cannot be used: {self.url} is no HTTP address"
            ) from None
        self.host = (f"[{name}]" if ":" in name else name) + ("" if port == usual_port else f":{port}")
        self.server = f"{parts.scheme}://{self.host}"
        self.path = parts.path
        proxied = None
        if config.may_use_proxy(self.server):
            from snapstore.backends.aws_sdk import ProxiedPool

            proxied = ProxiedPool.unless_exempt(self.server, config.ca_bundle)
        self.pool: Pool | ProxiedPool = proxied or Pool(
            name, port, secure=parts.scheme == "https", ca_bundle=config.ca_bundle
        )


class Client:
    def __init__(self, bucket: str) -> None:
        self.hedging = Hedging()
        self._bucket = bucket
        self._config = AwsConfig()
        self._lock = threading.Lock()
        self._routes = [_Route(self._config, bucket, self._config.region)]
        """The last one is in use. Requests may still be under way on the others."""
        if region := _found_regions.get(self._routes[0].url):
            self._move(region)

    @property
    def server(self) -> str:
        return self._routes[-1].server

    def request(
        self,
        method: str,
        key: str,
        *,
        timeout_s: float,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        limit: int = 1 << 16,
        hedge: bool = False,
    ) -> Reply:
        """Make one attempt. Raise `ErrorReply`, `Broken` or `Untrusted`, or a final error."""
        target = f"/{quote(key)}" if key else ""
        if query:
            target += "?" + "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        request = HttpRequest(method, target, dict(headers or ()), body, limit, timeout_s)
        route = self._routes[-1]
        reply = self._send(route, request, hedge)
        if reply.status >= 300 and (region := self._true_region(route, reply, timeout_s)):
            reply = self._send(self._move(region), request, hedge)
        if reply.status >= 300:
            raise ErrorReply(reply)
        return reply

    def close(self) -> None:
        for route in self._routes:
            route.pool.close()

    def _send(self, route: _Route, request: HttpRequest, hedge: bool) -> Reply:
        target = route.path + request.target
        target = target if target.startswith("/") else f"/{target}"
        keys = self._config.keys()
        if not ((text := keys.access_key + (keys.token or "")).isascii() and text.isprintable()):
            raise Denied(
                "the AWS access key or session token holds a line end, or other text that no key has"
            )
        headers = {**request.headers, "host": route.host}
        headers = sign(request.method, target, headers, keys, route.region, route.service, time.time())
        headers["user-agent"] = "snapstore"
        headers["accept-encoding"] = "identity"
        if request.method == "PUT":
            headers["content-length"] = str(len(request.body))
        return route.pool.exchange(
            request._replace(target=target, headers=headers), self.hedging if hedge else None
        )

    def _true_region(self, route: _Route, reply: Reply, timeout_s: float) -> str | None:
        """The bucket's region, if the answer says that it is not the one that we asked."""
        if reply.status not in (301, 302, 307) and _element(reply, "Code") not in _REGION_CODES:
            return None
        region = reply.headers.get("x-amz-bucket-region") or _element(reply, "Region")
        if not region:
            asked = self._send(route, HttpRequest("HEAD", "", {}, b"", 0, timeout_s), hedge=False)
            region = asked.headers.get("x-amz-bucket-region", "")
        return region if REGION.fullmatch(region) and region != route.region else None

    def _move(self, region: str) -> _Route:
        with self._lock:
            route = next((known for known in self._routes[1:] if known.region == region), None)
            route = route or _Route(self._config, self._bucket, region)
            self._routes = [*(known for known in self._routes if known is not route), route]
            _found_regions[self._routes[0].url] = region
            return route


def _element(reply: Reply, name: str) -> str:
    """An error may be cut short or not be XML, and a missing object must not cost a parser's import."""
    found = re.search(f"<{name}>([^<]*)</{name}>", reply.body.decode(errors="replace"))
    return found[1].strip() if found else ""
