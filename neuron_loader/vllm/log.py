"""Our progress, as lines of vLLM's log."""

import logging

from neuron_loader.events import Event, Meter, Progress

# Under vLLM's own logger, to share its handler, format and level.
logger = logging.getLogger("vllm.neuron_loader")

STOCK_LOAD = "vLLM's own loader will run, and may run out of memory."


def log_progress() -> Progress:
    meter = Meter()

    def log(event: Event) -> None:
        if event.kind != "progress":
            level = logging.WARNING if event.kind == "warning" else logging.INFO
            logger.log(level, "neuron-loader: %s", event.message)
        elif meter.due(event):
            logger.info("neuron-loader: %s: %s", event.message, meter.describe(event))

    return log
