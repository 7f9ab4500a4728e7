"""`neuron-prep`: picks the command, with `prepare` as the one that needs no name."""

import gc
import json
import os
import sys
from difflib import get_close_matches
from importlib import import_module

import click

from neuron_loader import __version__
from neuron_loader.cli.streams import secure_streams

COMMANDS = ("prepare", "plan", "verify", "generate", "compile", "serve", "doctor", "cache")
_OBJECTS_BETWEEN_COLLECTIONS = (
    20_000  # at Python's 700, a large plan is searched for cycles again and again as it grows
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        command: click.Command = import_module(f"neuron_loader.cli.commands.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "-h", "--help", "--version"):
            near = get_close_matches(args[0], COMMANDS, 1, 0.8)
            if near and args[0].isalpha() and not os.path.exists(args[0]):
                raise click.UsageError(f"There is no command or folder {args[0]!r}. Did you mean {near[0]!r}?", ctx)
            args = ["prepare", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        prepare = self.get_command(ctx, "prepare")
        records = (param.get_help_record(ctx) for param in (*prepare.params, *self.get_params(ctx)))
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])


@click.group(
    cls=_Commands,
    subcommand_metavar="MODEL | COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="neuron-prep %(version)s")
def cli() -> None:
    """Prepare a model for AWS Neuron inside a memory budget.

    MODEL is a hub id, a folder or s3://bucket/prefix. The prepared folder's path is the last line on stdout.

    \b
      neuron-prep meta-llama/Meta-Llama-3-8B --tp 2
      neuron-prep plan meta-llama/Meta-Llama-3-8B --instance inf2.xlarge
      neuron-prep serve meta-llama/Meta-Llama-3-8B --tp 2 -- --port 8000
    """


def main() -> None:
    secure_streams()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # The hub client's own bars would fight ours for the terminal.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        status = cli.main(prog_name="neuron-prep", standalone_mode=False)
    except click.ClickException as error:
        if "--json" in sys.argv:
            print(json.dumps({"error": {"message": error.format_message(), "remedy": None, "status": 2}}))
        error.show()
        status = error.exit_code
    except click.Abort:
        status = 130
    sys.exit(status if isinstance(status, int) else 0)
