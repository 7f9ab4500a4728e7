"""AWS's oldest build imports this for every request, and uses it only for guided decoding."""

import sys
from unittest.mock import MagicMock

grammars = None
sys.modules |= {f"{__name__}.{name}": MagicMock() for name in ("caching", "fsm", "fsm.guide", "fsm.json_schema")}
