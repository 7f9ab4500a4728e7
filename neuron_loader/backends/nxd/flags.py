"""Joins a user's compiler flags to those that a library gives a graph."""

import re
import shlex

from neuron_loader.compiling.flags import HLO_OPTIONS, joined

_LEVEL = re.compile(r"(?<!\S)(?:-O|--optlevel)[= ]?(\d)(?!\S)")


def with_user_flags(library: str, user: str) -> str:
    """The library's flags and then the user's, whose -O replaces the library's: which of two wins is not documented."""
    if levels := _LEVEL.findall(user):
        # NxD adds -O1 of its own unless it finds this spelling.
        library, user = _LEVEL.sub("", library), f"{_LEVEL.sub('', user)} -O{levels[-1]}"
    repeated = {"=".join(pair) for pair in re.findall(r"(--[\w-]+)[= ](\w+)(?!\S)", library)}
    flags = f"{library} {shlex.join(word for word in shlex.split(user) if word not in repeated)}"
    return joined(shlex.split(flags)) if HLO_OPTIONS in user else flags
