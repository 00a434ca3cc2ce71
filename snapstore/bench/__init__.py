"""Speed and dedup on the user's own images and store."""

from snapstore.bench.steps import Benched, Step, run

__all__ = ["Benched", "Step", "run"]
