"""`neuron-prep generate`."""

import json

import click

from neuron_loader.cli.output import Printer, reporting
from neuron_loader.errors import InputError
from neuron_loader.terminal import printable


@click.command("generate", short_help="Run a prepared folder on the CPU, to check it.")
@click.argument("path", metavar="DIR")
@click.option("--prompt", metavar="TEXT", help="The text to continue.")
@click.option("--messages", metavar="JSON", help="Or a conversation: a list of objects with a role and content.")
@click.option("--max-new-tokens", type=int, default=32, show_default=True, metavar="N", help="Stop after this many.")
@click.option("--chat", is_flag=True, help="Put the prompt into the model's chat template, as a user's turn.")
@reporting
def command(
    output: Printer, path: str, prompt: str | None, messages: str | None, max_new_tokens: int, chat: bool
) -> None:
    """Generate greedily from the per-rank files in DIR, on the CPU, in float32.

    This needs no Neuron software and little memory. It reads every weight for every token, so it is a check and
    not a way to serve.
    """
    from neuron_loader.api.generate import generate

    if (prompt is None) == (messages is None):
        raise InputError("generate takes one of --prompt and --messages.", "Give one, such as --prompt 'Once upon'.")
    try:
        turns = json.loads(messages or "") if prompt is None else prompt
    except (ValueError, RecursionError) as error:
        raise InputError(f"--messages is not JSON: {error}.", "Quote it for the shell, or use --prompt.") from error
    generated = generate(path, turns, max_new_tokens=max_new_tokens, chat=chat, progress=output.progress)
    output.result(generated.to_json(), "\t".join(map(printable, generated.text.split("\t"))))
