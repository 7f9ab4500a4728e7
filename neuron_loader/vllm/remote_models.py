"""Gives vLLM the mirror of a prepared folder that is kept elsewhere: it reads the config and tokenizer from files."""

from typing import Any

from neuron_loader.errors import NeuronLoaderError, explaining_os_errors
from neuron_loader.events import Progress
from neuron_loader.store.mirror import mirror
from neuron_loader.store.remote_folder import find_remote
from neuron_loader.vllm.log import log_progress, logger


def local_model(model: str, progress: Progress) -> str:
    """The path of the mirror, if `model` names such a folder, and otherwise `model` as it is."""
    with explaining_os_errors():
        remote = find_remote(model, progress)
        return str(mirror(remote, progress).path) if remote else model


def point_at_mirror(arguments: Any) -> None:
    """Change vLLM's EngineArgs. If we cannot look, vLLM may still have a way of its own to read the model."""
    given = arguments.model
    try:
        arguments.model = local_model(given, log_progress())
    except NeuronLoaderError as error:
        logger.warning("neuron-loader: leaving %s to vLLM. %s", given, error)
    if arguments.model != given:
        arguments.served_model_name = getattr(arguments, "served_model_name", None) or given
        if arguments.tokenizer == given:
            arguments.tokenizer = arguments.model
