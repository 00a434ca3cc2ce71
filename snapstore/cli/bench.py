"""The `bench` command."""

import tempfile
from argparse import ArgumentParser, Namespace

from snapstore.cli.arguments import path
from snapstore.cli.context import Context, columns
from snapstore.units import format_size


def configure_bench(parser: ArgumentParser) -> None:
    parser.description = """\
Save the files one after another, save a Diff on the last, then read its first page, resume it and
restore it, each with an empty cache. All this happens in a scratch store under the given store's location,
which is then removed; with no store, in the temporary folder. Give successive images of one
guest to see what dedup gains."""
    parser.epilog = """\
examples:
  snapstore bench before.mem after.mem
  snapstore --store s3://my-bucket/vms bench rootfs.ext4 vm.mem"""
    parser.add_argument("files", metavar="FILE", nargs="+", type=path)


def run_bench(args: Namespace, context: Context) -> None:
    from snapstore import bench
    from snapstore.store import Store

    with (
        tempfile.TemporaryDirectory() as nowhere,
        Store(context.given_location or nowhere, **context.options) as store,
        context.progress("Measuring") as progress,
    ):
        result = bench.run(store, args.files, progress=progress)
    rows = [("step", "bytes", "added", "time", "speed", "requests")]
    for step in (*result.saves, result.diff, result.first_page, result.restore):
        if step is not None:
            rows.append(
                (
                    step.name,
                    format_size(step.moved_bytes),
                    "-" if step.new_bytes is None else format_size(step.new_bytes),
                    f"{step.seconds * 1000:,.1f} ms",
                    "-" if step is result.first_page else f"{format_size(step.moved_bytes / step.seconds)}/s",
                    f"{step.requests:,}",
                )
            )
    resumed = ""
    if resume := result.resume:
        resumed = (
            f"A cold resume touched {format_size(resume.touched_bytes)} in {resume.seconds * 1000:,.1f} ms, "
            f"and fetched {format_size(resume.fetched_bytes)} in {resume.requests:,} requests.\n"
        )
    share = f" ({result.stored_bytes / result.data_bytes:.1%} of that)" if result.data_bytes else ""
    context.report(
        result,
        f"{columns(rows)}\n\n{resumed}{format_size(result.image_bytes)} of images, "
        f"{format_size(result.data_bytes)} not zero, stored in {format_size(result.stored_bytes)}{share}.\n"
        f"Vector path {result.vector_path}, {'encrypted' if result.encrypted else 'not encrypted'}. "
        "The restored bytes equal the file's.",
    )
