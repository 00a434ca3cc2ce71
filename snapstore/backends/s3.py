"""A store under a prefix of an S3 bucket. Each server's quirk is handled here, beside its reason."""

import base64
import hashlib
import itertools
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from snapstore.backends import s3_client
from snapstore.backends.protocol import Bytes, Listed
from snapstore.errors import Conflict, InvalidInput, NotFound, Unavailable, Unsupported

T = TypeVar("T")

PATIENCE_S = 30.0
FIRST_CONTACT_PATIENCE_S = 1.5
"""An endpoint that has never answered is more likely mistyped than down."""
MIN_ATTEMPTS = 3
FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 1.0
LARGE_UPLOAD_BYTES = 1 << 20
MAX_PREFIX_BYTES = 512


class S3Backend:
    remote = True

    def __init__(self, url: str, *, patience_s: float | None = None) -> None:
        self._bucket, self._prefix = parse_url(url)
        self.location = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self.requests = 0
        self._patience_s = _configured_patience() if patience_s is None else patience_s
        self._timeout_s = min(max(self._patience_s / MIN_ATTEMPTS, 3.0), 20.0)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._answered = False
        self._session = s3_client.open_session()
        self._client = s3_client.connect(self._session, self._timeout_s)
        self._upload_client: Any = None

    def get(self, name: str, offset: int, length: int) -> bytes:
        def request() -> bytes:
            span = f"bytes={offset}-{offset + max(length, 1) - 1}"
            try:
                reply = self._get_object(name, Range=span)
            except s3_client.ClientError as error:
                if s3_client.status_of(error) == 416:
                    return b""
                raise
            # Servers may answer for the whole object where the range covers it, or it is empty.
            whole = "ContentRange" not in reply and (offset == 0 or reply.get("ContentLength") == 0)
            if not whole and not reply.get("ContentRange", "").startswith(f"bytes {offset}-"):
                reply["Body"].close()
                raise Unsupported(f"the server of {self.location} does not honour ranged reads")
            return _read_body(reply, max(length, 1))[:length]

        return self._retry("read", name, request)

    def get_versioned(self, name: str, limit: int) -> tuple[bytes, str]:
        def request() -> tuple[bytes, str]:
            reply = self._get_object(name)
            return _read_body(reply, limit), self._version(reply)

        return self._retry("read", name, request)

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        self._retry("write", name, self._put_request(name, b"".join(parts)))

    def swap(self, name: str, data: bytes, expected: str | None) -> str:
        condition = {"IfNoneMatch": "*"} if expected is None else {"IfMatch": expected}
        put = self._put_request(name, data, **condition)
        attempts = 0

        def request() -> str | None:
            nonlocal attempts
            attempts += 1
            try:
                return self._version(put())
            except s3_client.ClientError as error:
                # AWS answers If-Match on a missing key with 404, other servers with 412.
                if s3_client.status_of(error) == 412 or s3_client.code_of(error) == "NoSuchKey":
                    return None
                raise

        version = self._retry("write", name, request)
        if version is None and attempts > 1:
            version = self._version_holding(name, data)
        if version is None:
            cause = "exists" if expected is None else "was changed by another writer"
            raise Conflict(f"{self.location}/{name} {cause}")
        return version

    def list(self, prefix: str) -> Iterator[Listed]:
        query = {"Bucket": self._bucket, "Prefix": self._prefix + prefix}
        while True:
            page = self._retry("list", prefix, lambda: self._client.list_objects_v2(**query))
            # Consoles make empty objects that end in a slash to stand for folders.
            yield from sorted(
                Listed(entry["Key"][len(self._prefix) :], entry["Size"])
                for entry in page.get("Contents", ())
                if not entry["Key"].endswith("/")
            )
            token = page.get("NextContinuationToken")
            if page.get("IsTruncated") is False:
                return
            # Taking a part of a listing for the whole would let gc delete what is alive.
            if not token or token == query.get("ContinuationToken"):
                raise Unsupported(f"the server of {self.location} does not answer ListObjectsV2 as S3 does")
            query["ContinuationToken"] = token

    def delete(self, name: str) -> None:
        def request() -> None:
            try:
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)
            except s3_client.ClientError as error:
                if s3_client.code_of(error) != "NoSuchKey":
                    raise

        self._retry("delete", name, request)

    def close(self) -> None:
        self._closed.set()
        for client in (self._client, self._upload_client):
            if client is not None:
                client.close()

    def _get_object(self, name: str, **options: str) -> Any:
        reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name, **options)
        if reply.get("ETag") == '""' and reply.get("ContentLength") == 0:
            # SeaweedFS answers so for a name that is only the folder of other objects.
            reply["Body"].close()
            raise NotFound(f"{self.location}/{name} does not exist")
        return reply

    def _put_request(self, name: str, body: bytes, **condition: str) -> Callable[[], Any]:
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        client = self._client if len(body) < LARGE_UPLOAD_BYTES else self._uploader()
        key = self._prefix + name
        return lambda: client.put_object(
            Bucket=self._bucket, Key=key, Body=body, ContentMD5=digest, **condition
        )

    def _uploader(self) -> Any:
        """On a slow uplink the answer comes long after the socket took the last byte, so wait longer."""
        with self._lock:
            if self._upload_client is None:
                self._upload_client = s3_client.connect(self._session, 6 * self._timeout_s)
            return self._upload_client

    def _version(self, reply: Any) -> str:
        if not reply.get("ETag"):
            raise Unsupported(f"the server of {self.location} gives no ETag, which conditional writes need")
        return str(reply["ETag"])

    def _version_holding(self, name: str, data: bytes) -> str | None:
        """A retry also fails its condition if our own earlier attempt landed and its reply was lost."""
        try:
            found, version = self.get_versioned(name, len(data) + 1)
        except NotFound:
            return None
        return version if found == data else None

    def _retry(self, verb: str, name: str, request: Callable[[], T]) -> T:
        """Retry here and not in boto3, which cannot retry a body cut short and hides lost replies."""
        started = time.monotonic()
        backoff_s = FIRST_BACKOFF_S
        for attempt in itertools.count(1):
            with self._lock:
                self.requests += 1
            try:
                result = request()
            except s3_client.FAILURES as error:
                self._answered |= isinstance(error, s3_client.ClientError)
                action = f"{verb} {self.location}/{name}"
                endpoint = self._client.meta.endpoint_url
                if final := s3_client.final_error(error, action, self._bucket, endpoint):
                    raise final from error
                elapsed_s = time.monotonic() - started
                if not self._answered and isinstance(error, s3_client.UNREACHED):
                    spent = elapsed_s >= min(FIRST_CONTACT_PATIENCE_S, self._patience_s)
                else:
                    spent = elapsed_s >= self._patience_s and attempt >= MIN_ATTEMPTS
                if spent or self._closed.wait(random.uniform(backoff_s / 2, backoff_s)):
                    cause = s3_client.describe(error, endpoint)
                    raise Unavailable(f"cannot {action}: {cause} (tried for {elapsed_s:.0f} s)") from error
                backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
            else:
                break
        self._answered = True
        return result


