"""What this host's processor is, as far as guests can tell."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def _facts() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def can_virtualise() -> bool:
    return not {"vmx", "svm"}.isdisjoint(_facts().get("flags", "").split())


def clock_khz() -> int:
    """The rate of the time-stamp counter, from which the kernel derives its BogoMIPS."""
    return round(float(_facts().get("bogomips", "4000")) * 500)


def model() -> str:
    facts = _facts()
    features = hashlib.sha256(" ".join(sorted(facts.get("flags", "").split())).encode()).hexdigest()[:8]
    return f"{facts.get('model name', 'unknown')}, features {features}"
