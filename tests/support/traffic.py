"""Seeded schedules of requests that arrive, overlap and leave, and a scheduler that plays one as vLLM would.

    requests = schedule(seed=0, vocab=528, max_model_len=32)
    answers = play(requests, step, slots=4)

Each answer is then held to transformers on that request alone, which `alone` computes.
"""

import random
from typing import NamedTuple


class Request(NamedTuple):
    """A prompt, and the tokens that are fed after it whatever the model answers."""

    arrives: int
    """The earliest step at which it is scheduled."""
    prompt: list[int]
    continuation: list[int]


def schedule(seed, vocab, max_model_len, longest_continuation=5):
    """Return requests with prompts of every length below `max_model_len`, and a few more of one token.

    They come in bursts, so some prompts share a step, and some arrive while other requests are decoding.
    """
    chance = random.Random(seed)
    lengths = [*range(1, max_model_len), 1, 1, 1, 1]
    chance.shuffle(lengths)
    requests, now = [], 0
    for length in lengths:
        now += chance.choice([0, 0, 1, 2, 4])
        more = min(chance.randint(1, longest_continuation), max_model_len - length)
        tokens = chance.choices(range(vocab), k=length + more)
        requests.append(Request(now, tokens[:length], tokens[length:]))
    return requests


def play(requests, step, slots, prompts_per_step=None, leaves_out=False):
    """Return each request's answers: one for its prompt, and one for each token after it.

    `step(input_ids, positions, slots)` takes a list for each row, padded with zeros as vLLM pads them, and returns an
    answer for each. A step holds either new prompts, or one token of every running request. If it
    `leaves_out` some of those, they wait in their slots.
    """
    answers, running = [[] for _ in requests], {}  # the index of a request, by its slot
    waiting, free, now = list(range(len(requests))), list(range(slots)), 0
    while waiting or running:
        arrived = [index for index in waiting if requests[index].arrives <= now][:prompts_per_step]
        batch = {free.pop(): index for index in arrived[: len(free)]}
        del waiting[: len(batch)]
        running |= batch
        batch = batch or {slot: index for slot, index in running.items() if not leaves_out or (slot + now) % 3}
        if batch:
            rows = [_next_inputs(requests[index], len(answers[index])) for index in batch.values()]
            input_ids, positions = (_padded(column) for column in zip(*rows, strict=True))
            for (slot, index), answer in zip(batch.items(), step(input_ids, positions, list(batch)), strict=True):
                answers[index].append(answer)
                if len(answers[index]) > len(requests[index].continuation):
                    del running[slot]
                    free.insert(0, slot)
        now += 1
    return answers


def alone(model, request):
    """Return the logits that transformers' `model` gives for each of a request's steps."""
    from tests.reference.models import logits_of

    return logits_of(model, request.prompt + request.continuation)[len(request.prompt) - 1 :]


def _next_inputs(request, answered):
    if not answered:
        return request.prompt, list(range(len(request.prompt)))
    return [request.continuation[answered - 1]], [len(request.prompt) + answered - 1]


def _padded(rows):
    return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
