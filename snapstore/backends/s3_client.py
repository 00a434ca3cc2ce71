"""boto3, set up for many small requests to any S3 server, and the meaning of its errors."""

import contextlib
import functools
import gc
import http.client
from collections.abc import Iterator
from typing import Any

from snapstore.errors import (
    Denied,
    InvalidInput,
    NoSpace,
    NoSuchBucket,
    NotFound,
    SnapstoreError,
    Unavailable,
    Unsupported,
)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading boto3 makes many objects and no garbage; tracing them again and again slows every start."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


with _collector_paused():
    import boto3
    import botocore.session
    import urllib3
    from botocore import exceptions, handlers, loaders, parsers
    from botocore.config import Config

POOL_SIZE = 64
CONNECT_TIMEOUT_S = 4

ClientError = exceptions.ClientError
UNREACHED = (
    exceptions.EndpointConnectionError,
    exceptions.ConnectTimeoutError,
    exceptions.ProxyConnectionError,
)
_BROKEN_EXCHANGE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
)
FAILURES = (ClientError, exceptions.BotoCoreError, *_BROKEN_EXCHANGE)

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "InternalError", "SlowDown"}
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_FULL_CODES = {"QuotaExceeded", "XMinioStorageFull"}


def open_session() -> Any:
    """Read the usual AWS configuration afresh: variables, profiles and roles."""
    with _configuration_errors(), _collector_paused():
        core = botocore.session.get_session()
        loader = _shared_loader(core.get_config_variable("data_path"))
        core.register_component("data_loader", loader)
        # No time in any answer is used, and parsing them is most of the cost of a listing.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        session = boto3.Session(botocore_session=core)
        loader.search_paths[:] = dict.fromkeys(loader.search_paths)  # Each session appends the same folder.
        return session


def connect(session: Any, timeout_s: float) -> Any:
    config = Config(
        max_pool_connections=POOL_SIZE,
        connect_timeout=CONNECT_TIMEOUT_S,
        read_timeout=timeout_s,
        retries={"total_max_attempts": 1},
        tcp_keepalive=True,
        parameter_validation=False,
        # By default bodies go as aws-chunked with a checksum trailer, which many servers reject.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # Every upload carries a signed Content-MD5, so a second digest of it buys nothing.
        s3={"payload_signing_enabled": False},
        user_agent_extra="snapstore",
    )
    with _configuration_errors(), _collector_paused():
        client = session.client("s3", config=config)
    # Waiting for "100 Continue" would add a round trip to every write.
    client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
    return client


def status_of(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def code_of(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def final_error(error: Exception, action: str, bucket: str, endpoint: str) -> SnapstoreError | None:
    """The error to raise for a failed request, or None if trying again may help."""
    failed = f"cannot {action}: {describe(error, endpoint)}"
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Unavailable(f"{failed}; AWS_CA_BUNDLE names the certificates to trust")
    if isinstance(error, _BROKEN_EXCHANGE):
        return None
    if isinstance(error, exceptions.NoCredentialsError):
        return Denied(
            "no AWS credentials found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
    if not isinstance(error, ClientError):
        about_credentials = any(word in type(error).__name__ for word in ("Credential", "Token", "SSO"))
        return Denied(failed) if about_credentials else InvalidInput(failed)

    status, code = status_of(error), code_of(error)
    if code == "NoSuchKey":
        return NotFound(f"cannot {action}: it does not exist")
    if code == "NoSuchBucket":
        return NoSuchBucket(f"the bucket {bucket} does not exist at {endpoint}")
    if code in _CREDENTIAL_CODES or status == 401:
        return Denied(f"the AWS credentials are wrong or have expired: {describe(error, endpoint)}")
    if code in _FULL_CODES or status == 507:
        return NoSpace(failed)
    if status == 403:
        return Denied(f"access denied: {failed}")
    # AWS answers 409 while another conditional write to the same key is under way.
    if status in _PASSING_STATUSES or status == 409 or code in _PASSING_CODES:
        return None
    if code in ("InvalidBucketName", "KeyTooLongError"):
        return InvalidInput(failed)
    # That includes a bare 404, as from a web server in the wrong place: it says nothing of the object.
    return Unsupported(failed)


def describe(error: Any, endpoint: str) -> str:
    if isinstance(error, ClientError):
        message = str(error.response.get("Error", {}).get("Message") or "no reason given")
        code = "" if code_of(error).isdigit() else code_of(error)
        return " ".join(f"{endpoint} answered {status_of(error)} {code} ({message[:200]})".split())
    if isinstance(error, UNREACHED):
        cause = error.kwargs.get("error")
        while getattr(cause, "__cause__", None):
            cause = cause.__cause__
        return f"{endpoint} is unreachable: {getattr(cause, 'strerror', None) or 'no connection was made'}"
    if isinstance(error, exceptions.ReadTimeoutError):
        return f"{endpoint} did not answer in time"
    if isinstance(error, exceptions.ConnectionClosedError):
        return f"{endpoint} closed the connection"
    return " ".join(str(error).split())[:300]


@functools.cache
def _shared_loader(data_path: str | None) -> Any:
    """A loader keeps the service's description, whose parsing is most of the cost of a client."""
    return loaders.create_loader(data_path)


@contextlib.contextmanager
def _configuration_errors() -> Iterator[None]:
    try:
        yield
    except (exceptions.PartialCredentialsError, exceptions.CredentialRetrievalError) as error:
        raise Denied(f"the AWS credentials cannot be used: {error}") from error
    except (exceptions.BotoCoreError, ValueError, OSError) as error:
        raise InvalidInput(f"the AWS configuration cannot be used: {error}") from error
