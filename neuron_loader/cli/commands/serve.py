"""`neuron-prep serve`: become vLLM's server."""

import os
import shlex
from typing import Any

import click
from click.core import ParameterSource

from neuron_loader.cli import options
from neuron_loader.cli.output import Output, reporting


@click.command("serve", short_help="Start vLLM's server, loading the model in bounded memory.")
@click.argument("words", metavar="[MODEL_OR_DIR] [-- VLLM_ARGUMENTS]", nargs=-1)
@options.weight_options
@options.shape_options
@options.revision_option
@options.memory_option
@options.instance_option
@options.compiler_options
@click.option("--dry-run", is_flag=True, help="Print the command and the variables that it adds, and start nothing.")
@reporting
def command(output: Output, words: tuple[str, ...], dry_run: bool, **flags: Any) -> None:
    """Start the installed vLLM's server, preparing the model first if need be.

    Arguments after `--` go to vLLM. Where they leave out something that the Neuron back end needs, it is added and
    reported. The server takes this process's place, so it gets the signals and gives the exit status.
    """
    from neuron_loader.vllm.launcher import plan_launch
    from neuron_loader.vllm.server import exit_on_sigterm

    exit_on_sigterm()
    source = click.get_current_context().get_parameter_source
    given = {
        name: value for name, value in flags.items() if source(name) != ParameterSource.DEFAULT and value != "auto"
    }
    if words and not words[0].startswith("-"):
        given["model"], words = words[0], words[1:]

    launch = plan_launch(words, given, output.progress)
    added = {name: value for name, value in launch.environ.items() if os.environ.get(name) != value}
    text = shlex.join(["env", *(f"{name}={value}" for name, value in added.items()), *launch.command])
    output.result({"command": launch.command, "environment": added}, text if dry_run else None)
    if not dry_run:
        os.execve(launch.command[0], launch.command, launch.environ)
