"""What all gates of a node share, and what the gateway is handed by the program around it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gateway.authority import Authority
from gateway.credentials import CredentialStore
from gateway.names import Address
from gateway.policy import Policy
from gateway.upstream import Upstream

Audit = Callable[[str, dict[str, object]], bool]
"""Takes a sandbox's id and one decision. False means that it cannot be kept, so nothing may be allowed."""


class Question(NamedTuple):
    sandbox: str
    rule: str
    reason: str
    host: str
    port: int
    method: str | None
    target: str | None


class Approver(Protocol):
    async def ask(self, question: Question, timeout_s: float) -> bool:
        """Whether a person allows it. Raises TimeoutError if nobody answers, or Unreachable."""


@dataclass
class Surroundings:
    policy: Policy
    upstream: Upstream
    authority: Authority
    credentials: CredentialStore
    approver: Approver
    audit: Audit
    own_addresses: frozenset[Address] = frozenset()
