"""A node's view of the templates, off the event loop: look-ups that callers share, and upkeep."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

from lifecycle.callers import DEFAULT_TEAM
from lifecycle.egress.egress import Egress
from lifecycle.errors import BadRequest, Building, Missing
from lifecycle.images.programs import Progress
from lifecycle.machine import Host
from lifecycle.machine.vmm import Shape
from lifecycle.records.registry import read
from lifecycle.settings import NodeSettings
from lifecycle.tasks import Tasks
from lifecycle.templates.build import Site
from lifecycle.templates.builds import Builds
from lifecycle.templates.cache import BuildCache
from lifecycle.templates.history import Histories, History
from lifecycle.templates.names import BUILD_ID, DEFAULT_TAG, Name, parse_name
from lifecycle.templates.recipe import BUILT_IN
from lifecycle.templates.records import Template
from lifecycle.templates.templates import Templates
from snapstore.errors import NotFound, SnapstoreError

log = logging.getLogger(__name__)

BUILD_PATIENCE_S = 55
"""Just under the SDK's 60 s, so that its caller reads why there is no sandbox yet."""
COUNT_INTERVAL_S = 300
"""Creates are counted in memory and stored this often, so that a create costs no write for it."""


class Room(Protocol):
    """A node's capacity for guests."""

    async def reserve(self, guest_id: str, memory_mib: int, team: str) -> None: ...

    def give_back(self, guest_id: str) -> None: ...


