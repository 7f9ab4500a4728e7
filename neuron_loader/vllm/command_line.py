"""A command line for vLLM's server: the user's own arguments, and what we add where they left something out."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from neuron_loader.request.vllm_presets import OLDEST, OUT_OF_TREE
from neuron_loader.vllm import arguments


class Need(NamedTuple):
    """A flag or variable that the Neuron back end needs, from one release up to but not including another."""

    name: str
    value: str
    since: tuple[int, ...]
    until: tuple[int, ...]


NEEDS = (
    Need("--device", "neuron", OLDEST, (0, 7)),
    # Neuron never swaps, but vLLM refuses to start if 4 GiB a rank would be most of the host's memory.
    Need("--swap-space", "0", OLDEST, (0, 14)),
    # One process drives all ranks, but these releases count GPUs, find too few, and ask for Ray.
    Need("--distributed-executor-backend", "mp", (0, 5, 0), (0, 6, 1)),
    # A long prompt outlasts the 10 s default, and the server takes the engine for dead.
    Need("VLLM_RPC_TIMEOUT", "100000", (0, 6, 2), (0, 6, 4)),
)


class Launch:
    """Collects the additions. Nothing that the user gave, as an argument or a variable, is replaced."""

    def __init__(self, release: tuple[int, ...], typed: Sequence[str], environ: dict[str, str]) -> None:
        self.release = release
        self.given = arguments.read(typed)
        self.environ = environ
        self.model = ""
        self.changes: list[str] = []
        """What was added, as it would be typed."""
        self._arguments = arguments.without(typed, "--model", takes_value=True)

    def add(self, flag: str, *values: object) -> None:
        if flag.removeprefix("--").removeprefix("no-").replace("-", "_") not in self.given:
            words = [flag, *map(str, values)]
            self._arguments += words
            self.changes.append(" ".join(words))

    def export(self, variable: str, value: str) -> None:
        if variable not in self.environ:
            self.environ[variable] = value
            self.changes.append(f"{variable}={value}")

    def drop(self, switch: str) -> None:
        self._arguments = arguments.without(self._arguments, switch, takes_value=False)

    def add_neuron_needs(self) -> None:
        for need in NEEDS:
            if need.since <= self.release < need.until:
                (self.add if need.name.startswith("--") else self.export)(need.name, need.value)

    @property
    def command(self) -> list[str]:
        if self.release < OUT_OF_TREE:
            entry = ["vllm.entrypoints.openai.api_server", f"--model={self.model}"]
        else:
            entry = ["vllm.entrypoints.cli.main", "serve", self.model]
        return [sys.executable, "-m", "neuron_loader.vllm.server", *entry, *self._arguments]
