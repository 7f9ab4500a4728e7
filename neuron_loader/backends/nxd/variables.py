"""The environment variables that change what NxD traces."""

import os
from collections.abc import Mapping

FIRST_VARIABLES = ("DISABLE_NUMERIC_CC_TOKEN", "NEURON_LOGICAL_NC_CONFIG")
# The first release left these out of its keys.
LATER_VARIABLES = ("NEURON_COMBINE_KV_ALLOCATIONS", "NKI_FRONTEND_FRAMEWORK", "XLA_DOWNCAST_BF16", "XLA_USE_BF16")
KEYED_VARIABLES = (*FIRST_VARIABLES, *LATER_VARIABLES)
# The first would make the graphs expect rewritten rank files, and the second would trace for the CPU.
_HARMFUL_VARIABLES = ("NXD_LAYOUT_TRANSFORMATION_OPTIONS", "NXD_CPU_MODE")


def set_among(*variables: str) -> dict[str, str]:
    return {name: os.environ[name] for name in variables if name in os.environ}


def set_keyed_variables(values: Mapping[str, str]) -> None:
    """Set exactly these. On another machine they may be set otherwise."""
    for name in KEYED_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(values)


def drop_harmful_variables() -> None:
    for name in _HARMFUL_VARIABLES:
        os.environ.pop(name, None)
