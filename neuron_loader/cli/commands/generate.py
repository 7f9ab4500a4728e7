"""`neuron-prep generate`."""

import click

from neuron_loader.cli.output import Output, reporting
from neuron_loader.terminal import printable


@click.command("generate", short_help="Run a prepared folder on the CPU, to check it.")
@click.argument("path", metavar="DIR")
@click.option("--prompt", required=True, metavar="TEXT", help="The text to continue.")
@click.option("--max-new-tokens", type=int, default=32, show_default=True, metavar="N", help="Stop after this many.")
@click.option("--chat", is_flag=True, help="Put the prompt into the model's chat template, as a user's turn.")
@reporting
def command(output: Output, path: str, prompt: str, max_new_tokens: int, chat: bool) -> None:
    """Generate greedily from the per-rank files in DIR, on the CPU, in float32.

    This needs no Neuron software and little memory. It reads every weight for every token, so it is a check and
    not a way to serve.
    """
    from neuron_loader.api.generate import generate

    generated = generate(path, prompt, max_new_tokens=max_new_tokens, chat=chat, progress=output.progress)
    output.result(generated.to_json(), "\t".join(map(printable, generated.text.split("\t"))))
