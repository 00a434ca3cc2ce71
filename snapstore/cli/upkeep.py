"""The commands that create a store, bound its size and keep it whole."""

import time
from argparse import ArgumentParser, Namespace

from snapstore.cli.arguments import UsageError, age, count
from snapstore.cli.context import Context, columns, counted, plain, printable, short, when
from snapstore.errors import SnapstoreError
from snapstore.units import format_age, format_size

_SHOWN_HOLDERS = 10


def configure_init(parser: ArgumentParser) -> None:
    parser.description = """\
Create a store. A bucket needs this, and is first probed for conditional PUT. A directory
needs it only for encryption, whose key or passphrase comes from --key-file,
$SNAPSTORE_KEY_FILE or $SNAPSTORE_KEY."""
    parser.epilog = """\
examples:
  snapstore --store s3://my-bucket/vms init
  snapstore --store ~/snapshots init --encrypt --key-file ~/.snapstore-key"""
    parser.add_argument("--encrypt", action="store_true", help="encrypt pages, maps and records")
    parser.add_argument(
        "--format-version", type=int, choices=(1, 2), help="1 lets earlier releases use it too (default: 2)"
    )


def run_init(args: Namespace, context: Context) -> None:
    from snapstore.store import Store

    with Store.init(
        context.location, encrypt=args.encrypt, format_version=args.format_version, **context.options
    ) as store:
        context.report(
            {"location": store.location, "encrypted": args.encrypt},
            f"Created {'an encrypted' if args.encrypt else 'a'} store at {printable(store.location)}",
        )


def configure_upgrade(parser: ArgumentParser) -> None:
    parser.description = """\
Raise a store from format 1 to format 2, in which listing and gc do not slow with age. Earlier
releases then refuse the store, and there is no way back, so update every node first. It is
safe beside writers and readers, and can be run again if it is interrupted."""
    parser.epilog = "examples:\n  snapstore upgrade"


def run_upgrade(args: Namespace, context: Context) -> None:
    with context.progress("Upgrading"):
        upgraded = context.store.upgrade()
    version = context.store.format_version
    context.report(
        {"format_version": version, "upgraded": upgraded},
        f"Upgraded the store to format {version}" if upgraded else f"The store already has format {version}",
    )


def configure_pin(parser: ArgumentParser) -> None:
    parser.description = (
        "Keep a snapshot from collection until it is unpinned, whatever becomes of its branch."
    )
    parser.epilog = "examples:\n  snapstore pin vm~3"
    parser.add_argument("rev", metavar="REV")


def run_pin(args: Namespace, context: Context) -> None:
    pinned = context.store.pin(args.rev)
    context.report({"id": pinned}, f"Pinned {short(pinned)}")


def configure_pins(parser: ArgumentParser) -> None:
    parser.description = """\
List the snapshots that a pin keeps from gc, with the kind of each pin:
  pin     made by `snapstore pin`, and released by `unpin`
  staged  a snapshot on some node is staged on top of it, until that is flushed
  reader  someone has it open or mounted"""
    parser.epilog = "examples:\n  snapstore pins"


def run_pins(args: Namespace, context: Context) -> None:
    pins = context.store.pins()
    context.report(pins, columns([(short(pin.id), pin.kind) for pin in pins]))


def configure_unpin(parser: ArgumentParser) -> None:
    parser.epilog = "examples:\n  snapstore unpin 3f2a9c"
    parser.add_argument("rev", metavar="REV")
    parser.add_argument(
        "--force", action="store_true", help="also release the pins under a lost node's staged snapshots"
    )


def run_unpin(args: Namespace, context: Context) -> None:
    unpinned = context.store.unpin(args.rev, force=args.force)
    context.report({"id": unpinned}, f"Unpinned {short(unpinned)}")


def configure_delete(parser: ArgumentParser) -> None:
    parser.description = """\
Delete a branch, whose forks keep their history. Or delete one snapshot from every branch
that holds it, unless it is a head or pinned. Only gc frees the bytes."""
    parser.epilog = "examples:\n  snapstore delete try-a\n  snapstore delete vm~2"
    parser.add_argument("target", metavar="BRANCH|REV")


def run_delete(args: Namespace, context: Context) -> None:
    context.store.delete(args.target)
    context.report({"deleted": args.target}, f"Deleted {args.target}; gc frees what nothing else holds")


def configure_forget(parser: ArgumentParser) -> None:
    parser.description = """\
Release a branch's hold on its older snapshots. One stays if either rule keeps it, and the
head always does. Forks and pins keep their own holds. Only gc frees the bytes."""
    parser.epilog = "examples:\n  snapstore forget vm --keep-last 10\n  snapstore forget vm --keep-within 2d"
    parser.add_argument("branch", metavar="BRANCH")
    parser.add_argument("--keep-last", metavar="N", type=count, help="keep the newest N")
    parser.add_argument(
        "--keep-within", metavar="AGE", type=age, help="keep those younger than 90min, 2d, ..."
    )


