"""A double of the SDK's wrapper of the compiler. Like the real one, its cache remembers failures."""

import os
import shlex
import subprocess
from pathlib import Path

__version__ = "2.2.15515.0"


def neuron_xla_compile(module_bytes, compiler_flags, *, platform_target, cache_key, work_dir, **_):
    entry = Path(os.environ.get("NEURON_COMPILE_CACHE_URL", work_dir), f"MODULE_{cache_key}")
    graph, neff = entry / "model.hlo_module.pb", entry / "model.neff"
    if neff.exists():
        return neff.read_bytes()
    if graph.exists():
        raise RuntimeError(f"Got a cached failed neff at {neff}. Will skip compilation.")
    entry.mkdir(parents=True)
    graph.write_bytes(module_bytes)
    flags = shlex.split(compiler_flags) if isinstance(compiler_flags, str) else compiler_flags
    command = ["neuronx-cc", "compile", "--framework=XLA", graph, "--output", neff, f"--target={platform_target}"]
    subprocess.run([*command, *flags], check=True)
    return neff.read_bytes()


def neuron_xla_wlo_compile(module_bytes, compiler_flags, **keywords):
    """The NEFF, and the graph that would rearrange its weights. This compiler likes them as they are."""
    return neuron_xla_compile(module_bytes, compiler_flags, **keywords), None
