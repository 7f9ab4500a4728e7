"""`platform` holds a vLLM platform in plain torch, for releases that have no Neuron back end."""

from pathlib import Path

PLATFORM = Path(__file__).parent / "platform"


def platform_paths(name, scratch):
    """The import paths under which vLLM finds one of the platforms in `platform/platforms.py`."""
    metadata = scratch / "test_platform-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: test-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{name} = platforms:{name}\n")
    return [PLATFORM, scratch]
