"""The secret routes, on both credential stores. AWS Secrets Manager is moto's server on loopback."""

from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from moto.server import ThreadedMotoServer

from lifecycle.egress import secrets, threads
from tests.gateway.rig import injecting

RULES = injecting("api.test", "${e2b.secrets.token}")


@pytest.fixture
def aws(world, monkeypatch):
    # A thread stays in the namespace where it began, and earlier tests have begun some outside the node's.
    monkeypatch.setattr(threads, "_THREADS", pool := ThreadPoolExecutor(4))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    world.node.call(server.start)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("SNAPBOX_SECRET_STORE", "aws")
    client = boto3.Session().client("secretsmanager")

    def call(method, **arguments):
        return world.node.call(getattr(client, method), **arguments)

    yield call
    for left in call("list_secrets")["SecretList"]:
        call("delete_secret", SecretId=left["ARN"], ForceDeleteWithoutRecovery=True)
    server.stop()
    pool.shutdown(wait=False)


@pytest.mark.parametrize("vault", ["records", pytest.param("aws", marks=pytest.mark.slow)])
def test_a_secrets_life(vault, request, make_rig, world, monkeypatch):
    monkeypatch.setattr(secrets, "CACHE_S", 0)
    if vault == "aws":
        request.getfixturevalue("aws")
    rig, other = make_rig(), make_rig()
    client = other.client(rules=RULES)
    made = rig.secret("TOKEN", "first-value", metadata={"team": "a"})
    assert (made["name"], made["currentVersion"], made["placeholder"]) == ("token", 1, "${e2b.secrets.token}")
    assert rig.api("POST", "/secrets", json={"name": "token", "value": "rival"}).status_code == 409
    client.https("api.test")

    updated = rig.api("POST", f"/secrets/{made['secretID']}", json={"value": "second-value"}).json()
    assert (updated["currentVersion"], updated["metadata"]) == (2, {"team": "a"})
    client.https("api.test")
    assert [seen.headers["Authorization"] for seen in world.requests] == ["first-value", "second-value"]
    assert "-value" not in f"{made}{updated}{other.api('GET', '/secrets').text}"

    assert rig.api("DELETE", "/secrets/token").status_code == 204
    assert rig.api("DELETE", "/secrets/token").status_code == 404
    assert client.https("api.test").status == 502
    rig.secret("token", "again")
    assert rig.api("GET", f"/secrets/{made['secretID']}").status_code == 404


@pytest.mark.slow
def test_values_live_in_aws_and_follow_changes_made_there(aws, make_rig, world, monkeypatch):
    monkeypatch.setattr(secrets, "CACHE_S", 0)
    rig = make_rig()
    client = rig.client(rules=RULES)
    rig.secret("token", "first-value")
    (entry,) = aws("list_secrets")["SecretList"]
    assert aws("get_secret_value", SecretId=entry["ARN"])["SecretString"] == "first-value"

    aws("put_secret_value", SecretId=entry["ARN"], SecretString="rotated")
    client.https("api.test")
    aws("put_secret_value", SecretId=entry["ARN"], SecretString="x\r\nX-Added: 1")
    assert b"holds a line break" in client.https("api.test").body
    assert [seen.headers["Authorization"] for seen in world.requests] == ["rotated"]
    assert rig.api("GET", "/audit").json()[-1]["event"] == "rotate"
    rig.api("DELETE", "/secrets/token")
    assert aws("list_secrets")["SecretList"] == []


@pytest.mark.slow
def test_an_unreachable_aws_is_not_read_as_a_missing_secret(aws, make_rig, monkeypatch):
    make_rig().secret("token", "value")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert b"credential store does not answer" in make_rig().client(rules=RULES).https("api.test").body


def test_pages(rig):
    for number in range(5):
        rig.secret(f"s{number}", "value")
    names, params = [], {"limit": 2}
    while params.get("nextToken", "first"):
        page = rig.api("GET", "/secrets", params=params)
        names += [secret["name"] for secret in page.json()]
        params["nextToken"] = page.headers.get("X-Next-Token")
    assert sorted(names) == [f"s{number}" for number in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"name": ""},
        {"name": "a/b"},
        {"name": "sec_1"},
        {"name": "v2.a"},
        {"name": "a" * 129},
        {"value": " "},
        {"value": "x" * 16385},
        {"metadata": {str(n): "" for n in range(33)}},
    ],
)
def test_bad_secrets_are_refused(rig, change):
    assert rig.api("POST", "/secrets", json={"name": "n", "value": "v", **change}).status_code == 400
    assert rig.api("GET", "/secrets").json() == []
