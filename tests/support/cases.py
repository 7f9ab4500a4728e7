"""The conformance cases: their source checkpoints, and the keywords that prepare them."""

import json
from pathlib import Path

from tests.conformance.checkpoint import write_checkpoint

FOLDER = Path(__file__).parent.parent / "conformance"
NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.json"))


def load_case(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def keywords_of(case, source=None):
    options = dict(case["options"])
    if "releases" in case:
        options["for_library"] = case["releases"][0]
    if "draft" in options:
        options["draft"] = source / options["draft"]
    options["max_num_seqs"] = options.pop("batch_size", None)
    return {**options, "layout": case["layout"], "for_vllm": "none", "compile": "skip"}


def source_of(name, folder):
    """Write a case's checkpoint into `folder`, and return that."""
    write_checkpoint(load_case(name), folder)
    return folder
