"""Finds the Neuron libraries and compiler that a layout needs, without importing or starting any of them."""

import shutil
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from neuron_loader.errors import ToolchainError
from neuron_loader.host.packages import install_command, package_state, release

COMPILER = "neuronx-cc"
TNX = "transformers-neuronx"
TNX_RELEASES = ((0, 10), (0, 11), (0, 12), (0, 13))

_PACKAGES = {
    "tnx": (TNX, "torch-neuronx", "libneuronxla", COMPILER),
    "nxdi": ("neuronx-distributed-inference", "neuronx-distributed", "torch-neuronx", COMPILER),
}


@dataclass(frozen=True)
class Toolchain:
    versions: Mapping[str, str]
    """By distribution name."""
    compiler: Path


def find_toolchain(layout: str) -> Toolchain:
    """The toolchain for `layout`, or a ToolchainError that says how to install it."""
    packages = [package_state(name) for name in _PACKAGES[layout]]
    if lacking := [package for package in packages if package.state != "installed"]:
        causes = {"absent": "is not installed", "placeholder": "is PyPI's empty placeholder"}
        raise ToolchainError(
            f"The Neuron toolchain is incomplete: {', '.join(f'{p.name} {causes[p.state]}' for p in lacking)}.",
            f"Prepared weights stay usable. Install it with:\n  {install_command(*(p.name for p in lacking))}",
        )
    versions = {package.name: str(package.version) for package in packages}
    if TNX in versions and release(versions[TNX])[:2] not in TNX_RELEASES:
        raise ToolchainError(
            f"{TNX} {versions[TNX]} is installed, and neuron-loader works with 0.10 to 0.13.",
            f"Install one of those with:\n  {install_command(TNX)} '{TNX}<0.14'",
        )
    # This environment's own comes first, because its version is the one that goes into cache keys.
    compiler = shutil.which(COMPILER, path=sysconfig.get_path("scripts")) or shutil.which(COMPILER)
    if compiler is None:
        raise ToolchainError(
            f"{COMPILER} {versions[COMPILER]} is installed, but its command is not on PATH.",
            f"Activate its environment, or reinstall it with:\n  {install_command(COMPILER)} --force-reinstall",
        )
    return Toolchain(versions, Path(compiler).absolute())
