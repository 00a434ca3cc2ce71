"""Processor, memory and disk use, read only when the host asks."""

from __future__ import annotations

import os

from .frames import Message
from .session import Stream

_last_ticks = {"total": 0, "idle": 0}


def memory_bytes() -> dict[str, int]:
    with open("/proc/meminfo") as lines:
        return {fields[0][:-1]: int(fields[1]) << 10 for fields in map(str.split, lines)}


def _busy_percent() -> float:
    """Since the last sample."""
    with open("/proc/stat") as lines:
        ticks = [int(field) for field in lines.readline().split()[1:9]]
    total, idle = sum(ticks), ticks[3] + ticks[4]
    elapsed, rested = total - _last_ticks["total"], idle - _last_ticks["idle"]
    _last_ticks.update(total=total, idle=idle)
    return round(min(max(100 * (1 - rested / elapsed), 0), 100), 2) if elapsed > 0 else 0.0


async def sample(stream: Stream, request: Message) -> Message:
    memory, disk = memory_bytes(), os.statvfs("/")
    return {
        "cpuCount": os.cpu_count(),
        "cpuUsedPct": _busy_percent(),
        "memUsed": memory["MemTotal"] - memory["MemAvailable"],
        "memTotal": memory["MemTotal"],
        "memCache": memory["Cached"],
        "diskUsed": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        "diskTotal": disk.f_blocks * disk.f_frsize,
    }
