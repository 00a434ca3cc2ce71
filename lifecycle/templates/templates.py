"""Finds the snapshot that a template's name stands for on this node, and builds templates. Calls block."""

import contextlib
import functools
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lifecycle.callers import DEFAULT_TEAM
from lifecycle.images.programs import Progress, quiet
from lifecycle.machine import Host, shape_of
from lifecycle.machine.description import difference
from lifecycle.machine.vmm import Shape
from lifecycle.settings import TemplateSettings
from lifecycle.templates import build
from lifecycle.templates.build import Built, Site, Sites
from lifecycle.templates.cache import BuildCache, hold
from lifecycle.templates.chain import Chain
from lifecycle.templates.guest import BuildGuest
from lifecycle.templates.log import BuildLog
from lifecycle.templates.names import DEFAULT_TAG, Name, new_name, parse_name
from lifecycle.templates.recipe import BUILT_IN, Recipe, TemplateError, built_in_digest
from lifecycle.templates.records import (
    Build,
    BuildList,
    Details,
    Template,
    TemplateRecords,
    Variant,
    new_branch,
)
from lifecycle.templates.stepwise import Parent, Plan, StepBuilder
from snapstore.errors import InvalidInput, NotFound, SnapstoreError

MAX_VARIANTS = 32
MEMORY_STEP_MIB = 128


@dataclass(frozen=True)
class Order:
    """Who asked for a build, and how its result is to be listed."""

    name: Name
    tags: Sequence[str] = (DEFAULT_TAG,)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    asked: float = field(default_factory=time.time)
    network: dict[str, Any] | None = None
    max_cpus: int | None = None
    max_memory_mib: int | None = None


class StepFailed(TemplateError):
    def __init__(self, message: str, before: Template) -> None:
        super().__init__(message)
        self.before = before
        """The guest as the last good step left it."""


