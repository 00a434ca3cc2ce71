"""AWS's configuration: keys, region, endpoint and certificates.

Plain settings are read here, with the result that botocore would give. For anything else `aws_sdk` asks
botocore itself, which takes about as long to import as a whole resume.
"""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from snapstore.backends.signing import Keys
from snapstore.errors import InvalidInput

if TYPE_CHECKING:
    from snapstore.backends.aws_sdk import Sdk

DEFAULT_REGION = "us-east-1"
REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")

_PLAIN_SETTINGS = {
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "aws_security_token"),
    *("region", "endpoint_url", "ca_bundle", "output", "cli_pager", "aws_account_id"),
}
_ENDPOINT_VARIABLES = ("AWS_USE_", "AWS_S3_", "AWS_DEFAULTS_MODE", "AWS_IGNORE_", "AWS_DATA_PATH")
_MAIN_PARTITION = re.compile(r"(af|ap|ca|eu|il|me|mx|sa|us)-[a-z]+-\d+")
_ONE_LABEL = re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")

_Settings = dict[str, str]


class Endpoint(NamedTuple):
    url: str
    """Of the bucket, with no slash at its end."""
    region: str
    service: str = "s3"


class AwsConfig:
    """The configuration as it is when this is made. Keys that expire are refreshed."""

    def __init__(self) -> None:
        self._environment = environment = dict(os.environ)
        self._sdk: Sdk | None = None
        files = _read_profile(environment)
        profile = {**files[0], **files[1]} if files else self._ask().profile()
        self._is_plain = files is not None and _PLAIN_SETTINGS.issuperset(profile)
        regions = (
            environment.get("AWS_REGION"),
            environment.get("AWS_DEFAULT_REGION"),
            profile.get("region"),
        )
        self.region = next(filter(None, regions), DEFAULT_REGION)
        if not REGION.fullmatch(self.region):
            raise InvalidInput(f"the AWS configuration cannot be used: {self.region!r} is not a region")
        self.ca_bundle = (
            environment.get("AWS_CA_BUNDLE")
            or profile.get("ca_bundle")
            or environment.get("REQUESTS_CA_BUNDLE")
        ) or None
        self._server = (
            environment.get("AWS_ENDPOINT_URL_S3")
            or environment.get("AWS_ENDPOINT_URL")
            or profile.get("endpoint_url")
        )
        keys = self._plain_keys(files) if files else None
        self.keys: Callable[[], Keys] = (
            (lambda: keys) if keys else self._ask().keys(next(filter(None, regions), None))
        )

    def endpoint(self, bucket: str, region: str) -> Endpoint:
        server = self._server
        if self._is_plain and not any(name.startswith(_ENDPOINT_VARIABLES) for name in self._environment):
            if server and _is_plain_server(server) and "--" not in bucket:
                return Endpoint(f"{server.rstrip('/')}/{bucket}", region)
            if not server and _MAIN_PARTITION.fullmatch(region) and _ONE_LABEL.fullmatch(bucket):
                return Endpoint(f"https://{bucket}.s3.{region}.amazonaws.com", region)
        return Endpoint(*self._ask().endpoint(bucket, region))

    def may_use_proxy(self, url: str) -> bool:
        parts = urlsplit(url)
        proxy, exempt = (
            self._environment.get(name, self._environment.get(name.upper(), ""))
            for name in (f"{parts.scheme}_proxy", "no_proxy")
        )
        return bool(proxy) and parts.hostname not in exempt.replace(" ", "").split(",")

    def _plain_keys(self, files: tuple[_Settings, _Settings]) -> Keys | None:
        environment = self._environment
        if environment.get("AWS_ACCESS_KEY_ID"):
            if environment.get("AWS_CREDENTIAL_EXPIRATION"):
                return None
            return _keys_in({name.lower(): value for name, value in environment.items() if name.isupper()})
        if not self._is_plain or "AWS_WEB_IDENTITY_TOKEN_FILE" in environment:
            return None
        config, credentials = files
        return _keys_in(credentials if "aws_access_key_id" in credentials else config)

    def _ask(self) -> "Sdk":
        if self._sdk is None:
            from snapstore.backends.aws_sdk import Sdk

            self._sdk = Sdk()
        return self._sdk


def _keys_in(settings: _Settings) -> Keys | None:
    access_key, secret_key = settings.get("aws_access_key_id"), settings.get("aws_secret_access_key")
    token = settings.get("aws_security_token") or settings.get("aws_session_token") or None
    return Keys(access_key, secret_key, token) if access_key and secret_key else None


def _is_plain_server(url: str) -> bool:
    return "amazonaws" not in url and bool(re.fullmatch(r"https?://[a-z0-9][a-z0-9.-]*(:\d{1,5})?/?", url))


def _read_profile(environment: _Settings) -> tuple[_Settings, _Settings] | None:
    """The profile's settings in the config file and in the credentials file; None if botocore must say."""
    name = environment.get("AWS_DEFAULT_PROFILE", environment.get("AWS_PROFILE"))
    configs = _read_sections(environment.get("AWS_CONFIG_FILE", "~/.aws/config"))
    credentials = _read_sections(environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    if configs is None or credentials is None:
        return None
    if any(
        title.startswith("profile") and not re.fullmatch(r"profile [\w.@+-]+", title) for title in configs
    ):
        return None
    wanted = "default" if name is None else name
    titles = [title for title in configs if title == f"profile {wanted}" or title == wanted == "default"]
    if name is not None and not titles and name not in credentials:
        return None
    return configs[titles[-1]] if titles else {}, credentials.get(wanted, {})


def _read_sections(path: str) -> dict[str, _Settings] | None:
    path = os.path.expanduser(os.path.expandvars(path))
    if not os.path.isfile(path):
        return {}
    import configparser

    parser = configparser.RawConfigParser()
    try:
        parser.read(path)
    except (configparser.Error, UnicodeError):
        return None
    return {title: dict(parser[title]) for title in parser.sections()}
