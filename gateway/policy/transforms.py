"""The headers that a sandbox's `rules` set, and the secrets that they name."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from gateway.errors import InvalidPolicy, UnsupportedOption
from gateway.headers import HOP_BY_HOP

MAX_VALUE_BYTES = 16384
RANDOMIZED = "v2."
SECRET_NAME = re.compile(r"(?!sec_|v2\.)[a-z0-9_][a-z0-9_.-]{0,127}")

PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
_SCHEME = re.compile(r"^(bearer|basic|token|bot|apikey|api-key|key) +", re.IGNORECASE)
_RESERVED = HOP_BY_HOP - {b"proxy-authenticate"} | {b"host", b"content-length", b"accept-encoding", b"range"}
# Responses repeat these values for ordinary reasons, and masking them would break the response.
_ORDINARY = re.compile(r"accept(-.+)?|content-type|user-agent|origin|referer|cache-control|.+-(version|beta)")
_MIN_LITERAL = 8


def is_randomized(reference: str) -> bool:
    """A reference finds its secret in either case."""
    return reference.lower().startswith(RANDOMIZED)


@dataclass(frozen=True)
class Header:
    name: str
    template: str = field(repr=False)

    @cached_property
    def references(self) -> tuple[str, ...]:
        return tuple(PLACEHOLDER.findall(self.template))

    @cached_property
    def key(self) -> bytes:
        """The form in which names are compared. Many servers read `_` as `-`."""
        key = self.name.lower().replace("_", "-").encode()
        return self.name.lower().encode() if key in _RESERVED else key

    @cached_property
    def on_request(self) -> bool:
        """With a randomized placeholder, the header goes only on requests that hold the template itself."""
        return any(map(is_randomized, self.references))

    @cached_property
    def literals(self) -> tuple[str, ...]:
        """Text written into the rule, which may itself be a credential."""
        parts = PLACEHOLDER.split(_SCHEME.sub("", self.template))[::2]
        return tuple(part.strip() for part in parts if part.strip())

    @cached_property
    def sensitive(self) -> tuple[str, ...]:
        if _ORDINARY.fullmatch(self.name.lower()):
            return ()
        return tuple(part for part in self.literals if len(part) >= _MIN_LITERAL)


def check_value(value: str) -> None:
    """The ValueError never quotes the value."""
    if _CONTROL.search(value):
        raise ValueError("the value holds a line break or a control character, which a header cannot")
    if len(value.encode()) > MAX_VALUE_BYTES:
        raise ValueError(f"the value is longer than {MAX_VALUE_BYTES} bytes")


def parse_header(name: str, template: object, place: str) -> Header:
    if not _TOKEN.fullmatch(name):
        raise InvalidPolicy(f"{place}: {name[:40]!r} is not a header name")
    if name.lower().encode() in _RESERVED:
        raise InvalidPolicy(f"{place}: the gateway sets {name} itself")
    if not isinstance(template, str):
        raise InvalidPolicy(f"{place}, {name}: the value must be text")
    try:
        check_value(template)
    except ValueError as error:
        raise InvalidPolicy(f"{place}, {name}: {error}") from None
    if "${e2b.identity." in template:
        raise UnsupportedOption(f"{place}, {name}: workload identity tokens are not supported")
    if "${e2b." in PLACEHOLDER.sub("", template):
        raise InvalidPolicy(f"{place}, {name}: a placeholder reads ${{e2b.secrets.NAME}}")
    header = Header(name, template.strip(" \t"))
    if len(header.references) > 8:
        raise InvalidPolicy(f"{place}, {name}: a value names at most 8 secrets")
    return header
