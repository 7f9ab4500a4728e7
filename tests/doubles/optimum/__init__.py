"""Two ways to test against optimum-neuron without a device.

`site` is a small double of the library that runs anywhere, on top of the small double of NxD in `tests.doubles.nxdi`.

`real` drives the real library on `tests.doubles.nxd`. `host` holds what it asks of the machine besides: the devices,
and torch-neuronx's metadata. What the library makes of a model is only ever tested that way.
"""

import os
from pathlib import Path

from tests.doubles import nxd, nxdi

SITE = Path(__file__).parent / "site"
HOST = Path(__file__).parent / "host"


def environment():
    """The variables that give a new process the small double."""
    variables = nxdi.environment()
    return variables | {"PYTHONPATH": os.pathsep.join([str(SITE), variables["PYTHONPATH"]])}


def real_environment(device=None):
    """The variables under which a new process can run the real library."""
    variables = nxd.environment(device)
    return variables | {"PYTHONPATH": os.pathsep.join([str(HOST), variables["PYTHONPATH"]])}
