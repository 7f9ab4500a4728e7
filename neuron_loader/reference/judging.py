"""Holds each token that a server gave to the CPU model's logits for that prompt and the answer before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from neuron_loader.events import Progress
from neuron_loader.reference.client import TEMPERATURE, Answer, Request
from neuron_loader.reference.model import Model
from neuron_loader.reference.sensitivity import measure_movement
from neuron_loader.reference.stored import Floats
from neuron_loader.reference.text import Tokenizer, continuation
from neuron_loader.reference.tokens import Tokens

ROUNDING = {"bf16": 2**-4, "f16": 2**-6, "f32": 2**-11}
"""How far below the best a token may be, as a share of the largest logit's magnitude. docs/checking.md says why."""

_ERROR_A_ROUNDING = 1 / 8
"""With errors of this share of `ROUNDING`, logits usually move as far as transformers' do in bfloat16."""
_MOVEMENTS = 4
"""Where they move further, a token may be so many times that far below the best."""
_LEAST_TOP1, _ENOUGH_TOKENS = 0.7, 40  # rounding changes about one greedy token in 20
_BEYOND_CHANCE = np.log(1e-9)
_CONTEXT = 8  # tokens of the prompt that decide how an answer's first token is spelt


class WrongAnswer(NamedTuple):
    """The first place at which the answer to one request went wrong."""

    request: str
    prompt: tuple[int, ...]
    position: int
    """In the whole sequence, counting from 0."""
    cause: str

    def __str__(self) -> str:
        return f"{self.request}: at position {self.position}, {self.cause}"


@dataclass
class Judgement:
    """What has been found in a server's answers."""

    wrong: list[WrongAnswer] = field(default_factory=list)
    greedy_best: list[bool] = field(default_factory=list)
    """For each greedy token, whether it was the very best."""
    first_not_best: tuple[Request, int] | None = None
    """The request and step of the first that was not."""
    sampled_best: list[bool] = field(default_factory=list)
    sampled_log_chance: float = 0.0
    """That clients which sample would be given the best token every time."""
    largest_gap: float = 0.0
    """By which a token fell short, as a share of what rounding may explain."""

    def add_wrong(self, request: Request, step: int, cause: str) -> None:
        """Record what went wrong after so many tokens of an answer."""
        self.wrong.append(WrongAnswer(str(request), request.prompt, len(request.prompt) + step, cause))


def judge(
    model: Model, tokenizer: Tokenizer, answers: Sequence[Answer], dtype: str, progress: Progress | None
) -> Judgement:
    """Check every token of these answers in one pass of the model. `dtype` is that of the server's activations.

    Before the server is failed, the shortest answer that seems wrong gets a second pass, which shows whether the model
    is unusually sensitive to rounding just there.
    """
    found, checkable = Judgement(), []
    for answer in answers:
        ids = answer.token_ids if answer.token_ids is not None else _guess_ids(tokenizer, answer.text)
        if answer.failure or (answer.token_ids is not None and not ids):
            found.add_wrong(answer.request, 0, answer.failure or "the answer has no tokens")
        elif strays := [token for token in ids if not 0 <= token < model.recipe.vocab]:
            found.add_wrong(answer.request, ids.index(strays[0]), f"token {strays[0]} is outside the vocabulary")
        else:
            checkable.append((answer, ids[: answer.request.max_tokens]))
    checkable.sort(key=lambda each: len(each[0].request.prompt))
    for (answer, ids), logits in zip(checkable, _logits(model, checkable, progress), strict=True):
        allowances, trial = ROUNDING[dtype] * np.abs(logits).max(axis=1), Judgement()
        _check(trial, answer, ids, logits, tokenizer, allowances)
        if trial.wrong and not found.wrong:
            fed, error = answer.request.prompt + ids[:-1], _ERROR_A_ROUNDING * ROUNDING[dtype]
            with np.errstate(all="ignore"):
                allowances = np.fmax(allowances, _MOVEMENTS * measure_movement(model, fed, logits, error, progress))
        _check(found, answer, ids, logits, tokenizer, allowances)
    is_telling = len(found.greedy_best) >= _ENOUGH_TOKENS and not found.wrong
    if is_telling and found.first_not_best and (top1 := np.mean(found.greedy_best)) < _LEAST_TOP1:
        cause = f"the token was not the best, and neither were {1 - top1:.0%} of all, which rounding does not explain"
        found.add_wrong(*found.first_not_best, cause)
    if found.sampled_log_chance < _BEYOND_CHANCE and all(found.sampled_best):
        request = next(answer.request for answer, _ in checkable if answer.request.top_k > 1)
        found.add_wrong(request, 0, "and everywhere else, clients that sample were given the greedy token")
    return found


