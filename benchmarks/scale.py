"""A million sandboxes a day: lists, ageing, requests and their cost. On real SeaweedFS and PostgreSQL."""

from benchmarks.report import run_rows
from benchmarks.scale_age import age
from benchmarks.scale_gc import alive
from benchmarks.scale_load import operations, requests
from benchmarks.scale_pages import pages

ROWS = {"age": age, "alive": alive, "pages": pages, "requests": requests, "operations": operations}


def main() -> None:
    run_rows("A million sandboxes a day", ROWS, __doc__)


if __name__ == "__main__":
    main()
