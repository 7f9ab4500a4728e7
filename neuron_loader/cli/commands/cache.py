"""`neuron-prep cache list|prune|push|pull`"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from neuron_loader.cli.output import Output, reporting
from neuron_loader.paths import cache_root
from neuron_loader.units import format_size

if TYPE_CHECKING:
    from neuron_loader.api.transfer import Transferred
    from neuron_loader.store.inventory import Item

_store = click.argument("store")
_names = click.argument("names", metavar="[NAME]...", nargs=-1)
_only = click.option("--only", type=click.Choice(["weights", "graphs"]), help="Copy one kind.  [default: both]")
_force = click.option("--force", is_flag=True, help="Also copy what is already there.")


@click.group("cache")
def command() -> None:
    """List, prune and copy prepared folders and graphs.

    The cache is $NEURON_LOADER_CACHE, else neuron-loader in the XDG cache folder.
    """


@command.command("list")
@reporting
def list_command(output: Output) -> None:
    """Show what the cache holds, most recently used first."""
    from neuron_loader.api.cache import list_cache

    listing = list_cache()
    output.result(listing.to_json(), f"{_table(listing.items)}{format_size(listing.nbytes)} in {listing.root}")


@command.command("prune")
@_names
@click.option("--older-than", metavar="AGE", help="Remove what has not been used for this long, such as 12h or 30d.")
@click.option("--max-size", metavar="SIZE", help="Remove the least recently used until the cache is this small.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@reporting
def prune_command(output: Output, **arguments: Any) -> None:
    """Remove items by age, size or name, but never one in use.

    NAME is any part of a name or description that `cache list` shows.
    """
    from neuron_loader.api.cache import prune

    pruned = prune(progress=output.progress, **arguments)
    verb = "Would free" if pruned.dry_run else "Freed"
    summary = f"{verb} {format_size(pruned.freed_bytes)}, leaving {format_size(pruned.remaining_bytes)}."
    output.result(pruned.to_json(), _table(pruned.removed) + summary)


@command.command("push")
@_store
@_names
@_only
@_force
@reporting
def push_command(output: Output, **arguments: Any) -> int:
    """Copy prepared folders and graphs to a store.

    STORE is a directory or s3://bucket/prefix. NAME is part of a model's name, or the path of a prepared folder.
    """
    from neuron_loader.api.transfer import push

    result = push(progress=output.progress, **arguments)
    return _report(output, result, result.store)


@command.command("pull")
@_store
@_names
@_only
@_force
@reporting
def pull_command(output: Output, **arguments: Any) -> int:
    """Copy prepared folders and graphs from a store.

    STORE is a directory or s3://bucket/prefix. NAME is part of a model's name.
    """
    from neuron_loader.api.transfer import pull

    return _report(output, pull(progress=output.progress, **arguments), cache_root())


def _report(output: Output, result: "Transferred", destination: object) -> int:
    summary = (
        f"{len(result.copied)} copied ({format_size(result.copied_bytes)}), "
        f"{len(result.already_there)} already there, {len(result.failed)} failed."
    )
    output.result(result.to_json(), "\n".join([*(f"{destination}/{name}" for name in result.copied), summary]))
    return 1 if result.failed else 0


def _table(items: Sequence["Item"]) -> str:
    if not items:
        return ""
    width = max(len(item.name) for item in items)
    lines = [f"{'NAME':{width}}  {'SIZE':>10}  {'LAST USED':16}  WHAT"]
    for item in items:
        used = "in use" if item.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_used))
        lines.append(f"{item.name:{width}}  {format_size(item.nbytes):>10}  {used:16}  {item.description}")
    return "\n".join(lines) + "\n"