def _logits(
    model: Model, answers: Sequence[tuple[Answer, tuple[int, ...]]], progress: Progress | None
) -> Iterator[Floats]:
    """Yield for each answer the logits from which each of its tokens was chosen."""
    if not answers:
        return
    inputs = [answer.request.prompt + ids[:-1] for answer, ids in answers]
    tokens, paths = Tokens.merged(inputs)
    rows = [paths[fed][len(answer.request.prompt) - 1 :] for fed, (answer, _) in zip(inputs, answers, strict=True)]
    wanted = np.unique(np.concatenate(rows))
    with np.errstate(all="ignore"):  # a NaN shows in the result
        states = model.states(tokens, progress=progress, stage="Checking on the CPU")
        logits = model.logits(states[wanted], range(model.recipe.vocab))
    for own in rows:
        yield logits[np.searchsorted(wanted, own)]


def _check(
    found: Judgement, answer: Answer, ids: tuple[int, ...], logits: Floats, tokenizer: Tokenizer, allowances: Floats
) -> None:
    """Check an answer up to its first wrong token, or to where its text no longer tells which tokens it had."""
    request = answer.request
    for step, row in enumerate(logits):
        if not np.isfinite(row).all():
            return found.add_wrong(request, step, "the CPU model's logits are not finite")
        top = np.sort(np.partition(row, -min(request.top_k, len(row)))[-request.top_k :])
        allowance, best = float(allowances[step]), int(row.argmax())
        given = list(ids[step : step + 1])
        if answer.token_ids is None:
            allowed = np.flatnonzero(row >= top[0] - allowance).tolist()
            given = _spelling_on(tokenizer, answer, ids[:step], allowed) or given
        if not given:
            return found.add_wrong(request, step, f"it gave {answer.text!r:.40}, not {tokenizer.decode([best])!r}")
        token = max(given, key=row.__getitem__)
        gap = float(top[0] - row[token])
        found.largest_gap = max(found.largest_gap, gap / allowance if gap > 0 else 0.0)
        if request.top_k == 1:
            found.greedy_best.append(gap <= 0)
            if gap > 0 and not found.first_not_best:
                found.first_not_best = request, step
        else:
            found.sampled_best.append(token == best)
            found.sampled_log_chance -= float(np.log(np.exp((top - top[-1]) / TEMPERATURE).sum()))
        if gap > allowance:
            rival = repr(tokenizer.decode([best])) if request.top_k == 1 else f"the {request.top_k} best"
            cause = f"it gave {tokenizer.decode([token])!r}, whose logit is {gap:.3g} below {rival}"
            return found.add_wrong(request, step, f"{cause}; rounding explains {allowance:.2g}")
        if given != list(ids[step : step + 1]):
            break
    return None


def _guess_ids(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Return the usual tokens of a text that follows other text, so that no leading space is added or lost."""
    for before in ("\n", "a", "0"):
        own, both = (tokenizer.encode(each, add_special_tokens=False).ids for each in (before, before + text))
        if both[: len(own)] == own:
            return tuple(both[len(own) :])
    return ()


def _spelling_on(tokenizer: Tokenizer, answer: Answer, before: tuple[int, ...], candidates: list[int]) -> list[int]:
    """Return the candidates that could be the next token of an answer of which only the text is known."""
    context, text = list(answer.request.prompt[-_CONTEXT:]), answer.text.lstrip(" ")

    def fits(token: int) -> bool:
        # A token may hold just a part of a character, which is spelt as U+FFFD until the rest comes.
        return text.startswith(continuation(tokenizer, context, [*before, token]).lstrip(" ").rstrip("\ufffd"))

    return list(filter(fits, candidates))
