"""Every failure that the engine reports. The message of each names its cause."""


class SnapstoreError(Exception):
    """The base of all errors that snapstore raises on purpose."""


class InvalidInput(SnapstoreError, ValueError):
    """A name, size, file or combination of arguments cannot be used. Nothing was changed."""


class NotFound(SnapstoreError, LookupError):
    """The store answered, and has no such branch, snapshot, image, record or object."""


class Conflict(SnapstoreError):
    """Another writer came first: a name is taken, a parent is stale or a version has changed."""


class Superseded(Conflict):
    """The branch has an owner, and the caller does not hold that owner's epoch."""


class Damaged(SnapstoreError):
    """A stored object is missing or fails its check."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} is damaged: {cause}")
        self.name = name
        self.cause = cause

    def __reduce__(self) -> tuple[type["Damaged"], tuple[str, str]]:
        return type(self), (self.name, self.cause)


class NotAStore(SnapstoreError):
    """The location holds no store."""


class NoSuchBucket(NotAStore):
    """The bucket itself does not exist."""


class Unsupported(SnapstoreError):
    """A newer format, or a server or host that lacks something snapstore needs."""


class WrongKey(SnapstoreError):
    """The store is encrypted, and the key is missing or does not open it."""


class Denied(SnapstoreError):
    """Credentials are missing, wrong or lack a permission."""


class Unavailable(SnapstoreError):
    """The store did not answer within the retry budget. A write may or may not have landed."""


class NoSpace(SnapstoreError):
    """A disk, or the spool's budget, is full."""


class PinLapsed(SnapstoreError):
    """A reader could not renew its pin, and the snapshot has been collected."""