class Templates:
    def __init__(
        self,
        host: Host,
        sites: Sites | None = None,
        cache: BuildCache | None = None,
        bounds: Shape | None = None,
    ) -> None:
        """`bounds` is the largest guest that the operator allows."""
        self._host, self._store = host, host.store
        self._bounds = bounds or Shape(TemplateSettings.max_cpus, TemplateSettings.max_memory_mib)
        self._sites: Sites = sites or (
            lambda build_id, team, memory_mib, network: contextlib.nullcontext(Site())
        )
        self.records = TemplateRecords(host.store)
        self.cache = cache or BuildCache(host.store)
        self._locks = weakref.WeakValueDictionary[object, threading.Lock]()
        self._guard = threading.Lock()

    def resolve(
        self,
        text: str,
        progress: Progress = quiet,
        *,
        unusable: str | None = None,
        team: str = DEFAULT_TEAM,
        cpus: int | None = None,
        memory_mib: int | None = None,
    ) -> Template:
        """The template to start from. What this node cannot load, or in another size, is built first.

        `unusable` names a snapshot that has failed to load though it seemed fit.
        """
        name, listed, found = self._choose(text, team, progress, unusable)
        details, template = listed.details_of(found), listed.template_of(found)
        template.name = str(name) if name.team == team or name.name in BUILT_IN else f"{name.team}/{name}"
        own = Shape(template.cpus, template.memory_mib)
        shape = Shape(
            own.cpus if cpus is None else cpus, own.memory_mib if memory_mib is None else memory_mib
        )
        if shape == own and (
            details.launch is None or (self._fits(found.host) and template.snapshot != unusable)
        ):
            return template
        if shape != own:
            self.check_bounds(*shape)
            _check_size(template, details, shape)
        variant = self._variant_of(details, shape, unusable)
        if variant is None:
            with self._alone((found.branch, shape)):
                newer = self.records.get(name).details.get(found.branch, details)
                variant = self._variant_of(newer, shape, unusable)
                variant = variant or self._build_variant(name, found, details, shape, unusable, progress)
        return template.model_copy(update={"snapshot": variant.snapshot, **shape._asdict()})

    def locate(self, text: str, team: str) -> tuple[Name, BuildList]:
        """The record that a name leads to: the team's own, another team's public one, or a built-in one."""
        name = parse_name(text, team)
        listed = self.records.get(name)
        if (
            name.team != team
            and not listed.public
            and (name.team != DEFAULT_TEAM or name.name not in BUILT_IN)
        ):
            raise NotFound(f"there is no template named {text!r}")
        if name.name in BUILT_IN and name.team != DEFAULT_TEAM and listed.tagged(name.tag) is None:
            name = name._replace(team=DEFAULT_TEAM)
            listed = self.records.get(name)
        return name, listed

    def build(self, name: str | Order, recipe: Recipe, progress: Progress = quiet) -> Template:
        """From packages or a tarball. It takes its tags from earlier builds once it has succeeded."""
        order = name if isinstance(name, Order) else Order(*new_name(name, DEFAULT_TEAM))
        recipe.check()
        self.check_bounds(recipe.cpus, recipe.memory_mib)
        return self._build_recipe(order, recipe, None, progress)

    def build_in_steps(self, order: Order, plan: Plan, log: BuildLog) -> Template:
        """From an image or another template. Raises `StepFailed` if there is a snapshot to look into."""
        recipe, team = plan.recipe, order.name.team
        recipe.check()
        self.check_bounds(recipe.cpus, recipe.memory_mib)
        log.step = "base"
        parent = self._parent(plan, team, log)
        site = self._sites(order.id, team, recipe.memory_mib, order.network)
        with Chain(self._host, self.cache, team, Shape(recipe.cpus, recipe.memory_mib), site, log) as chain:
            builder = StepBuilder(
                self._host, chain, plan, functools.partial(self.cache.fetch_file, team), log
            )

            def as_template(snapshot: str) -> Template:
                state, shape = builder.state, shape_of(self._store.show(snapshot))
                return Template(
                    name=order.name.name,
                    snapshot=snapshot,
                    **shape._asdict(),
                    disk_mib=state.disk_mib,
                    env=state.env,
                    created=time.time(),
                    built_in=False,
                    user=state.user,
                    workdir=state.workdir,
                )

            try:
                built = builder.build(parent)
            except TemplateError as error:
                if chain.head is None:
                    raise
                before = as_template(chain.head)
                before.env = builder.state.arguments | before.env
                raise StepFailed(str(error), before) from None
            with self._new_branch(order.name) as branch:
                hold(self._store, chain.holder, branch, [built.before_start])
        template = as_template(built.snapshot)
        self._publish(order, template, branch, None, built, launch=builder.launch)
        return template

    def list(self, team: str = DEFAULT_TEAM) -> list[Template]:
        """Those that have been built, by name."""
        found = sorted(self.records.of_team(team).items())
        return [listed.template_of(listed.tagged(None) or listed.builds[0]) for _, listed in found]

    def delete(self, text: str, team: str = DEFAULT_TEAM) -> None:
        """Sandboxes made from it are not affected. A built-in one is built again at its next use."""
        name = parse_name(text, team)
        if name.team != team or not self.records.delete(name):
            raise NotFound(f"there is no template named {text!r}")

    def assign_tags(self, name: Name, tags: Sequence[str]) -> str:
        """Points tags at the build that `name` stands for, and returns that build's id."""

        def assign(listed: BuildList) -> str:
            if (found := listed.tagged(name.tag)) is None:
                raise NotFound(f"there is no template named {str(name)!r}")
            if found.digest:
                raise InvalidInput(f"{name.name} is built in, and has no tags; build a template on top of it")
            listed.assign(found, [*tags])
            return listed.details_of(found).id

        return self.records.change(name, assign, "its last tag was moved")

    def remove_tags(self, name: Name, tags: Sequence[str]) -> None:
        """A build that is left with no tag is deleted."""

        def remove(listed: BuildList) -> None:
            held = [listed.details_of(build).tags for build in listed.builds if not build.digest]
            if not [own.pop(tag) for own in held for tag in tags if tag in own]:
                raise NotFound(f"there is no template named {name.name!r} with the tag {', '.join(tags)}")

        self.records.change(name, remove, "its last tag was removed")

    def set_public(self, name: Name, public: bool) -> None:
        def publish(listed: BuildList) -> None:
            if not listed.builds:
                raise NotFound(f"there is no template named {name.name!r}")
            listed.public = public

        self.records.change(name, publish, "")

    def check_bounds(self, cpus: int, memory_mib: int) -> None:
        if cpus > self._bounds.cpus:
            raise InvalidInput(f"a sandbox may have at most {self._bounds.cpus} processors here, not {cpus}")
        if memory_mib > self._bounds.memory_mib:
            raise InvalidInput(
                f"a sandbox may have at most {self._bounds.memory_mib} MiB of memory here, not {memory_mib}"
            )
        Recipe(cpus=cpus, memory_mib=memory_mib).check()

    def _choose(
        self, text: str, team: str, progress: Progress, unusable: str | None
    ) -> tuple[Name, BuildList, Build]:
        """The build that a name stands for. A built-in template is built if no build of it fits this node."""
        name, listed = self.locate(text, team)
        found = self._usable(name, listed, unusable)
        if found is None and name.name in BUILT_IN and name.tag in (None, DEFAULT_TAG):
            with self._alone(name.name):
                if self._usable(name, self.records.get(name), unusable) is None:
                    progress(f"Building the template {name.name}, which is done once")
                    self._build_recipe(Order(name), BUILT_IN[name.name], built_in_digest(name.name), progress)
            found = self._usable(name, listed := self.records.get(name), unusable)
        if found is None:
            tags = sorted(tag for build in listed.builds for tag in listed.details_of(build).tags)
            hint = f"; {name.name} has the tags {', '.join(tags)}" if tags else ""
            raise NotFound(f"there is no template named {text!r}{hint}")
        if found.digest:
            listed.details_of(found).launch = build.launch_of(BUILT_IN[name.name])
        return name, listed, found

    def _usable(self, name: Name, listed: BuildList, unusable: str | None) -> Build | None:
        found = listed.tagged(name.tag)
        if found is None or found.digest is None:
            return found
        wanted = (name.name in BUILT_IN and built_in_digest(name.name), self._host.fingerprint)
        fit = (b for b in listed.builds if (b.digest, b.host) == wanted and b.template.snapshot != unusable)
        return next(fit, None)

    def _parent(self, plan: Plan, team: str, progress: Progress) -> Parent | None:
        if plan.parent is None:
            return None
        _, listed, found = self._choose(plan.parent, team, progress, None)
        if plan.recipe.kernel or plan.disk_mib not in (None, found.template.disk_mib):
            raise InvalidInput(
                f"a build on the template {plan.parent} has that one's kernel and size of disk"
            )
        return Parent(found.template, listed.details_of(found))

    def _fits(self, host: dict[str, str]) -> bool:
        return difference(self._host.fingerprint, host) is None

    def _variant_of(self, details: Details, shape: Shape, unusable: str | None) -> Variant | None:
        sized = (v for v in details.variants if (v.cpus, v.memory_mib) == shape and v.snapshot != unusable)
        return next((variant for variant in sized if self._fits(variant.host)), None)

    def _build_recipe(self, order: Order, recipe: Recipe, digest: str | None, progress: Progress) -> Template:
        with (
            self._new_branch(order.name) as branch,
            self._sites(order.id, order.name.team, recipe.memory_mib, order.network) as site,
        ):
            # A built-in recipe needs no network, but takes the certificate to spare its sandboxes that.
            site = site._replace(namespace=None) if digest else site
            built = build.build_recipe(self._host, recipe, branch, site, digest is not None, progress)
        template = Template(
            name=order.name.name,
            snapshot=built.snapshot,
            cpus=recipe.cpus,
            memory_mib=recipe.memory_mib,
            disk_mib=recipe.disk_mib,
            env=dict(recipe.env),
            created=time.time(),
            built_in=digest is not None,
        )
        self._publish(order, template, branch, digest, built, launch=build.launch_of(recipe))
        return template

    def _build_variant(
        self,
        name: Name,
        found: Build,
        details: Details,
        shape: Shape,
        unusable: str | None,
        progress: Progress,
    ) -> Variant:
        """Boots the build's disk, runs its start command, and keeps the result beside the build."""
        assert details.launch is not None
        host, template = self._host, found.template
        progress(
            f"Booting {name} with {shape.cpus} processors and {shape.memory_mib} MiB, which is done once"
        )
        with (
            self._new_branch(name) as branch,
            self._sites(str(uuid.uuid4()), name.team, shape.memory_mib, details.network) as site,
        ):
            settings = site.settings(template.env, details.user, details.workdir)
            disk = self._store.fork(details.before_start or template.snapshot, branch)
            machine = host.boot_disk(
                disk, shape, None if found.digest else site.namespace, build.kernel_options(shape)
            )
            with BuildGuest(machine, settings, booted=True) as guest:
                snapshot = build.start_and_save(guest, details.launch, template.env, branch, progress)
            build.try_snapshot(
                host, snapshot, settings, BUILT_IN[name.name].rehearsal if found.digest else None, progress
            )
            self._store.forget(branch, keep_last=1)
        new = Variant(snapshot=snapshot, branch=branch, host=host.fingerprint, **shape._asdict())

        def keep(listed: BuildList) -> Variant:
            present = next((listed.details_of(b) for b in listed.builds if b.branch == found.branch), None)
            if present is None:
                raise NotFound(
                    f"the template {name} was deleted or replaced while it was booted for this size"
                )
            # Another node may have been quicker.
            if first := self._variant_of(present, shape, unusable):
                return first
            present.variants = [new, *(v for v in present.variants if v.snapshot != unusable)][:MAX_VARIANTS]
            return new

        return self.records.change(
            name, keep, "the template has another build for that size and host", branch
        )

    def _publish(
        self, order: Order, template: Template, branch: str, digest: str | None, built: Built, **more: Any
    ) -> None:
        new = Build(template=template, branch=branch, host=self._host.fingerprint, digest=digest)
        asked = {key: getattr(order, key) for key in ("id", "asked", "network", "max_cpus", "max_memory_mib")}
        details = Details(
            **asked, **more, before_start=built.before_start, user=template.user, workdir=template.workdir
        )
        self.records.change(
            order.name,
            lambda listed: listed.add(new, details.model_copy(deep=True), order.tags),
            "a newer build took its place",
            branch,
        )

    @contextlib.contextmanager
    def _new_branch(self, name: Name) -> Iterator[str]:
        """Deleted again if the block fails."""
        branch = new_branch(name)
        try:
            yield branch
        except BaseException:
            with contextlib.suppress(SnapstoreError):
                self._store.delete(branch)
            raise

    def _alone(self, key: object) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())


def _check_size(template: Template, details: Details, shape: Shape) -> None:
    name = template.name
    if details.launch is None:
        raise InvalidInput(
            f"{name} was built by a release that did not record its start command, so it has one size: "
            f"{template.cpus} processors and {template.memory_mib} MiB. Build it again to have others"
        )
    if shape.memory_mib != template.memory_mib and shape.memory_mib % MEMORY_STEP_MIB:
        raise InvalidInput(f"memoryMB must be a multiple of {MEMORY_STEP_MIB}, not {shape.memory_mib}")
    if shape.cpus > (details.max_cpus or shape.cpus):
        raise InvalidInput(f"{name} was built for at most {details.max_cpus} processors")
    if shape.memory_mib > (details.max_memory_mib or shape.memory_mib):
        raise InvalidInput(f"{name} was built for at most {details.max_memory_mib} MiB of memory")
