import os
import re

SUPPORTED_TYPES = ["trn1", "inf2", "trn1n", "trn2"]


def get_platform_target(compiler_flags=None):
    """The chip that the flags name, then the variable's, then this pretended host's."""
    named = re.search(r"--target[= ](\w+)", str(compiler_flags))
    return named[1] if named else os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
