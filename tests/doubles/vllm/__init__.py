"""What real vLLM needs beside the doubles of the Neuron libraries.

`platform` holds a vLLM platform in plain torch, for releases that have no Neuron back end. `site` holds what AWS's
builds import and never use for text.
"""

from pathlib import Path

PLATFORM = Path(__file__).parent / "platform"
SITE = Path(__file__).parent / "site"


def write_metadata(folder, name, version):
    """Make a distribution seem installed in `folder`."""
    metadata = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return metadata


def platform_paths(name, scratch):
    """The import paths under which vLLM finds one of the platforms in `platform/platforms.py`."""
    entry_points = write_metadata(scratch, "test-platform", "0") / "entry_points.txt"
    entry_points.write_text(f"[vllm.platform_plugins]\n{name} = platforms:{name}\n")
    return [PLATFORM, scratch]
