"""Fills in the secrets that a sandbox's headers name, and sets those headers on a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gateway.errors import Refused, Unreachable
from gateway.headers import Fields
from gateway.policy.decisions import Policy, Request, may_carry
from gateway.policy.transforms import PLACEHOLDER, Header, check_value, is_randomized


@dataclass(frozen=True)
class Secret:
    name: str
    value: str = field(repr=False)


class CredentialStore(Protocol):
    async def reveal(self, reference: str) -> Secret | None:
        """The secret for a name or for `v2.<random>`, or None. Raises Unreachable if it cannot tell."""


async def reveal_all(headers: Sequence[Header], store: CredentialStore) -> dict[str, Secret]:
    secrets = {}
    for header in headers:
        for reference in header.references:
            if secret := await store.reveal(reference):
                secrets[reference] = secret
    return secrets


async def secret_names(headers: Sequence[Header], store: CredentialStore) -> tuple[str, ...]:
    """For a person to read. A randomized placeholder is itself a credential, so it is never given."""
    names = []
    for reference in (reference for header in headers for reference in header.references):
        if not is_randomized(reference):
            names.append(reference)
        elif secret := await store.reveal(reference):
            names.append(secret.name)
    return tuple(dict.fromkeys(names))


def inject(
    fields: Fields, headers: Sequence[Header], secrets: Mapping[str, Secret], policy: Policy, request: Request
) -> tuple[Fields, list[str]]:
    """The request's fields with the headers set, and the names of the secrets that went into them."""
    used = []
    for header in headers:
        sent = [value for key, _, value in fields if key == header.key]
        fields = [field for field in fields if field[0] != header.key]
        if header.on_request and sent != [header.template.encode()]:
            continue
        for reference in header.references:
            used.append(_usable(secrets.get(reference), reference, policy, request))
        # One pass, so that a placeholder inside a secret's value stays text.
        value = PLACEHOLDER.sub(lambda found: secrets[found[1]].value, header.template)
        fields.append((header.key, header.name.encode(), value.strip(" \t").encode()))
    return fields, used


def _usable(secret: Secret | None, reference: str, policy: Policy, request: Request) -> str:
    if secret is None:
        shown = "behind a randomized placeholder" if is_randomized(reference) else reference
        raise Unreachable(f"the rule for {request.host} names the secret {shown}, which does not exist")
    if denial := may_carry(policy, secret.name, request):
        raise Refused(403, denial.rule, denial.reason)
    try:
        # A store that others can write may hold anything.
        check_value(secret.value)
    except ValueError as error:
        raise Unreachable(f"the secret {secret.name} cannot be used: {error}") from None
    return secret.name
