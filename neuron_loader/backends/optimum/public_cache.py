"""Keeps optimum-neuron's cache on the hub within reach of an export that has a work folder of its own.

A graph is found there by two hashes, NxD's and the SDK's, and both cover a --logfile flag that points into the work
folder. We cannot use the usual folder, since every process shares it and NxD deletes it first. So the compiler logs to
ours, and the hashes are taken as if it logged to the usual one.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

WORK_FOLDER = "BASE_COMPILE_WORK_DIR"


def usual_work_folder() -> Path:
    """Where the library alone would work on this host."""
    return Path(os.environ.get(WORK_FOLDER) or "/tmp/nxd_model").absolute()


@contextmanager
def hashed_as_in(usual: Path) -> Iterator[None]:
    ours, theirs = (f"--logfile={folder}/" for folder in (Path(os.environ[WORK_FOLDER]).absolute(), usual))
    with ExitStack() as patches:
        # These are no public names. Should a release lack one, the cache is missed and the graphs are compiled.
        with suppress(ImportError, AttributeError):
            from libneuronxla.neuron_cc_cache import CompileCache
            from neuronx_distributed.trace import model_builder

            hash_graph, hash_flags = model_builder.get_hash_module, CompileCache.get_compiler_flags_hash

            def graph_hash(graph: Any, flags: str) -> Any:
                return hash_graph(graph, flags.replace(ours, theirs))

            def flags_hash(flags: list[str]) -> Any:
                return hash_flags([flag.replace(ours, theirs) for flag in flags])

            patches.enter_context(patch.object(model_builder, "get_hash_module", graph_hash))
            patches.enter_context(patch.object(CompileCache, "get_compiler_flags_hash", staticmethod(flags_hash)))
        yield
