"""Actors that run real code one request at a time, in an order and with faults that a seed decides."""

import random
import threading

from snapstore.errors import Conflict, Denied, Unavailable
from snapstore.host import Done, Host
from tests.support.memory import MemoryBackend, version_of

LIST_PAGE = 2


class Crash(BaseException):
    """The actor's process is gone. Whatever it tries while unwinding fails the same way."""


class Failed(Done):
    def result(self):
        raise self._value

    def exception(self):
        return self._value


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.store = MemoryBackend()
        self.trace = []
        self.step = 0
        self.clock_s = 0.0
        self.wall_s = 1e9
        self.late = []
        self.faults = dict.fromkeys(("crash", "stall", "lost reply", "late", "duplicate"), 0)
        self._actors = []
        self._finished = threading.Semaphore(0)
        self._failures = []
        # Seeds differ in temper too: some have few faults and long turns, others the reverse.
        self._switch_chance = self.random.choice((0.05, 0.2, 0.6))
        self._fault_chance = self.random.choice((0, 0.004, 0.015))
        self._stall_chance = self.random.choice((0.01, 0.04))
        # Most races need a swap that was decided on before a collection, and arrives after it.
        self.slow_swap_chance = self.random.choice((0, 0.1, 0.3))

    def run(self, scripts):
        """Run `script(actor)` for each, interleaved, and raise the first failure."""
        self._actors = [Actor(self, name) for name in scripts]
        threads = [threading.Thread(target=self._main, args=(a, scripts[a.name])) for a in self._actors]
        for thread in threads:
            thread.start()
        self._pass_on()
        self._finished.acquire()
        for thread in threads:
            thread.join()
        self.land_late(everything=True)
        if self._failures:
            raise self._failures[0]

    def _main(self, actor, script):
        actor.turn.acquire()
        try:
            script(actor)
        except BaseException as error:
            self._failures.append(error)
        self._actors.remove(actor)
        self._pass_on()

    def _pass_on(self):
        if not self._actors:
            self._finished.release()
            return
        self.step = max(self.step, min(actor.wakes_at for actor in self._actors))
        self.random.choice([actor for actor in self._actors if actor.wakes_at <= self.step]).turn.release()

    def pause(self, actor, steps=0):
        """Let time pass, and maybe other actors run."""
        self.step += 1
        if not steps and self.random.random() < self._stall_chance:
            self.faults["stall"] += 1
            steps = self.random.choice((20, 80, 300))
        if steps or self.random.random() < self._switch_chance:
            actor.wakes_at = self.step + steps
            self._pass_on()
            actor.turn.acquire()
        self.land_late()

    def fault(self, *kinds):
        if self.random.random() >= self._fault_chance * len(kinds):
            return None
        kind = self.random.choice(kinds)
        self.faults[kind] += 1
        return kind

    def land_late(self, everything=False):
        due = [entry for entry in self.late if everything or entry[0] <= self.step]
        for entry in due:
            self.late.remove(entry)
            try:
                entry[1]()
            except Conflict:
                continue


class SeededHost(Host):
    """No threads, and no time but the world's."""

    def __init__(self, world, actor=None):
        super().__init__()
        self._world = world
        self._actor = actor

    def random(self, count):
        return self._world.random.randbytes(count)

    def time(self):
        self._world.wall_s += 0.001
        return round(self._world.wall_s, 3)

    def monotonic(self):
        return self._world.clock_s

    def sleep(self, seconds):
        self._world.clock_s += seconds
        if self._actor:
            self._world.pause(self._actor, 5)

    def every(self, seconds, action):
        return lambda: None

    def submit(self, pool, function, *arguments):
        try:
            return Done(function(*arguments))
        except Exception as error:
            return Failed(error)

    def map(self, pool, function, items, ahead=None):
        return super().map(None, function, items)


class Actor:
    """One node's view of the store: a backend on which anything can happen between two requests."""

    remote = True
    location = "memory:"

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.turn = threading.Lock()
        self.turn.acquire()
        self.wakes_at = 0
        self.dead = False

    def _before(self, verb, name, *faults):
        if not self.dead:
            self.world.pause(self)
            self.world.trace.append((self.name, verb, name))
            fault = self.world.fault("crash", *faults)
            self.dead = fault == "crash"
        if self.dead:
            raise Crash
        return fault

    def _write(self, verb, name, apply):
        world = self.world
        may_stall = verb == "swap" and not (self.dead or self.name.startswith("gc"))
        if may_stall and world.random.random() < world.slow_swap_chance:
            world.pause(self, world.random.choice((40, 120, 300)))
        fault = self._before(verb, name, "lost reply", "late", "duplicate")
        if fault in ("late", "duplicate"):
            world.late.append((world.step + world.random.choice((3, 40, 150, 500)), apply))
        if fault == "late":
            raise Unavailable("no answer")
        result = apply()
        if fault == "lost reply":
            if verb != "swap" or world.random.random() < 0.5:
                raise Unavailable("no answer")
            # As the S3 backend does: the retry is refused, so it reads the object back.
            world.pause(self, 10)
            if version_of(world.store.objects.get(name, b"")) != result:
                raise Conflict(f"{name} was changed")
        return result

    def get(self, name, offset, length):
        self._before("get", name)
        return self.world.store.get(name, offset, length)

    def get_versioned(self, name, limit):
        self._before("get", name)
        return self.world.store.get_versioned(name, limit)

    def put(self, name, parts):
        data = b"".join(parts)
        self._write("put", name, lambda: self.world.store.put(name, [data]))

    def swap(self, name, data, expected):
        return self._write("swap", name, lambda: self.world.store.swap(name, data, expected))

    def delete(self, name):
        self._write("delete", name, lambda: self.world.store.delete(name))

    def list(self, prefix):
        after = ""
        while True:
            self._before("list", prefix)
            page = [found for found in self.world.store.list(prefix) if found.name > after][:LIST_PAGE]
            yield from page
            if len(page) < LIST_PAGE:
                return
            after = page[-1].name

    def close(self):
        pass


class ReadOnly:
    """The store as a checker sees it: it publishes no pin, so it rescues nothing by looking."""

    remote = False
    location = "memory:"

    def __init__(self, store):
        self.get, self.get_versioned, self.list = store.get, store.get_versioned, store.list

    def put(self, *_):
        raise Denied("read only")

    swap = delete = put
