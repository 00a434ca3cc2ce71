"""Our signatures, keys and endpoints against botocore's own. Nothing here is sent beyond loopback."""

import calendar
import json
import os
import random
import subprocess
import sys
import time
from urllib.parse import quote

import botocore.session
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from snapstore.backends.aws_config import AwsConfig
from snapstore.backends.signing import Keys, sign
from snapstore.errors import Denied
from tests.backends.scripted import Scripted, reply

KEYS = {"AWS_ACCESS_KEY_ID": "env", "AWS_SECRET_ACCESS_KEY": "secret"}
SERVER = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = secret\n"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(variables, config="", credentials=""):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/config").write_text(config)
        (tmp_path / ".aws/credentials").write_text(credentials)
        for name, value in {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", **variables}.items():
            monkeypatch.setenv(name, value)

    return configure


def test_signatures_are_botocores():
    chance = random.Random(1)

    def text():
        return "".join(chance.choices("ab/~-_.+ %&=?#é日*'(", k=chance.randrange(12)))

    for _ in range(300):
        method, token = chance.choice(["GET", "PUT", "DELETE"]), chance.choice([None, "to/ken=="])
        query = chance.choice(["", f"?list-type=2&prefix={quote(text(), safe='')}"])
        target = f"/bucket/{quote(text())}{query}"
        headers = dict(
            chance.sample([("range", "bytes=0-9"), ("if-match", '"a  b"'), ("content-md5", "x==")], 2)
        )
        request = AWSRequest(method, f"https://host.test:8443{target}", headers)
        request.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        S3SigV4Auth(Credentials("id", "se/cret", token), "s3", "eu-west-1").add_auth(request)
        now = calendar.timegm(time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
        headers["host"] = "host.test:8443"
        ours = sign(method, target, headers, Keys("id", "se/cret", token), "eu-west-1", "s3", now)
        assert ours["authorization"] == request.headers["Authorization"]


def as_botocore_sends(bucket):
    class Stop(Exception):
        pass

    def stop(request, **_):
        raise Stop(request)

    client = botocore.session.get_session().create_client("s3")
    client.meta.events.register("before-send", stop)
    with pytest.raises(Stop) as stopped:
        client.get_object(Bucket=bucket, Key="key")
    request = stopped.value.args[0]
    access_key, _, region, *_ = request.headers["Authorization"].decode().partition("=")[2].split("/")
    token = request.headers.get("X-Amz-Security-Token")
    return request.url.removesuffix("/key"), region, access_key, token and token.decode()


REGION = {"AWS_DEFAULT_REGION": "eu-west-1"}
PLAIN = [
    (KEYS | SERVER,),
    (KEYS | SERVER | {"AWS_ENDPOINT_URL_S3": "https://s3.example.test/", "AWS_SESSION_TOKEN": "token"},),
    (KEYS | REGION, "[default]\nregion = us-west-2\n", f"[default]\n{keys('file')}"),
    ({}, f"[default]\nregion=us-west-2\n{keys('config')}aws_session_token=t", f"[default]\n{keys('file')}"),
    ({"AWS_PROFILE": "b"}, f"[b]\nregion=x\n[profile b]\nendpoint_url=http://b.test\n{keys('config')}"),
    ({"AWS_PROFILE": "b"} | REGION, "[profile a]\nrole_arn=x", f"[default]\n{keys('a')}[b]\n{keys('b')}"),
]
UNUSUAL = [
    (KEYS | {"AWS_DEFAULT_REGION": "cn-north-1"},),
    (KEYS | {"AWS_DEFAULT_REGION": "us-east-2", "AWS_USE_FIPS_ENDPOINT": "true"},),
    (KEYS | REGION | SERVER | {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},),
    (KEYS | REGION | {"AWS_ENDPOINT_URL": "https://s3.eu-west-1.amazonaws.com"},),
    (KEYS | {"AWS_ENDPOINT_URL": "http://[::1]:9/below"},),
    (KEYS | {"AWS_ENDPOINT_URL": "https://b.test"}, "[default]\ns3 =\n  addressing_style = virtual\n"),
    (KEYS | REGION, "[default]\nuse_dualstack_endpoint = true\n"),
    (KEYS, "[default]\nservices = s\n[services s]\ns3 =\n  endpoint_url = http://s.test\n"),
    ({"AWS_PROFILE": "a b"} | REGION, f'[profile "a b"]\n{keys("quoted")}'),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", PLAIN + UNUSUAL)
def test_the_configuration_means_what_it_does_to_botocore(configure, case):
    configure(*case)
    config = AwsConfig()
    for bucket in ("bucket", "with.dots"):
        url, region, _ = config.endpoint(bucket, config.region)
        assert (url, region, config.keys().access_key, config.keys().token) == as_botocore_sends(bucket)
        assert bucket != "bucket" or (config._sdk is None) == (case in PLAIN)


def test_either_variable_gives_the_region(configure):
    for variables in (
        REGION,
        {"AWS_REGION": "eu-west-1"},
        {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "x"},
    ):
        configure(KEYS | variables, "[default]\nregion = us-west-2\n")
        config = AwsConfig()
        assert config.endpoint("bucket", config.region).url == "https://bucket.s3.eu-west-1.amazonaws.com"


def soon():
    """Near enough that botocore refreshes at every use."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))


def test_a_machines_role_is_refreshed(configure):
    def answer(request):
        role = {
            "AccessKeyId": f"key{request.number}",
            "SecretAccessKey": "s",
            "Token": "t",
            "Expiration": soon(),
        }
        return reply(json.dumps(role).encode())

    with Scripted(answer) as server:
        configure(SERVER | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": server.url})
        config = AwsConfig()
        assert config.keys().access_key != config.keys().access_key


@pytest.mark.slow
def test_a_web_identity_comes_before_the_credentials_file(configure, tmp_path):
    def answer(request):
        if b"WebIdentityToken=good" not in request.body():
            return reply(
                b"<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>", 400
            )
        return reply(
            "<R><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>web</AccessKeyId>"
            f"<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>{soon()}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></R>".encode()
        )

    with Scripted(answer) as server:
        token = tmp_path / "token"
        identity = {
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(token),
            "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/r",
        }
        configure(identity | {"AWS_ENDPOINT_URL": server.url}, "", f"[default]\n{keys('file')}")
        token.write_text("good")
        config = AwsConfig()
        assert config.keys() == ("web", "s", "t")
        token.write_text("wrong")
        with pytest.raises(Denied, match="InvalidIdentityToken"):
            AwsConfig().keys()


def test_a_plain_configuration_loads_no_slow_module(configure):
    code = "import sys, snapstore; snapstore.Store('s3://bucket').backend.get('x', 0, 1); print(*sys.modules)"
    with Scripted(lambda _: reply(b"x")) as server:
        configure({"AWS_ENDPOINT_URL": server.url}, "", f"[default]\n{keys('file')}")
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"boto3", "botocore", "urllib3", "ssl", "http.client", "email", "xml"} & set(loaded)