def run_forget(args: Namespace, context: Context) -> None:
    if args.keep_last is None and args.keep_within is None:
        raise UsageError("say what to keep, with --keep-last N or --keep-within AGE")
    cutoff, kept = None, ""
    if args.keep_within is not None:
        # To users of restic `6m` is six months, so say what was understood.
        cutoff = max(time.time() - args.keep_within, 0)
        kept = f", keeping the last {format_age(args.keep_within)} (since {when(cutoff)})"
    released = context.store.forget(args.branch, keep_last=args.keep_last, keep_within=args.keep_within)
    context.report(
        {"branch": args.branch, "released": released, "cutoff": cutoff},
        f"Released {counted(len(released), 'snapshot')} of {args.branch}{kept}"
        + ("; gc frees what nothing else holds" if released else ""),
    )


def configure_gc(parser: ArgumentParser) -> None:
    parser.description = """\
Free the bytes that no branch or pin holds, and clear what crashed writers left. It is safe
beside writers and readers on any node, and can be run again if it is interrupted."""
    parser.epilog = "examples:\n  snapstore gc --dry-run\n  snapstore gc"
    parser.add_argument(
        "--dry-run", action="store_true", help="say what would go and what holds the rest; change nothing"
    )
    parser.add_argument(
        "--full", action="store_true", help="look at the whole store, not only at what has changed"
    )
    parser.add_argument(
        "--patience",
        metavar="AGE",
        type=age,
        default="60s",
        help="abort a writer that shows no sign of life for this long (default: 60s)",
    )


def run_gc(args: Namespace, context: Context) -> None:
    context.show_warnings()
    with context.progress("Collecting"):
        done = context.store.gc(dry_run=args.dry_run, patience_s=args.patience, full=args.full)
    summary = (
        f"{'Would free' if done.dry_run else 'Freed'} {format_size(done.freed_bytes)}: "
        f"{counted(done.snapshots, 'snapshot')}, {counted(done.packs_deleted, 'whole pack')}, "
        f"parts of {counted(done.packs_thinned, 'pack')} and {counted(done.leftovers, 'leftover')}"
    )
    if done.dry_run:
        _report_holders(plain(done), summary, context)
    else:
        context.report(done, summary)


def _report_holders(forecast: dict[str, object], summary: str, context: Context) -> None:
    from snapstore.formats.names import is_id

    with context.progress("Measuring"):
        usage = context.store.du(pins=True)
    ranked = sorted(usage.items(), key=lambda item: (item[1].own_bytes, item[1].held_bytes), reverse=True)
    holders = [{"kind": "pin" if is_id(name) else "branch", "name": name, **plain(it)} for name, it in ranked]
    rows = [
        (
            f"pin {short(name)}" if is_id(name) else f"branch {name}",
            format_size(it.held_bytes),
            format_size(it.own_bytes),
        )
        for name, it in ranked[:_SHOWN_HOLDERS]
    ]
    if rows:
        summary += "\n\n" + columns([("WHAT STAYS IS HELD BY", "HOLDS", "ALONE"), *rows])
    if len(ranked) > len(rows):
        summary += f"\nand {len(ranked) - len(rows):,} more, which --json lists"
    context.report({**forecast, "holders": holders}, summary)


def configure_verify(parser: ArgumentParser) -> None:
    parser.description = """\
Read the store itself, not the cache, and name each damaged object and snapshot.
The exit status is 1 if there is any."""
    parser.epilog = "examples:\n  snapstore verify\n  snapstore verify vm"
    parser.add_argument("rev", metavar="REV", nargs="?", help="only what this snapshot needs")


def run_verify(args: Namespace, context: Context) -> None:
    with context.progress("Verifying") as progress:
        found = context.store.verify(args.rev, progress=progress)
        foreign = context.store.foreign_files() if args.rev is None else []
    lines = [f"ignored {printable(path)}: snapstore does not use it" for path in foreign]
    read = f"Verified {counted(found.snapshots, 'snapshot')}, {format_size(found.read_bytes)} read"
    lines += _damage("damaged", found.damaged_objects, found.damaged_snapshots) or [f"{read}: no damage"]
    context.report({**plain(found), "ok": found.ok, "foreign_files": foreign}, "\n".join(lines))
    if not found.ok:
        raise SnapstoreError(
            f"found {counted(len(found.damaged_objects), 'damaged object')}; try 'snapstore repair'"
        )


def configure_repair(parser: ArgumentParser) -> None:
    parser.description = """\
Mend damaged objects from this node's cache, or from other copies of their pages, and say what
stays lost. The exit status is 1 if a snapshot does."""
    parser.epilog = "examples:\n  snapstore verify || snapstore repair"


def run_repair(args: Namespace, context: Context) -> None:
    with context.progress("Repairing"):
        done = context.store.repair()
    lines = [f"mended {printable(name)}" for name in done.mended_objects]
    lines += _damage("lost", done.lost_objects, done.lost_snapshots)
    context.report(done, "\n".join(lines) or "Nothing needs repair")
    if done.lost_snapshots:
        raise SnapstoreError(
            f"could not mend {counted(len(done.lost_snapshots), 'snapshot')}; "
            "save the same images again, or use another node's cache, and repair once more"
        )


def _damage(state: str, objects: dict[str, str], snapshots: dict[str, list[str]]) -> list[str]:
    lines = [f"{state} object {name}: {cause}" for name, cause in objects.items()]
    lines += [
        f"{state} snapshot {snapshot}: needs {', '.join(names)}" for snapshot, names in snapshots.items()
    ]
    return [printable(line) for line in lines]
