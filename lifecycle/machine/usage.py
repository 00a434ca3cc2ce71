"""How much of the node's disk one machine takes."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snapstore.serving import PageServer, View


def layer_bytes(server: "PageServer", view: "View") -> int:
    return folder_bytes(server.folder / "layers" / view.key[1])


def folder_bytes(folder: Path) -> int:
    """Of the files directly in it. They may come and go meanwhile."""
    total = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                total += entry.stat(follow_symlinks=False).st_blocks * 512
    return total


def dirtied_bytes(pid: int) -> int:
    """What a process has ever put in the page cache to be written; 0 if the kernel does not say."""
    try:
        found = re.search(r"^write_bytes: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
