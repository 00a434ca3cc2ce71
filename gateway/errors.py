"""Every failure that the gateway reports. The message of each names its cause."""


class GatewayError(Exception):
    """The base of all errors that the gateway raises on purpose."""


class InvalidPolicy(GatewayError, ValueError):
    """A rule, a name or a policy file cannot be used. Nothing was changed."""


class UnsupportedOption(InvalidPolicy):
    """A valid E2B option that this gateway does not offer."""


class NoNetwork(GatewayError):
    """This host cannot make a guest's namespace."""


class Refused(GatewayError):
    """A guest's request goes no further. The guest is told the status and the message."""

    def __init__(self, status: int, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.rule = rule


class Unreachable(GatewayError):
    """An allowed request failed beyond the gateway. The guest is told the message."""


class NoSuchHost(Unreachable):
    """The resolver answered that the name does not exist."""