class Catalogue:
    def __init__(self, host: Host, egress: Egress, room: Room, node: str, settings: NodeSettings) -> None:
        self._host, self._egress, self._room, self._settings = host, egress, room, settings
        self._loop = asyncio.get_running_loop()
        options = settings.templates
        cache, bounds = (
            BuildCache(host.store, options.cache_age_s),
            Shape(options.max_cpus, options.max_memory_mib),
        )
        self.stored = Templates(host, self._site, cache, bounds)
        self.histories = Histories(host.store)
        self.builds = Builds(self.histories, node, options.max_builds)
        self._resolving: dict[object, asyncio.Task[Template]] = {}
        self._progress: dict[object, str] = {}
        self._spawns = Counter[tuple[str, str]]()
        self._last_spawned: dict[tuple[str, str], float] = {}
        self._loops = Tasks()

    def open(self) -> None:
        self._loops.spawn(self._keep_sweeping(), "expiring the build cache")
        self._loops.spawn(self._keep_counting(), "counting creates")

    async def close(self) -> None:
        await self._loops.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.store_counts(), 2)

    async def resolve(
        self,
        name: str,
        unusable: str | None,
        team: str = DEFAULT_TEAM,
        cpus: int | None = None,
        memory_mib: int | None = None,
    ) -> Template:
        """Callers share one look-up, since it may turn into a build."""
        key = (team, name, cpus, memory_mib)

        def progress(line: str) -> None:
            if not line.startswith(" "):
                self._progress[key] = line
                log.info("%s", line, extra={"template": name})

        def finish(task: asyncio.Task[Template]) -> None:
            del self._resolving[key]
            if self._progress.pop(key, None) and not task.cancelled() and task.exception():
                log.error("the build failed: %s", task.exception(), extra={"template": name})

        if key not in self._resolving:
            work = asyncio.to_thread(self._resolve, name, progress, unusable, team, cpus, memory_mib)
            self._resolving[key] = asyncio.create_task(work)
            self._resolving[key].add_done_callback(finish)
        try:
            return await asyncio.wait_for(asyncio.shield(self._resolving[key]), BUILD_PATIENCE_S)
        except TimeoutError:
            follow = f", or follow it with `snapbox template build {name}`" if name in BUILT_IN else ""
            raise Building(
                f"template {name} is being built on first use ({self._progress.get(key, 'waiting')}). "
                f"Try again shortly{follow}"
            ) from None
        except NotFound as error:
            raise Missing(str(error).replace("no template named", "no template or snapshot named")) from None

    async def all(self, team: str = DEFAULT_TEAM) -> list[Template]:
        return await read(lambda: self.stored.list(team))

    async def has(self, text: str, team: str) -> bool:
        """Whether a build of the team's has this name and tag."""
        with contextlib.suppress(NotFound):
            name = parse_name(text, team)
            return (
                name.team == team
                and (await read(lambda: self.stored.records.get(name))).tagged(name.tag) is not None
            )
        return False

    async def delete(self, text: str, team: str = DEFAULT_TEAM) -> None:
        """With a tag, only that tag goes. `NAME:default` is the whole template, if that has no other tag."""

        def delete() -> None:
            name = parse_name(text, team)
            if name.team != team:
                raise NotFound(text)
            if name.tag == DEFAULT_TAG:
                listed = self.stored.records.get(name)
                if any(listed.details_of(build).tags.keys() - {DEFAULT_TAG} for build in listed.builds):
                    raise BadRequest(
                        f"the tag {DEFAULT_TAG} cannot be removed, and {name.name} has other tags; "
                        f"to delete them all, delete {name.name}"
                    )
            elif name.tag is not None:
                return self.stored.remove_tags(name, [name.tag])
            if not (self.stored.records.delete(name) | self.histories.delete(name)):
                raise NotFound(text)

        try:
            await asyncio.to_thread(delete)
        except NotFound:
            raise Missing(f"there is no template or snapshot named {text[:200]!r}") from None

    def count_create(self, team: str, template: str) -> None:
        key = (team, template.partition(":")[0])
        self._spawns[key] += 1
        self._last_spawned[key] = time.time()

    async def store_counts(self) -> None:
        spawns, self._spawns, times, self._last_spawned = self._spawns, Counter(), self._last_spawned, {}

        def add(key: tuple[str, str], history: History) -> None:
            history.spawn_count += spawns[key]
            history.last_spawned = max(history.last_spawned or 0, times[key])

        def store() -> None:
            for key in spawns:
                # The name may be a snapshot's, or that of a template which has since been deleted.
                with contextlib.suppress(SnapstoreError):
                    name = parse_name(key[1], key[0])
                    if name.name in BUILT_IN or self.stored.records.get(name).builds:
                        self.histories.change(name, functools.partial(add, key))

        if spawns:
            await asyncio.to_thread(store)

    def _resolve(
        self,
        text: str,
        progress: Progress,
        unusable: str | None,
        team: str,
        cpus: int | None,
        memory_mib: int | None,
    ) -> Template:
        name = parse_name(text, team)
        if (
            name.team == team
            and BUILD_ID.fullmatch(name.tag or "")
            and (before := self._before_failure(name))
        ):
            return before
        return self.stored.resolve(
            text, progress, unusable=unusable, team=team, cpus=cpus, memory_mib=memory_mib
        )

    def _before_failure(self, name: Name) -> Template | None:
        """The snapshot of the last good step of a build that failed."""
        if not any(attempt.id == name.tag for attempt in self.histories.get(name).attempts):
            return None
        stored = self.histories.log(str(name.tag))
        if stored.before is None:
            return None
        try:
            fits = not self._host.refusal(self._host.store.show(stored.before.snapshot))
        except NotFound:
            raise NotFound(
                f"the steps of the failed build {name} have expired from the build cache"
            ) from None
        changes = {"name": str(name), "user": stored.user, "workdir": stored.workdir, "memory": fits}
        return stored.before.model_copy(update=changes)

    @contextlib.contextmanager
    def _site(
        self, build_id: str, team: str, memory_mib: int, network: dict[str, Any] | None
    ) -> Iterator[Site]:
        """Called in a build's thread. The audit log knows the guest by the build's id."""
        guest_id, loop = f"build-{build_id}", self._loop

        async def give_back() -> None:
            self._room.give_back(guest_id)

        asyncio.run_coroutine_threadsafe(self._room.reserve(guest_id, memory_mib, team), loop).result()
        try:
            link = asyncio.run_coroutine_threadsafe(
                self._egress.attach(guest_id, network, team=team), loop
            ).result()
            try:
                yield Site(link.namespace, self._egress.ca_pem)
            finally:
                asyncio.run_coroutine_threadsafe(link.close(), loop).result()
        finally:
            asyncio.run_coroutine_threadsafe(give_back(), loop).result()

    async def _keep_sweeping(self) -> None:
        while interval_s := self._settings.upkeep_interval_s:
            await asyncio.sleep(interval_s)
            try:
                await asyncio.to_thread(self.stored.cache.sweep)
            except SnapstoreError as error:
                log.warning("cannot expire the build cache: %s", error)

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(COUNT_INTERVAL_S)
            await self.store_counts()
