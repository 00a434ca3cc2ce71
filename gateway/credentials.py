"""Headers that the gateway adds to a request, and the secrets that they name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from gateway.errors import InvalidPolicy, Refused, Unreachable, UnsupportedOption
from gateway.messages import HOP_BY_HOP, Fields
from gateway.policy import Policy, Request, may_carry

MAX_VALUE_BYTES = 16384
RANDOMIZED = "v2."

_PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
_SCHEME = re.compile(r"^(bearer|basic|token|bot|apikey|api-key|key) +", re.IGNORECASE)
_RESERVED = HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding", b"range"}
# Responses repeat these values for ordinary reasons, and masking them would break the response.
_ORDINARY = re.compile(r"accept(-.+)?|content-type|user-agent|origin|referer|cache-control|.+-(version|beta)")
_MIN_LITERAL = 8


@dataclass(frozen=True)
class Secret:
    name: str
    value: str = field(repr=False)


class CredentialStore(Protocol):
    async def reveal(self, reference: str) -> Secret | None:
        """The secret for a name or for `v2.<random>`, or None. Raises Unreachable if it cannot tell."""


@dataclass(frozen=True)
class Header:
    name: str
    template: str = field(repr=False)

    @cached_property
    def references(self) -> tuple[str, ...]:
        return tuple(_PLACEHOLDER.findall(self.template))

    @property
    def on_request(self) -> bool:
        """With a randomized placeholder, the header goes only on requests that hold the template itself."""
        return any(reference.startswith(RANDOMIZED) for reference in self.references)

    @cached_property
    def literals(self) -> tuple[str, ...]:
        """Text written into the rule, which may itself be a credential."""
        parts = _PLACEHOLDER.split(_SCHEME.sub("", self.template))[::2]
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
    if "${e2b." in _PLACEHOLDER.sub("", template):
        raise InvalidPolicy(f"{place}, {name}: a placeholder reads ${{e2b.secrets.NAME}}")
    header = Header(name, template.strip(" \t"))
    if len(header.references) > 8:
        raise InvalidPolicy(f"{place}, {name}: a value names at most 8 secrets")
    return header


async def reveal_all(headers: Sequence[Header], store: CredentialStore) -> dict[str, Secret]:
    secrets = {}
    for header in headers:
        for reference in header.references:
            if secret := await store.reveal(reference):
                secrets[reference] = secret
    return secrets


def inject(
    fields: Fields, headers: Sequence[Header], secrets: Mapping[str, Secret], policy: Policy, request: Request
) -> tuple[Fields, list[str]]:
    """The request's fields with the headers set, and the names of the secrets that went into them."""
    used = []
    for header in headers:
        name = header.name.lower().encode()
        sent = [value for key, value in fields if key.lower() == name]
        fields = [(key, value) for key, value in fields if key.lower() != name]
        if header.on_request and sent != [header.template.encode()]:
            continue
        for reference in header.references:
            used.append(_usable(secrets.get(reference), reference, policy, request))
        # One pass, so that a placeholder inside a secret's value stays text.
        value = _PLACEHOLDER.sub(lambda found: secrets[found[1]].value, header.template)
        fields.append((header.name.encode(), value.strip(" \t").encode()))
    return fields, used


def _usable(secret: Secret | None, reference: str, policy: Policy, request: Request) -> str:
    if secret is None:
        shown = "behind a randomized placeholder" if reference.startswith(RANDOMIZED) else reference
        raise Unreachable(f"the rule for {request.host} names the secret {shown}, which does not exist")
    if denial := may_carry(policy, secret.name, request):
        raise Refused(403, denial.rule, denial.reason)
    try:
        # A store that others can write may hold anything.
        check_value(secret.value)
    except ValueError as error:
        raise Unreachable(f"the secret {secret.name} cannot be used: {error}") from None
    return secret.name
