"""A sandbox's network options as its record keeps them, with the credentials in them sealed."""

import json
from typing import Any

from gateway.errors import InvalidPolicy, UnsupportedOption
from gateway.policy.options import KEYS, Options, parse_options
from gateway.policy.rules import known_fields
from lifecycle.control.records import Versioned
from lifecycle.egress.sealing import Sealer
from lifecycle.errors import BadRequest, NotSupported, TooLarge

MAX_BYTES = 256 * 1024
HIDDEN = "[sealed]"
_PURPOSE = "a credential in a sandbox's network options"


class _Stored(Versioned):
    network: dict[str, Any]
    internet: bool | None = None
    sealed: str | None = None


def seal(sealer: Sealer, network: object, internet: bool | None) -> dict[str, Any]:
    try:
        fields = known_fields({} if network is None else network, KEYS, "network")
        if internet is not None:
            fields["allow_internet_access"] = internet
        options = parse_options(fields)
    except UnsupportedOption as error:
        raise NotSupported(str(error)) from None
    except InvalidPolicy as error:
        raise BadRequest(str(error)) from None
    if len(json.dumps(fields)) > MAX_BYTES:
        raise TooLarge(f"network: the options may take at most {MAX_BYTES // 1024} KiB as JSON")
    stored = _Stored(internet=fields.pop("allow_internet_access", None), network=fields)
    if private := {key: fields[key] for key in ("rules", "egressProxy") if key in fields}:
        stored.sealed = sealer.seal(json.dumps(private).encode(), _PURPOSE)
    if "rules" in fields:
        stored.network["rules"] = _shown_rules(options)
    if options.proxy:
        shown = fields["egressProxy"].items()
        stored.network["egressProxy"] = {key: value for key, value in shown if key.lower() != "password"}
    return stored.model_dump(exclude_none=True)


def unseal(sealer: Sealer, value: dict[str, Any] | None) -> Options:
    stored = _decode(value)
    private = json.loads(sealer.open(stored.sealed, _PURPOSE)) if stored.sealed else {}
    return parse_options({**stored.network, **private, "allow_internet_access": stored.internet})


def show(value: dict[str, Any] | None) -> dict[str, Any]:
    stored = _decode(value)
    return {"network": stored.network, "allowInternetAccess": stored.internet}


def _decode(value: dict[str, Any] | None) -> _Stored:
    return (
        _Stored.decode("of a sandbox's network", json.dumps(value).encode()) if value else _Stored(network={})
    )


def _shown_rules(options: Options) -> dict[str, Any]:
    shown = {}
    for host, headers in options.headers.items():
        values = {one.name: HIDDEN if one.literals else one.template for one in headers if not one.on_request}
        shown[host] = [{"transform": {"headers": values}}] if headers else []
    return shown
