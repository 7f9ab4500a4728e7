"""The two jobs that run NxD Inference itself. Each has a watched process of its own, and may leave it in any state."""

import json
import os
from pathlib import Path
from typing import Any

from neuron_loader.backends.nxd.compilers import resumable_compilers
from neuron_loader.backends.nxd.flags import with_user_flags
from neuron_loader.backends.nxd.weightless import weightless_tracing
from neuron_loader.backends.nxdi.application import build
from neuron_loader.backends.nxdi.keys import KEYED_VARIABLES
from neuron_loader.backends.nxdi.signature import Signature
from neuron_loader.compiling.turns import Room

# The first would make the graphs expect rewritten rank files, and the second would trace for the CPU.
_HARMFUL_VARIABLES = ("NXD_LAYOUT_TRANSFORMATION_OPTIONS", "NXD_CPU_MODE")


def describe(config_folder: Path, keywords: dict[str, Any], out: Path) -> Signature:
    """Have NxDI write its neuron_config.json into `out`, and return the weights that one rank of its model takes."""
    import torch
    from neuronx_distributed.parallel_layers.parallel_state import initialize_model_parallel
    from neuronx_distributed.trace.mock_torchdist import mock_distributed
    from neuronx_distributed.utils.model_utils import init_on_device

    model = _model(config_folder, keywords)
    model.config.save(str(out))
    tp = model.neuron_config.tp_degree
    with mock_distributed(world_size=tp), init_on_device(torch.device("meta"), force_custom_init_on_device=True):
        torch.distributed.init_process_group(backend="xla", rank=0, world_size=tp)
        initialize_model_parallel(tp, skip_collective_init=True, lnc_size=model.neuron_config.logical_nc_config)
        instance = model.models[0].get_model_instance()
        instance.load_module()
    return {
        name: f"{str(weight.dtype).removeprefix('torch.')} {list(weight.shape)}"
        for name, weight in instance.module.named_parameters()
        if not name.startswith("kv_mgr.")
    }


def compile_model(name: str, facts: dict[str, Any], cache: Path, out: Path, room: Room) -> None:
    """Trace and compile every graph into `out`/model.pt. It sees only the `facts` that the file's key covers."""
    for variable in KEYED_VARIABLES:  # on another machine they may be set otherwise
        os.environ.pop(variable, None)
    os.environ.update(facts["environment"])
    out.mkdir()
    (out / "config.json").write_text(json.dumps(facts["model"]))
    model = _model(out, facts["neuron_config"])
    for submodel in model.models:
        submodel.compiler_args = with_user_flags(submodel.compiler_args, facts["compiler_flags"])
    with weightless_tracing(), resumable_compilers(cache, name, facts["versions"], room):
        model.compile(str(out))


def _model(config_folder: Path, keywords: dict[str, Any]) -> Any:
    for name in _HARMFUL_VARIABLES:
        os.environ.pop(name, None)
    return build(config_folder, keywords)
