"""The facts of a host that bear on how options resolve."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from neuron_loader.backends import BACKENDS
from neuron_loader.host.packages import installed_version
from neuron_loader.host.vllm_eras import ADD_ON, installed_vllm


@dataclass(frozen=True)
class Surroundings:
    environ: Mapping[str, str] = field(default_factory=dict)
    vllm: str | None = None
    """The installed vLLM, as --for-vllm would name it."""
    layouts: tuple[str, ...] = ()
    """Those whose library is installed, the newest library first."""
    has_vllm_neuron: bool = False

    @classmethod
    def here(cls) -> "Surroundings":
        installed = (name for name, backend in reversed(BACKENDS.items()) if installed_version(backend.distribution))
        vllm = installed_vllm()
        return cls(dict(os.environ), vllm and vllm.number, tuple(installed), bool(installed_version(ADD_ON)))