def parse_url(url: str) -> tuple[str, str]:
    """Split into the bucket and a prefix that is empty or ends in a slash, so `a` never matches `ab`."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}", bucket):
        raise InvalidInput(
            f"{url!r} names no bucket: write s3://BUCKET/PREFIX, and give the server in AWS_ENDPOINT_URL"
        )
    prefix = prefix.strip("/")
    if not prefix:
        return bucket, ""
    if {"", ".", ".."} & set(prefix.split("/")) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", prefix):
        raise InvalidInput(
            f"the prefix of {url!r} has an empty, '.' or '..' part, or is not plain UTF-8 text"
        )
    if len(prefix.encode()) > MAX_PREFIX_BYTES:
        raise InvalidInput(f"a store's prefix may be at most {MAX_PREFIX_BYTES} bytes long")
    return bucket, prefix + "/"


def _read_body(reply: Any, limit: int) -> bytes:
    body, size = reply["Body"], reply.get("ContentLength")
    if size is not None and size <= limit:
        return bytes(body.read())  # Reading to the end checks the length and frees the connection.
    try:
        data = b""
        while len(data) < limit and (block := body.read(limit - len(data))):
            data += block
        return data
    finally:
        body.close()


def _configured_patience() -> float:
    text = os.environ.get("SNAPSTORE_S3_PATIENCE") or PATIENCE_S
    try:
        patience_s = float(text)
    except ValueError:
        patience_s = math.nan
    if not 0 <= patience_s < math.inf:
        raise InvalidInput(f"SNAPSTORE_S3_PATIENCE must be a number of seconds, not {text!r}")
    return patience_s
