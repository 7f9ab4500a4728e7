"""Tiny models that only transformers 5 has, each with the logits that it gave for `REQUESTS`.

tests/support/make_recorded.py saves them. Their configs are unlike the published ones, so that every trait counts.
"""

import random
import shutil
from pathlib import Path

import numpy as np

from tests.support import traffic

SAVES = Path(__file__).parent / "recorded_models"
VOCAB, LENGTH, LONG = 61, 24, 300
DEGREES = {"gemma4": 2, "gemma4_text": 4, "gemma4_unified": 3, "qwen3_5": 4, "qwen3_5_text": 2}
"""Each model's type, and a TP degree. Those above 2 pad heads."""
ADAPTED = ("gemma4", "qwen3_5")

_TOKENS = random.Random(0).choices(range(VOCAB), k=LONG)
SHORT = traffic.schedule(0, VOCAB, LENGTH)
LONGER = [
    *(traffic.Request(0, _TOKENS[:length], _TOKENS[length : length + 3]) for length in (127, 128, 129, 297, 2)),
    traffic.Request(0, [7] * 200, [7, 8]),  # equal keys are the hardest for the delta rule
]
"""Prompts around the edges of a recurrent layer's chunks, and many times any window."""
REQUESTS = [*LONGER, *SHORT]


def copy(name, path):
    """Return a copy of a model's folder, which a test may change."""
    return shutil.copytree(SAVES / name / "base", path, dirs_exist_ok=True)


def logits(name, requests, saved="logits"):
    """Return transformers' logits for each step of these requests, one below another."""
    ends = np.cumsum([len(request.continuation) + 1 for request in REQUESTS])
    by_request = np.split(np.load(SAVES / name / f"{saved}.npy"), ends[:-1])
    return np.vstack([by_request[REQUESTS.index(request)] for request in requests])


def cpu_logits(model, requests):
    """Return the same from our CPU model, which is fed each prompt and then each token."""
    rows = []
    for _, prompt, continuation in requests:
        cache = model.new_cache()
        rows += [model.feed(ids, cache, last_only=True) for ids in (prompt, *([token] for token in continuation))]
    return np.vstack(rows)
