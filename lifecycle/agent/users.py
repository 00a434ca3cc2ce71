"""Who a request acts as, and where its relative paths start."""

from __future__ import annotations

import os
import pwd

from .frames import Message
from .session import Refusal


class Defaults:
    """The sandbox's settings, replaced by the host after each resume."""

    def __init__(self) -> None:
        self.user = "root"
        self.workdir: str | None = None
        self.env: dict[str, str] = {}


defaults = Defaults()


def account(request: Message) -> pwd.struct_passwd:
    name = request.get("user") or defaults.user
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise Refusal("unauthenticated", f"the sandbox has no user {name!r}") from None


def resolve(path: str | None, user: pwd.struct_passwd) -> str:
    """Relative paths start at the user's home. No path at all means the default directory."""
    path = path or defaults.workdir or "~"
    if path == "~" or path.startswith("~/"):
        path = "." + path[1:]
    return os.path.normpath(os.path.join(user.pw_dir, path))
