"""What all gates of a node share, and what the gateway is handed by the program around it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gateway.net.upstream import Upstream
from gateway.policy.decisions import Policy
from gateway.policy.names import Address
from gateway.secrets.injection import CredentialStore
from gateway.tls.authority import Authority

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
class Dependencies:
    policy: Policy
    upstream: Upstream
    authority: Authority
    credentials: CredentialStore
    approver: Approver
    audit: Audit
    own_addresses: frozenset[Address] = frozenset()
