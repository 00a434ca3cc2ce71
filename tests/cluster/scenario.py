"""Callers use sandboxes while nodes crash, stall and lose the store. It checks that:

1. at most one guest of a sandbox takes traffic, and one that has been replaced commits nothing;
2. nothing acknowledged is lost, and other work only when the record says so;
3. after a kill, nothing is left running or stored.

    PYTHONHASHSEED=0 python -m tests.cluster.scenario FIRST LAST [--without STEP]
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import logging
import os
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from lifecycle.errors import Missing
from lifecycle.records.models import CheckpointEntry, Options, Origin, Sandbox
from snapstore.errors import NotFound
from snapstore.formats import names
from tests.cluster.mutations import MUTATIONS
from tests.cluster.nodes import FAILURES, LEASE_S, Cluster, work_in
from tests.cluster.world import World, current

TIMEOUT_S = 3000
STEPS = 4
MAX_RUN_S = 900
ORIGIN = Origin(template="template", cpus=1, memory_mib=256, disk_mib=1)


def extends(work, earlier):
    return work[: len(earlier)] == earlier


class Caller:
    """Uses one sandbox, one request at a time, and remembers what it was promised."""

    def __init__(self, scenario, sandbox_id, work):
        self.scenario, self.cluster, self.id = scenario, scenario.cluster, sandbox_id
        self.seen = work
        self.floors = [work]
        """The sandbox never goes back beyond the first, but by a rollback whose answer was lost."""
        self.labelled = {}
        self.kill_sent = self.killed = False

    async def hold(self, act):
        async def request(member):
            async with member.node.owned.hold(self.id) as held:
                return await act(member, held)

        return await self.cluster.ask(request)

    def observe(self, work, record):
        assert not self.killed, f"{self.id} runs after its kill"
        assert any(extends(work, floor) for floor in self.floors), f"lost {self.floors}: it has {work}"
        told = record.recovered_from is not None or len(self.floors) > 1
        assert work == self.seen or told, f"lost {self.seen} in silence: it has {work}"
        self.seen = work

    def promise(self, snapshot, record):
        try:
            work = work_in(self.cluster.store.show(snapshot))
        except NotFound:
            if snapshot in self.cluster.flushed and self.is_thinned(snapshot):
                return  # The answer was so late that other callers' checkpoints have pushed this one out.
            raise AssertionError(f"lost {snapshot}: it was acknowledged, but is not in the store") from None
        self.observe(work, record)
        self.floors[0] = work

    def is_thinned(self, snapshot):
        stored = self.cluster.store.records.get(f"sandboxes/{self.id}")
        return snapshot not in {entry.id for entry in Sandbox.decode(stored.name, stored.value).checkpoints}

    async def connect(self, member, held):
        await member.node.lifecycle.connect(held, TIMEOUT_S, True)

    async def work(self):
        async def act(member, held):
            await self.connect(member, held)
            if (guest := member.serving(self.id)) is not None:
                self.observe(guest.work, member.node.owned.running[self.id].record)
                self.seen = guest.work = (*guest.work, str(next(self.cluster.serials)))
                self.scenario.serving[self.id] = guest

        await self.hold(self.once(act))

    def once(self, act):
        """A request that its caller has given up on must not change what the caller believes."""
        step = self.step

        async def unless_abandoned(member, held):
            if step == self.step:
                return await act(member, held)

        return unless_abandoned

    async def checkpoint(self):
        label = f"label-{next(self.cluster.serials)}"

        async def act(member, held):
            return (await member.node.history.checkpoint(held, label, None, True))[0], held.record

        entry, record = await self.hold(act)
        self.promise(entry.id, record)
        self.labelled[label] = self.seen

    async def pause(self):
        record = await self.hold(
            lambda member, held: member.node.lifecycle.pause_for_caller(held, True, False)
        )
        self.promise(record.head, record)

    async def rollback(self, label=None):
        if self.labelled:
            label = label or self.cluster.random.choice(list(self.labelled))
            self.floors.append(self.labelled[label])
            await self.hold(lambda member, held: member.node.history.rollback(held, label))
            self.floors[0] = self.seen = self.floors.pop()

    async def fork(self):
        async def act(member, held):
            return await member.node.history.fork(held, 1, TIMEOUT_S, None), held.record

        if len(self.scenario.callers) < 3:
            [child], record = await self.hold(act)
            if isinstance(child, BaseException):
                raise child
            self.promise(child.head, record)
            self.scenario.use(child.id, self.seen, STEPS // 2)

    async def kill(self):
        self.kill_sent = True
        with contextlib.suppress(Missing):
            await self.hold(lambda member, held: member.node.lifecycle.kill(held))
        self.killed = True

    async def run(self, steps):
        choose = self.cluster.random
        acts = [self.work, self.checkpoint, self.pause, self.rollback, self.fork, self.kill]
        for self.step in range(steps):
            for act in (self.work, *choose.choices(acts, (2, 8, 4, 3, 2, 0.5))):
                self.scenario.note(f"{act.__name__} {self.id}")
                try:
                    await act()
                    self.scenario.done[act.__name__] += 1
                except FAILURES as error:
                    self.scenario.note(f"{act.__name__} {self.id} failed: {error!r}")
                    assert self.kill_sent or "was not found" not in str(error), f"lost {self.id}"
                if self.kill_sent:
                    return
            await asyncio.sleep(choose.uniform(0, 1))

    async def check_promises(self):
        """With the faults over, and gc run."""
        self.step = None
        if self.kill_sent:
            return
        await self.work()
        for label in self.labelled:
            await self.rollback(label)
            await self.work()
            self.scenario.done["label restored"] += 1


class Scenario(logging.Handler):
    def __init__(self, world, folder):
        super().__init__()
        self.world, self.random, self.cluster = world, world.random, Cluster(world, folder)
        self.callers, self.tasks, self.trace, self.errors = [], [], [], []
        self.serving, self.done = {}, Counter()
        world.after_call = self.check_owners
        world.set_exception_handler(lambda _, what: self.fail(what.get("exception") or AssertionError(what)))
        world.outside(MAX_RUN_S, lambda: self.fail(AssertionError("the run never ends")))

    def fail(self, error):
        self.errors.append(error)
        self.main.cancel()

    def note(self, text):
        self.trace.append(f"{self.world.now:7.3f} {text}")

    def emit(self, record):
        process = current.get()
        self.note(f"  {process and process.name}: {record.getMessage()} {getattr(record, 'sandbox', '')}")
        if record.exc_info:
            self.fail(record.exc_info[1])

    def use(self, sandbox_id, work, steps):
        self.callers.append(caller := Caller(self, sandbox_id, work))
        self.tasks.append(asyncio.ensure_future(caller.run(steps)))

    def check_owners(self):
        for sandbox_id in self.serving:
            owners = [name for name, member in self.cluster.members.items() if member.serving(sandbox_id)]
            assert len(owners) <= 1, f"two owners: {owners} both serve {sandbox_id}"
        while self.cluster.commits:
            guest = self.cluster.commits.pop()
            newest = self.serving.get(guest.sandbox_id, guest)
            replaced = guest.serial < newest.serial and guest.process is not newest.process
            rivals = filter(None, (one.serving(guest.sandbox_id) for one in self.cluster.members.values()))
            replaced |= any(rival.process is not guest.process for rival in rivals)
            assert not replaced, f"two owners: a replaced guest of {guest.sandbox_id} has committed"

    async def create(self):
        async def source(_):
            return CheckpointEntry(id=self.cluster.template, time=0, kind="start"), ORIGIN

        with contextlib.suppress(*FAILURES):
            made = await self.cluster.ask(lambda one: one.node.lifecycle.create(source, Options(), TIMEOUT_S))
            self.use(made.id, (), STEPS)

    async def meddle(self):
        """Another caller of the same sandboxes, whose requests race the first one's."""
        while True:
            await asyncio.sleep(self.random.uniform(0.5, 6))
            if self.callers:
                caller = self.random.choice(self.callers)
                with contextlib.suppress(*FAILURES):
                    if self.random.random() < 0.5:
                        await caller.hold(lambda member, held: member.node.lifecycle.pause(held))
                    await caller.hold(caller.connect)

    async def disturb(self):
        while True:
            await asyncio.sleep(self.random.uniform(0.3, 5))
            members = [member for member in self.cluster.members.values() if member.ready]
            members += 3 * [member for member in members if member.node.owned.running]
            if members:
                member, seconds = self.random.choice(members), self.random.uniform(0.5, 2.5 * LEASE_S)
                fault = self.random.choice(("crash", "stall", "stall", "cut off", "drain"))
                self.world.faults[fault] += 1
                self.note(f"{fault} {member.name} for {seconds:.1f} s")
                if fault == "stall":
                    member.process.stall(seconds)
                elif fault == "cut off":
                    member.process.cut_off_until = self.world.now + seconds
                else:
                    member.ready = False
                    self.restarts.append(asyncio.ensure_future(self.restart(member, fault, seconds)))

    async def restart(self, member, fault, seconds):
        async def drain():
            await member.node.drain()
            await member.node.close()

        if fault == "drain":
            await member.process.spawn(drain())
        member.process.crash()
        await asyncio.sleep(seconds)
        await self.cluster.boot(member.name)

    async def run(self):
        cluster, self.restarts = self.cluster, []
        await asyncio.gather(*map(cluster.boot, "abc"[: self.random.choice((2, 3))]))
        background = [asyncio.ensure_future(job()) for job in (self.meddle, self.disturb)]
        await asyncio.gather(*(self.create() for _ in range(self.random.choice((1, 1, 2)))))
        while self.tasks:
            await self.tasks.pop()
        for task in background:
            task.cancel()
        self.note("the faults are over")
        self.world.fault_chance = 0
        await asyncio.gather(*self.restarts)
        calm = max(
            max(one.process.stalled_until, one.process.cut_off_until) for one in cluster.members.values()
        )
        await asyncio.sleep(
            max(calm, self.world.all_landed_at, self.world.now) - self.world.now + LEASE_S / 2
        )
        cluster.store.gc()
        for caller in self.callers:
            for member in cluster.members.values():
                member.node.capacity._max_sandboxes = 100
            await caller.check_promises()
        await self.check_nothing_is_left()

    async def check_nothing_is_left(self):
        cluster, known = self.cluster, {caller.id: caller for caller in self.callers}
        # Also those whose create was reported as failed, which would otherwise wait for their timeout.
        for record in cluster.store.records.list("sandboxes/"):
            sandbox_id = Sandbox.decode(record.name, record.value).id
            await (known.get(sandbox_id) or Caller(self, sandbox_id, ())).kill()

        def left():
            guests = [g.sandbox_id for g in cluster.guests if not (g.stopped or g.process.dead)]
            branches = [b.name for one in cluster.members.values() for b in one.store.list()]
            promised = [one.name for one in cluster.members.values() if one.node.capacity.memory_mib]
            records = [n for n in cluster.store.records.names() if not n.startswith(("nodes/", "upkeep"))]
            return [*guests, *(name for name in branches if name != "template"), *promised, *records]

        for _ in range(400):
            if not left():
                break
            await asyncio.sleep(1)
        assert not left(), f"left after a kill: {left()}"
        cluster.store.gc()
        assert cluster.store.stats().snapshots == 1, "left after a kill: snapshots"


