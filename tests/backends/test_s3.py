"""The S3 backend against a real server, with a proxy that misbehaves."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore.backends.probe import probe
from snapstore.backends.s3 import S3Backend
from snapstore.errors import Conflict, Denied, InvalidInput, NoSuchBucket, Unavailable, Unsupported

pytestmark = pytest.mark.s3

DATA = random.Random(1).randbytes(100_000)


@pytest.fixture
def backend(s3_url, s3_proxy):
    backend = S3Backend(s3_url)
    backend.put("x", [DATA])
    s3_proxy.take()
    yield backend
    backend.close()


@pytest.fixture
def hasty(backend):
    return S3Backend(backend.location, patience_s=0)


def test_403_404_and_a_refused_connection_are_three_errors_and_none_is_absence(hasty, s3_proxy):
    s3_proxy.inject("403")
    with pytest.raises(Denied, match="access denied"):
        hasty.get("x", 0, 1)
    s3_proxy.inject("404")
    with pytest.raises(NoSuchBucket, match="bucket test does not exist"):
        hasty.get("x", 0, 1)
    s3_proxy.refuse()
    with pytest.raises(Unavailable, match="unreachable: Connection refused"):
        hasty.get("x", 0, 1)


def test_uploads_work_where_aws_chunked_and_trailers_are_rejected(backend, s3_proxy, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    s3_proxy.inject("reject-chunked", times=None)
    plain = boto3.Session().client("s3")
    with pytest.raises(plain.exceptions.ClientError, match="NotImplemented"):
        plain.put_object(Bucket="test", Key="never", Body=DATA)
    backend = S3Backend(backend.location)
    backend.put("large", [DATA] * 20)
    backend.swap("small", b"small", None)
    backend.delete("x")
    assert backend.get("large", 0, 1 << 30) == DATA * 20
    assert [listed.name for listed in backend.list("")] == ["large", "small"]


@pytest.mark.parametrize(
    ("skip", "times", "cause"),
    [
        (0, None, "ignores If-None-Match"),
        (3, 1, "ignores If-Match"),
        (4, 1, "accepts If-Match for an object that does not exist"),
        (5, None, "racing conditional writes"),
    ],
)
def test_the_probe_refuses_a_server_that_ignores_conditions(backend, s3_proxy, skip, times, cause):
    s3_proxy.inject("ignore-conditions", method="PUT", skip=skip, times=times)
    with pytest.raises(Unsupported, match=cause):
        probe(backend)
    assert list(backend.list("probe/")) == []


def test_the_probe_does_not_create_a_missing_bucket(s3_server, s3_url):
    with pytest.raises(NoSuchBucket):
        probe(S3Backend("s3://never-made/store"))
    assert "never-made" not in [bucket["Name"] for bucket in s3_server.client().list_buckets()["Buckets"]]


@pytest.mark.parametrize("fault", ["500", "503", "409", "reset", "lost-reply"])
def test_every_request_outlasts_a_passing_fault(backend, s3_proxy, fault):
    for call, expected in [
        (lambda: backend.put("y", [DATA]), None),
        (lambda: backend.get("y", 5, 50_000), DATA[5:50_005]),
        (lambda: backend.get_versioned("y", 1 << 20)[0], DATA),
        (lambda: backend.delete("x"), None),
        (lambda: list(backend.list("")), [("y", len(DATA))]),
    ]:
        s3_proxy.inject(fault)
        assert call() == expected
        assert s3_proxy.take().count == 2


def test_a_body_cut_short_is_fetched_again(backend, s3_proxy):
    for call, expected in [
        (lambda: backend.get("x", 0, 1 << 20), DATA),
        (lambda: backend.get_versioned("x", 1 << 20)[0], DATA),
        (lambda: backend.get_versioned("x", 90_000)[0], DATA[:90_000]),
        (lambda: list(backend.list("")), [("x", len(DATA))]),
    ]:
        s3_proxy.inject("short-body")
        assert call() == expected


@pytest.mark.slow
def test_a_stalled_read_is_tried_again(hasty, s3_proxy):
    s3_proxy.inject("stall")
    assert hasty.get("x", 0, 10) == DATA[:10]


@pytest.mark.parametrize("fault", ["503", "short-body", "reset"])
def test_retries_end(hasty, s3_proxy, fault):
    s3_proxy.inject(fault, times=None)
    with pytest.raises(Unavailable, match=r"cannot read s3://test/.*/x"):
        hasty.get("x", 0, 1000)
    assert s3_proxy.take().count == hasty.requests == 3


def test_a_swap_whose_reply_was_lost_learns_that_it_won(backend, s3_proxy):
    version = None
    for value in (b"created", b"replaced"):
        s3_proxy.inject("lost-reply", method="PUT")
        version = backend.swap("ref", value, version)
        assert [request.status for request in s3_proxy.take().requests] == [0, 412, 200]
        assert backend.get_versioned("ref", 100) == (value, version)
        s3_proxy.take()


def test_a_retried_swap_that_lost_is_a_conflict(backend, s3_proxy):
    s3_proxy.inject("lost-reply", method="PUT")
    with pytest.raises(Conflict):
        backend.swap("x", b"mine", None)
    assert backend.get("x", 0, 1 << 20) == DATA


def test_a_read_outlasts_an_outage(backend, s3_proxy):
    s3_proxy.refuse()
    before = backend.requests
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(backend.get, "x", 0, 10)
        while backend.requests < before + 3 and not reading.done():
            time.sleep(0.01)
        s3_proxy.heal()
        assert reading.result() == DATA[:10]


def test_a_write_is_one_request(backend, s3_proxy):
    backend.put("y", [DATA] * 30)
    traffic = s3_proxy.take()
    assert (traffic.count, traffic.sent_bytes) == (1, 30 * len(DATA))


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named(s3_url, monkeypatch, variable):
    monkeypatch.setenv(variable, "wrong")
    backend = S3Backend(s3_url)
    for call in (lambda: backend.get("x", 0, 1), lambda: backend.put("x", [DATA])):
        with pytest.raises(Denied, match="credentials are wrong"):
            call()
    assert backend.requests == 2


def test_missing_credentials_are_named(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Denied, match="no AWS credentials"):
        S3Backend(s3_url).get("x", 0, 1)


def test_a_profile_gives_credentials_and_endpoint(backend, s3_server, s3_proxy, monkeypatch, tmp_path):
    config = tmp_path / "config"
    config.write_text(
        "[profile mine]\naws_access_key_id = test\naws_secret_access_key = testsecret\n"
        f"endpoint_url = {s3_server.endpoint}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    by_profile = S3Backend(backend.location)
    assert by_profile._client.server == s3_server.endpoint
    assert by_profile.get("x", 0, 10) == DATA[:10]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("AWS_PROFILE", "absent"), ("AWS_ENDPOINT_URL", "no scheme"), ("SNAPSTORE_S3_PATIENCE", "soon")],
)
def test_bad_configuration_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidInput, match=value):
        S3Backend("s3://test/x")


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3:///x",
        "s3://host:9000/b",
        "s3://b/../x",
        "s3://b/a//b",
        "s3://b/a\n",
        "s3://b/" + "x" * 600,
    ],
)
def test_bad_locations_are_refused(url):
    with pytest.raises(InvalidInput):
        S3Backend(url)


@pytest.mark.parametrize("prefix", ["with space/in it", "größe/日本", "a+b%20c?d#e&f"])
def test_a_prefix_is_plain_text_with_or_without_a_slash(s3_server, s3_url, prefix):
    bare, slashed = S3Backend(f"{s3_url}/{prefix}"), S3Backend(f"{s3_url}/{prefix}/")
    bare.swap("refs/x", b"data", None)
    assert bare.location == slashed.location
    assert slashed.get("refs/x", 0, 10) == b"data"
    assert list(slashed.list("")) == [("refs/x", 4)]
    assert s3_server.objects(s3_url) == {f"{prefix}/refs/x": 4}
