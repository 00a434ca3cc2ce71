"""Secrets: values go in through the API, and come out only at the gateway."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from gateway.errors import Unreachable
from gateway.policy.transforms import RANDOMIZED, check_value
from gateway.secrets.injection import Secret
from lifecycle.control.records import Versioned
from lifecycle.egress.threads import in_thread
from lifecycle.egress.vaults import Vault
from lifecycle.errors import BadRequest, Missing, ServiceError, WrongState
from snapstore.errors import Conflict, SnapstoreError, WrongKey
from snapstore.store import Store

CACHE_S = 5
_CACHE_ENTRIES = 4096
_PREFIX = "secrets/"
_ID = "sec_"
_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,127}")
# Ids and randomized placeholders begin with the name of their record, so no look-up needs a listing.
_SLOT_DIGITS = 24

_log = logging.getLogger(__name__)


class StoredSecret(Versioned):
    id: str
    name: str
    version: int = 1
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime
    randomized: str | None
    vault: str
    handle: str

    @property
    def reference(self) -> str:
        return self.randomized or self.name


class Secrets:
    """All but `reveal` block."""

    def __init__(self, store: Store, vaults: Mapping[str, Vault], vault_for_new: str) -> None:
        self._store = store
        self._vaults = vaults
        self._vault_for_new = vault_for_new
        self._cache: dict[str, tuple[float, asyncio.Future[Secret | str | None]]] = {}

    def create(self, name: str, value: str, metadata: dict[str, str], randomized: bool) -> StoredSecret:
        name = name.lower()
        if not _NAME.fullmatch(name) or name.startswith((_ID, RANDOMIZED)):
            raise BadRequest(
                f"a secret's name is 1 to 128 letters, digits, '_', '-' or '.', "
                f"and does not begin with {_ID} or {RANDOMIZED}"
            )
        _check(value, metadata)
        slot, now = _slot(name), datetime.now(UTC)
        secret_id = _ID + slot + os.urandom(4).hex()
        vault = self._vaults[self._vault_for_new]
        secret = StoredSecret(
            id=secret_id,
            name=name,
            metadata=metadata,
            created_at=now,
            updated_at=now,
            randomized=RANDOMIZED + slot + os.urandom(16).hex() if randomized else None,
            vault=self._vault_for_new,
            handle=vault.write(secret_id, name, value, None),
        )
        try:
            self._store.records.put(_PREFIX + slot, secret.encode(), expect=None)
        except Conflict:
            vault.erase(secret.handle)
            raise WrongState(f"a secret named {name} exists") from None
        self._cache = {}
        return secret

    def get(self, name_or_id: str) -> StoredSecret:
        return self._find(name_or_id)[0]

    def list(self, after: str, limit: int) -> tuple[list[StoredSecret], str | None]:
        """A page, and the token of the next."""
        slots = sorted(name.removeprefix(_PREFIX) for name in self._store.records.names(_PREFIX))
        slots = [slot for slot in slots if slot > after]
        page = [found[0] for slot in slots[:limit] if (found := self._load(slot))]
        return page, slots[limit - 1] if len(slots) > limit else None

    def update(self, name_or_id: str, value: str, metadata: dict[str, str] | None) -> StoredSecret:
        _check(value, metadata or {})
        while True:
            secret, version = self._find(name_or_id)
            secret.handle = self._vaults[secret.vault].write(secret.id, secret.name, value, secret.handle)
            secret.version += 1
            secret.updated_at = datetime.now(UTC)
            secret.metadata = secret.metadata if metadata is None else metadata
            try:
                self._store.records.put(_PREFIX + _slot(secret.name), secret.encode(), expect=version)
            except Conflict:
                continue
            self._cache = {}
            return secret

    def delete(self, name_or_id: str) -> None:
        while True:
            secret, version = self._find(name_or_id)
            # The value first: a failure must not leave one that no record leads to.
            self._vaults[secret.vault].erase(secret.handle)
            try:
                self._store.records.delete(_PREFIX + _slot(secret.name), expect=version)
            except Conflict:
                continue
            self._cache = {}
            return

    async def reveal(self, reference: str) -> Secret | None:
        expiry, reading = self._cache.get(reference, (0.0, None))
        if reading is None or (reading.done() and expiry < time.monotonic()):
            if len(self._cache) >= _CACHE_ENTRIES:
                self._cache = {}
            reading = in_thread(self._read, reference.lower())
            self._cache[reference] = (time.monotonic() + CACHE_S, reading)
        found = reading.result() if reading.done() else await asyncio.shield(reading)
        if isinstance(found, str):
            raise Unreachable(found)
        return found

    def _read(self, reference: str) -> Secret | str | None:
        """Text is what the guest is told of a failure. The cause goes to the log."""
        try:
            random = reference.removeprefix(RANDOMIZED)
            found = self._load(_slot(reference) if random == reference else random[:_SLOT_DIGITS])
            if not found or not hmac.compare_digest(found[0].reference.encode(), reference.encode()):
                return None
            secret = found[0]
            value = self._vaults[secret.vault].read(secret.id, secret.handle)
        except WrongKey as error:
            return str(error)
        except (SnapstoreError, ServiceError) as error:
            _log.warning("cannot read a secret: %s", error)
            return "the credential store does not answer"
        return None if value is None else Secret(secret.name, value)

    def _find(self, name_or_id: str) -> tuple[StoredSecret, str]:
        wanted = name_or_id.lower()
        found = self._load(wanted[len(_ID) :][:_SLOT_DIGITS] if wanted.startswith(_ID) else _slot(wanted))
        if not found or wanted not in (found[0].name, found[0].id):
            raise Missing(f"secret {name_or_id[:200]!r} was not found")
        return found

    def _load(self, slot: str) -> tuple[StoredSecret, str] | None:
        record = self._store.records.get(_PREFIX + slot) if re.fullmatch(r"[0-9a-f]+", slot) else None
        return record and (StoredSecret.decode(record.name, record.value), record.version)


def _slot(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_SLOT_DIGITS]


def _check(value: str, metadata: dict[str, str]) -> None:
    try:
        check_value(value)
        sizes = [(len(key.encode()), len(text.encode())) for key, text in metadata.items()]
    except UnicodeError:
        raise BadRequest("metadata must be valid Unicode") from None
    except ValueError as error:
        raise BadRequest(str(error)) from None
    if not value.strip():
        raise BadRequest("the value is empty")
    if len(sizes) > 32 or any(key > 128 or text > 1024 for key, text in sizes) or sum(map(sum, sizes)) > 8192:
        raise BadRequest("metadata has at most 32 entries and 8192 bytes: 128 for a key, 1024 for a value")