def simulate(seed, trace=False):
    world, logger = World(seed), logging.getLogger("lifecycle")
    random.seed(seed)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder,
        mock.patch("secrets.token_hex", lambda count: world.random.randbytes(count).hex()),
        # Virtual time is free, but each look at the clock is not.
        mock.patch("lifecycle.node.supervisor.TICK_S", 0.35),
    ):
        scenario = Scenario(world, Path(folder))
        logger.handlers, logger.propagate = [scenario], False
        try:
            scenario.main = world.create_task(scenario.run())
            world.run_until_complete(scenario.main)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            scenario.errors.append(error)
        errors = list(scenario.errors)
        for member in scenario.cluster.members.values():
            member.process.crash()
        while tasks := asyncio.all_tasks(world):
            for task in tasks:
                task.cancel()
            world.run_until_complete(asyncio.wait(tasks))
        world.close()
    if trace:
        print(*scenario.trace, sep="\n")
    if errors:
        error = errors[0]
        error.add_note(f"To see what happened, run the same command with: {seed} {seed + 1} --trace")
        raise error
    return scenario


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--without", choices=MUTATIONS, help="leave out a safety step")
    parser.add_argument("--trace", action="store_true", help="print what happened")
    args = parser.parse_args()
    logging.getLogger("lifecycle").setLevel("INFO" if args.trace else "WARNING")
    # Checking the same few names again and again would take a fifth of the time.
    for pure in ("quote", "unquote", "is_ours", "check_record"):
        setattr(names, pure, functools.lru_cache(1024)(getattr(names, pure)))
    gc.freeze()
    done = Counter()
    with MUTATIONS[args.without]() if args.without else contextlib.nullcontext():
        for seed in range(args.first, args.last):
            scenario = simulate(seed, args.trace)
            done += scenario.done + scenario.world.faults
    print(f"{args.last - args.first} seeds found nothing:", dict(done))


if __name__ == "__main__":
    main()
