"""One node's egress: all that the rest of the service calls."""

import asyncio
import logging
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter

import gateway.link
from gateway.errors import InvalidPolicy, NoNetwork
from gateway.policy.decisions import Policy
from gateway.policy_file import read_policy
from gateway.server import Gateway
from gateway.tls.authority import Authority
from lifecycle.control.records import Versioned
from lifecycle.egress import network
from lifecycle.egress.approvals import Approvals
from lifecycle.egress.audit import AuditLog
from lifecycle.egress.routes import decision_routes, secret_routes
from lifecycle.egress.sealing import KEY_VARIABLE, Sealer, node_key
from lifecycle.egress.secrets import Secrets
from lifecycle.egress.vaults import AWS, RECORDS, AwsVault, RecordVault, Vault, configured_vault
from lifecycle.errors import BadRequest, Busy
from snapstore.errors import Conflict
from snapstore.store import Store

_AUTHORITIES = "egress/authorities/"
_AUTHORITY = "the certificate authority"

_log = logging.getLogger(__name__)


class _StoredAuthority(Versioned):
    sealed: str


class Link:
    """One machine's network. With no namespace, its card leads nowhere."""

    def __init__(self, link: gateway.link.Link | None) -> None:
        self._link = link
        self.namespace = link.namespace if link else None

    async def close(self) -> None:
        if self._link:
            await self._link.close()


class Egress:
    def __init__(self, store: Store, state_dir: Path, *, node: str, policy_file: Path | None = None) -> None:
        self._store = store
        self._policy_file = policy_file
        try:
            self._first_policy = read_policy(Path(policy_file)) if policy_file else Policy()
        except InvalidPolicy as error:
            raise BadRequest(str(error)) from None
        self._sealer = Sealer(node_key(Path(state_dir)))
        vaults: dict[str, Vault] = {RECORDS: RecordVault(self._sealer), AWS: AwsVault()}
        self._secrets = Secrets(store, vaults, configured_vault())
        self._approvals = Approvals(store)
        self._audit = AuditLog(store, node)
        self._gateway: Gateway | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self.ca_pem = ""
        self.unavailable: str | None = None
        self.router = APIRouter()
        self.router.include_router(secret_routes(self._secrets))
        self.router.include_router(decision_routes(self._approvals, self._audit))

    async def start(self) -> None:
        _raise_file_limit()
        authority = await asyncio.to_thread(self._load_authority)
        self.ca_pem = authority.certificate_pem
        candidate = Gateway(self._first_policy, authority, self._secrets, self._approvals, self._audit.add)
        try:
            await candidate.start()
            self._gateway = candidate
        except NoNetwork as error:
            self.unavailable = str(error)
            _log.warning("sandboxes on this node have no network: %s", error)
        self._tasks = [
            asyncio.create_task(job()) for job in (self._audit.keep_writing, self._audit.keep_sweeping)
        ]

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._audit.flush()

    def reload(self) -> None:
        if self._policy_file and self._gateway:
            try:
                self._gateway.set_policy(read_policy(Path(self._policy_file)))
            except (InvalidPolicy, OSError) as error:
                _log.error("the old policy stays: %s", error)
            else:
                _log.info("read the policy in %s", self._policy_file)

    async def seal(self, options: object, allow_internet_access: bool | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(network.seal, self._sealer, options, allow_internet_access)

    def show(self, value: dict[str, Any] | None) -> dict[str, Any]:
        return network.show(value)

    async def attach(self, sandbox_id: str, value: dict[str, Any] | None) -> Link:
        if self._gateway is None:
            return Link(None)
        try:
            return Link(await self._gateway.attach(sandbox_id, network.unseal(self._sealer, value)))
        except NoNetwork as error:
            raise Busy(str(error)) from None

    def update(self, sandbox_id: str, value: dict[str, Any] | None) -> None:
        if self._gateway:
            self._gateway.update(sandbox_id, network.unseal(self._sealer, value))

    async def forget(self, sandbox_id: str) -> None:
        await self._approvals.forget(sandbox_id)

    def _load_authority(self) -> Authority:
        """There is one for each key, so a lost key costs the secrets but not the store."""
        records, name = self._store.records, _AUTHORITIES + self._sealer.key_id
        while (record := records.get(name)) is None:
            if records.names(_AUTHORITIES):
                _log.warning(
                    "this store has been used with another %s: what was sealed under it cannot be used here",
                    KEY_VARIABLE,
                )
            sealed = self._sealer.seal(Authority.generate().bundle, _AUTHORITY)
            with suppress(Conflict):
                records.put(name, _StoredAuthority(sealed=sealed).encode(), expect=None)
        return Authority(self._sealer.open(_StoredAuthority.decode(name, record.value).sealed, _AUTHORITY))


def _raise_file_limit() -> None:
    """Two sandboxes at their limit of connections would use up the usual 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
