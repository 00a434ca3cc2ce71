"""Connections, hedges, TLS, proxies and redirects, against a scripted server."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from snapstore.backends import hedging, pool, s3, s3_client
from snapstore.backends.s3 import S3Backend
from snapstore.errors import Denied, InvalidInput, Unavailable, Unsupported
from tests.backends.scripted import Scripted, make_certificate, reply

DATA = random.Random(1).randbytes(1_500_000)
LEASE = f"pins/{'0' * 32}.lease-0123456789abcdef"


@pytest.fixture
def serve(monkeypatch):
    """Start a server, and return it with a backend on it."""
    monkeypatch.setattr(s3, "FIRST_BACKOFF_S", 0.001)
    monkeypatch.setattr(s3_client, "_found_regions", {})
    with ExitStack() as stack:

        def start(answer, certificate=None, *, hedge=False):
            server = stack.enter_context(Scripted(answer, certificate))
            monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
            monkeypatch.setenv("SNAPSTORE_S3_HEDGE", str(int(hedge)))
            return server, stack.enter_context(closing(S3Backend("s3://bucket/store", patience_s=0)))

        yield start


@pytest.fixture(params=["http", "https"])
def certificate(request, tmp_path, monkeypatch):
    if request.param == "https":
        monkeypatch.setenv("AWS_CA_BUNDLE", str(make_certificate(tmp_path / "tls.pem")))
        return tmp_path / "tls.pem"


def read(backend, limit=1 << 30):
    return backend.get_versioned("x", limit)[0]


def test_bodies_of_any_size_share_one_connection(serve, certificate):
    sizes = [0, 1, 16_000, 16_384, 16_385, 32_768, 40_000, len(DATA), 5]
    stored = []

    def answer(request):
        stored.append(request.body())
        return reply(DATA[: sizes[request.number]])

    server, backend = serve(answer, certificate)
    for size in sizes[:-1]:
        assert read(backend) == DATA[:size]
    backend.put("x", [DATA])
    assert stored[-1] == DATA and len(server.connections) == 1


CHUNKED = b"HTTP/1.1 200 OK\r\nETag: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNKED += b"3;x=y\r\nabc\r\n2\r\nde\r\n0\r\nA: b\r\n\r\n"


@pytest.mark.parametrize(
    "answer",
    [CHUNKED, b"HTTP/1.1 100 Continue\r\n\r\n" + reply(b"abcde"), b"HTTP/1.0 200 OK\nETag: 1\n\nabcde"],
)
def test_every_framing_is_read_and_cut_to_the_limit(serve, answer):
    _, backend = serve(lambda request: (b"1.0" in answer and request.then_close()) or answer)
    assert [read(backend, limit) for limit in (9, 5, 4, 3, 2, 9)] == [
        b"abcde"[:n] for n in (5, 5, 4, 3, 2, 5)
    ]
    assert backend.requests == 6


def test_an_answer_cut_anywhere_is_an_error_and_never_a_shorter_object(serve):
    ranged = b"HTTP/1.0 206 OK\r\nContent-Range: bytes 0-4/5\r\n\r\nabcde"
    cut = [whole[:end] for whole in (CHUNKED, reply(b"abcde"), ranged) for end in range(0, len(whole), 3)]
    malformed = [b"SSH-2.0\r\n", reply(content_length=-1), CHUNKED.replace(b"2\r", b"z\r"), b"x" * 99_999]
    _, backend = serve(lambda request: request.then_close() or answer)
    for answer in cut + malformed:  # noqa: B007 - the server reads it
        with pytest.raises(Unavailable):
            backend.get("x", 0, 9)


def test_a_silent_server_times_out(serve, certificate):
    def answer(request):
        request.handler.wfile.write([b"", reply(DATA)[:50_000]][request.number % 2])
        server.ended.wait()

    server, backend = serve(answer, certificate)
    backend._timeout_s = 0.05
    with pytest.raises(Unavailable, match="did not answer in time"):
        read(backend)


def test_a_burst_reuses_its_connections_and_an_idle_pool_closes_them(serve, monkeypatch):
    together = threading.Barrier(32)
    server, backend = serve(lambda _: (together.wait(60), reply(b"x"))[1])
    backend._timeout_s = 60
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(read, [backend] * 64)) == [b"x"] * 64
    assert len(server.connections) == 32
    monkeypatch.setattr(pool, "IDLE_S", 0.02)
    server, backend = serve(lambda _: reply(b"x"))
    read(backend)
    assert server.connections[0].wait(60)


def test_a_connection_that_the_server_closed_while_idle_costs_no_attempt(serve, monkeypatch):
    monkeypatch.setattr(pool, "_SURELY_OPEN_S", 0)
    server, backend = serve(lambda _: reply(b"x"))
    read(backend)
    server.requests[0].handler.connection.shutdown(socket.SHUT_RDWR)
    assert read(backend) == b"x" and backend.requests == 2


def test_closing_fails_a_request_that_waits(serve):
    arrived = threading.Event()
    server, backend = serve(lambda _: arrived.set() or server.ended.wait())
    backend._timeout_s = 3600
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read, backend)
        arrived.wait(60)
        backend.close()
        assert isinstance(reading.exception(60), Unavailable)


@pytest.mark.parametrize("stalls", [1, 2])
def test_a_first_read_is_hedged_and_so_is_a_hedge(serve, certificate, stalls):
    server, backend = serve(
        lambda request: server.ended.wait() if request.number < stalls else reply(DATA),
        certificate,
        hedge=True,
    )
    backend._timeout_s = 3600
    assert read(backend) == DATA
    assert backend.requests == 1 + backend._client.hedging.sent > stalls


def test_only_a_lease_is_written_twice(serve):
    def answer(request):
        request.body()
        first = not any(
            (seen.method, seen.path) == (request.method, request.path)
            for seen in server.requests[: request.number]
        )
        if first:
            server.ended.wait(None if request.path.endswith(LEASE) else 0.15)
        return reply()

    server, backend = serve(answer, hedge=True)
    backend._timeout_s = 3600
    backend.put(f"pins/{'0' * 32}.holder", [b"x"])
    backend.swap("branches/a.lease-b", b"x", None)
    backend.delete("pending/x")
    assert backend.requests == 3
    backend.put(LEASE, [b"x"])
    backend.delete(LEASE)
    assert backend.requests >= 7


def test_the_delay_follows_the_server_and_hedges_are_bounded():
    policy = hedging.Hedging()
    for wait_s in [0.1] * 19 + [1.0]:
        policy.record("GET", wait_s)
    assert policy.delay_s("GET") == policy.delay_s("PUT") == 0.2
    for _ in range(1000):
        policy.record("GET", 0.001)
        while policy.allow():
            pass
    assert policy.delay_s("GET") == hedging.LEAST_DELAY_S
    assert 1000 * hedging.SHARE <= policy.sent <= 1000 * hedging.SHARE + hedging.BURST


def test_a_certificate_is_checked_for_its_authority_and_its_name(serve, tmp_path, monkeypatch):
    server, backend = serve(lambda _: reply(b"x"), make_certificate(tmp_path / "tls.pem"))
    with pytest.raises(Unavailable, match=r"does not verify .* AWS_CA_BUNDLE"):
        read(backend)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "tls.pem"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.replace("127.0.0.1", "localhost"))
    with pytest.raises(Unavailable, match="mismatch"):
        read(S3Backend("s3://bucket"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "absent"))
    with pytest.raises(InvalidInput, match="absent"):
        S3Backend("s3://bucket")
    assert not server.requests


def test_a_proxy_is_used_unless_the_host_is_exempt(serve, monkeypatch):
    with Scripted(lambda request: reply(request.body() or DATA)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))
        monkeypatch.setenv("no_proxy", "example.test")
        server, backend = serve(lambda _: reply(b"direct"))
        backend.put("x", [b"sent"])
        assert (read(backend), read(backend, 10), read(backend)) == (DATA, DATA[:10], DATA)
        assert proxy.requests[0].path == f"{server.url}/bucket/store/x" and len(proxy.connections) == 2
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"
        for exempt in ("a, 127.0.0.1", "*"):
            monkeypatch.setenv("no_proxy", exempt)
            assert read(S3Backend("s3://bucket")) == b"direct"


def error(status, code, more="", **headers):
    return reply(f"<Error><Code>{code}</Code>{more}</Error>".encode(), status, **headers)


@pytest.mark.parametrize(
    "redirect",
    [
        error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1"),
        error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
        error(400, "IllegalLocationConstraintException"),
    ],
)
def test_the_region_is_found_once_and_before_any_large_body(serve, redirect):
    wrong, uploaded = [], []

    def answer(request):
        if "/eu-west-1/s3/" in request.headers["authorization"]:
            if request.method == "PUT":
                uploaded.append(request.body() == DATA)
            return reply(b"x")
        if request.method == "HEAD":
            return reply(status=301, x_amz_bucket_region="eu-west-1")
        wrong.append(request.method)
        request.then_close()
        return redirect.replace(b"\r\n", b"\r\nconnection: close\r\n", 1)

    _, backend = serve(answer)
    backend.put("x", [DATA])
    S3Backend("s3://bucket/another").put("x", [DATA])
    assert read(backend) == b"x" and wrong == ["GET"] and uploaded == [True, True]


def test_a_refusal_in_the_middle_of_an_upload_is_reported(serve):
    _, backend = serve(lambda request: request.then_close() or error(403, "AccessDenied"))
    with pytest.raises(Denied):
        backend.put("x", [DATA] * 10)


def test_a_disabled_kms_key_and_a_directory_bucket_are_named(serve):
    _, backend = serve(lambda _: error(400, "KMS.DisabledException"))
    with pytest.raises(Denied, match=r"KMS\.Disabled"):
        read(backend)
    with pytest.raises(Unsupported, match="S3 Express"):
        S3Backend("s3://fast--use1-az4--x-s3/store")
