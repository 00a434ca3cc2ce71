"""Watching directories with inotify: as a stream, or as a watcher that is polled."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections import deque

from . import libc, loop, users
from .files import Describer, printable
from .frames import Message
from .session import Refusal, Stream
from .uploads import DRAFT_PREFIX

MAX_WATCHERS = 100
MAX_UNREAD_EVENTS = 16384

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _OVERFLOW, _IGNORED, _IS_FOLDER = 0x400, 0x4000, 0x8000, 0x40000000
_TYPES = {
    _CREATE: "EVENT_TYPE_CREATE",
    _MOVED_TO: "EVENT_TYPE_CREATE",
    _MODIFY: "EVENT_TYPE_WRITE",
    _DELETE: "EVENT_TYPE_REMOVE",
    _DELETE_SELF: "EVENT_TYPE_REMOVE",
    _MOVED_FROM: "EVENT_TYPE_RENAME",
    _ATTRIB: "EVENT_TYPE_CHMOD",
}
_READ_BYTES = 16384
_MASK = sum(_TYPES)
_ONLY_NAMED_FILES = 0x4000000  # IN_EXCL_UNLINK, which hides the drafts of uploads.
_EVENT = struct.Struct("iIII")
_NETWORK_TYPES = ("nfs", "nfs4", "cifs", "smb3", "smbfs", "fuse", "fuseblk")

_polled: dict[str, Watcher] = {}


class Watcher:
    def __init__(self, request: Message) -> None:
        self._root = users.resolve(request["path"], users.account(request))
        self._recursive = request["recursive"]
        self._describer = Describer() if request["entries"] else None
        os.scandir(self._root).close()
        if not request["network_mounts"] and _on_network_mount(self._root):
            raise Refusal(
                "invalid_argument", f"{self._root} is on a network mount; pass allow_network_mounts"
            )
        self._inotify = loop.Descriptor(libc.call("inotify_init1", os.O_CLOEXEC))
        self._folders: dict[int, str] = {}
        self._events: deque[Message] = deque()
        self._failure: Exception | None = None
        self._reader: loop.Task | None = None
        self.changed = loop.Change()

    async def begin(self) -> None:
        try:
            await self._add("", announce=False)
        except BaseException:
            self.close()
            raise
        self._reader = loop.Task(self._read())

    def take(self) -> list[Message]:
        """Return the new events. A watcher that has lost some says so once the rest are taken."""
        if self._failure is not None and not self._events:
            raise self._failure
        events = list(self._events)
        self._events.clear()
        return events

    def close(self) -> None:
        if self._reader is not None:
            self._reader.cancel()
        self._inotify.close()

    async def _add(self, top: str, *, announce: bool) -> None:
        """`announce` reports what was made in a new folder before its watch began."""
        pending = [top]
        while pending:
            folder = pending.pop()
            path = os.path.join(self._root, folder)
            try:
                mask = _MASK | _ONLY_NAMED_FILES
                watch = libc.call("inotify_add_watch", self._inotify.fd, os.fsencode(path), mask)
                self._folders[watch] = folder
                for child in list(os.scandir(path)) if self._recursive else ():
                    name = os.path.join(folder, child.name)
                    if announce:
                        self._record(name, _CREATE)
                    if child.is_dir(follow_symlinks=False):
                        pending.append(name)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise Refusal("resource_exhausted", "fs.inotify.max_user_watches is used up") from None
                if not folder or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    error.filename = path
                    raise
            await loop.turn

    def _forget(self, top: str) -> None:
        for watch, folder in list(self._folders.items()):
            if folder == top or folder.startswith(top + "/"):
                del self._folders[watch]
                with contextlib.suppress(OSError):
                    libc.call("inotify_rm_watch", self._inotify.fd, watch)

    async def _read(self) -> None:
        draft_cookie = 0
        try:
            while True:
                data = await self._inotify.read(_READ_BYTES)
                offset = 0
                while offset < len(data):
                    watch, mask, cookie, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                    # An upload over a file is reported as a write, and not as the renaming of its draft.
                    if name.startswith(DRAFT_PREFIX):
                        draft_cookie = cookie
                    elif not (cookie and cookie == draft_cookie):
                        await self._handle(watch, mask, name)
                await (self._inotify.gather() if len(data) < _READ_BYTES // 2 else loop.turn)
        except (OSError, Refusal) as error:
            self._failure = error
            self._inotify.close()
            self.changed.wake()

    async def _handle(self, watch: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            raise Refusal("data_loss", "the kernel dropped events; watch again")
        folder = self._folders.get(watch)
        if mask & _IGNORED:
            self._folders.pop(watch, None)
        # What happens to a subfolder itself is reported by its parent's watch.
        if folder is None or mask & _MASK not in _TYPES or (folder and not name):
            return
        nameless = name.startswith("#") and name[1:].isdigit()  # As Linux calls a draft.
        name = os.path.join(folder, name) or "."
        if nameless and mask & _ATTRIB and not os.path.lexists(os.path.join(self._root, name)):
            return
        self._record(name, mask & _MASK)
        if self._recursive and mask & _IS_FOLDER:
            if mask & (_CREATE | _MOVED_TO):
                await self._add(name, announce=bool(mask & _CREATE))
            elif mask & _MOVED_FROM:
                self._forget(name)

    def _record(self, name: str, kind: int) -> None:
        if len(self._events) >= MAX_UNREAD_EVENTS:
            raise Refusal("data_loss", f"over {MAX_UNREAD_EVENTS} events went unread; watch again")
        event: Message = {"name": printable(name), "type": _TYPES[kind]}
        if self._describer is not None and kind not in (_DELETE, _DELETE_SELF, _MOVED_FROM):
            with contextlib.suppress(OSError):
                event["entry"] = self._describer.entry(os.path.normpath(os.path.join(self._root, name)))
        self._events.append(event)
        self.changed.wake()


def _on_network_mount(path: str) -> bool:
    device = os.stat(path).st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        for fields in map(str.split, mounts):
            if fields[2] == wanted:
                return fields[fields.index("-") + 1].partition(".")[0] in _NETWORK_TYPES
    return False


async def follow(stream: Stream, request: Message) -> None:
    watcher = Watcher(request)
    await watcher.begin()
    try:
        await stream.note({})
        while True:
            events = watcher.take()
            if not events:
                await watcher.changed
            for event in events:
                await stream.note(event)
    finally:
        watcher.close()


async def create(stream: Stream, request: Message) -> Message:
    if len(_polled) >= MAX_WATCHERS:
        raise Refusal("resource_exhausted", f"a sandbox may have {MAX_WATCHERS} watchers; stop some")
    watcher = Watcher(request)
    await watcher.begin()
    name = os.urandom(8).hex()
    _polled[name] = watcher
    return {"watcherId": name}


def _select(request: Message) -> Watcher:
    if request["watcher"] not in _polled:
        raise Refusal("not_found", f"watcher {request['watcher']} not found")
    return _polled[request["watcher"]]


async def poll(stream: Stream, request: Message) -> Message:
    return {"events": _select(request).take()}


async def remove(stream: Stream, request: Message) -> Message:
    _select(request).close()
    del _polled[request["watcher"]]
    return {}
