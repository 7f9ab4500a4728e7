"""The one kind of skip that `--require-libraries` allows."""

import pytest


class Inapplicable(pytest.skip.Exception):
    """The library is here, but its own release cannot do this, so there is nothing to compare with."""
