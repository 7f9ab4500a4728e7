"""Diagnoses a log of any size, a block at a time. It looks at nothing but the log."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from neuron_loader.doctor.rules import RULES, Finding, in_order
from neuron_loader.doctor.sdk_cache import DEFAULT_SDK_CACHE
from neuron_loader.host.packages import requirement
from neuron_loader.units import KiB, MiB

_BLOCK = MiB
_BEFORE, _AFTER = 100, 200  # how much of a long line is shown around a match

# As the terminal gets them, and as JSON logs, syslog and `cat -v` spell them out.
_COLOURS = [re.compile(re.escape(esc) + r"\[[0-9;?]*[A-Za-z]") for esc in ("\x1b", r"\u001b", r"\x1b", "#033", "^[")]
# These lines quote a user's prompt, which may say anything.
_PROMPTS = (re.compile(r"Received request.*"), re.compile(r"Generated text.*"))
_SECRETS = re.compile(r"""((?:--api.key|--hf.token|api_key=|hf_token=)[\\'"=, ]*)[^\s\\'",]+|\bhf_\w{20,}""")

_QUOTED = r"""\\?['"]([\w/.~][^'"\\\n]{0,300})"""
_BARE = r"""([\w/.~][^\s'",\\]{0,300})"""
_NUMBER = r"""[\\'"=:, ]+(\d{1,4})\b"""

# What marks the course of a run. Those with groups carry a value.
_MARKS = {
    "model": (
        rf"""--model(?:[= ]|\\?['"], ?)(?:{_QUOTED}|{_BARE})""",
        rf"vllm serve (?:{_QUOTED}|{_BARE})",
        rf"""model(?<![\w-]model)(?:_tag)?(?:=|\\?['"]: ){_QUOTED}""",
    ),
    "tp": (rf"tensor(?<!\wtensor)[-_]parallel[-_]size{_NUMBER}", rf"-tp(?<![\w]-tp){_NUMBER}"),
    "started": ("vLLM API server version", "Initializing an? (?:V[01] )?LLM engine"),
    "loading": (r"Loading checkpoint shards(?:\W+(\d+)%)?",),
    "tracing": ("generating HLO",),
    "waiting": (r"Another process must be compiling",),
    "compiled": ("Compiler status PASS", "Using a cached neff"),
    "ready": ("Uvicorn running", "Application startup complete", "Avg prompt throughput", "Processed prompts"),
    "traceback": (r"Traceback \(most recent",),
    "sigkill": (
        r"Killed(?=[^\S\n]*(?:$|\r|\\[nr])|[^\S\n]{2}|: 9| process \d)",
        r"killed(?<=zsh: killed)",
        r"OOMKilled(?!\W+false)",
        r"oom-kill",
        r"SIGKILL(?:(?<=Signals\.SIGKILL)|(?<=\(SIGKILL)|(?<=signal\sSIGKILL))",
        r"status=9/KILL",
        r"exit(?:ed)?\s?(?:with )?(?:code|status)\W{1,3}(?:137|(?<=-)9)\b",
        r"Exit(?:ed| ?Code)\W+137\b",
    ),
}

_STOPPED_WHILE = {"loading": "killed-loading-shards", "waiting": "sdk-cache-lock"}
_KILLED_WHILE = {"loading": "killed-loading-shards", "tracing": "killed-tracing"}

# What a fix is aimed at when a log, unlike a look at the host, does not tell.
_SUBJECTS = {
    "placeholder-package": [requirement(dist) for dist in ("transformers-neuronx", "torch-neuronx", "neuronx-cc")],
    "sdk-cache-failure": [DEFAULT_SDK_CACHE],
    "sdk-cache-lock": [DEFAULT_SDK_CACHE],
}
_CACHE_IN_LINE = re.compile(r"(?<!\S)(/[^\s'\"]*?)/neuronxcc-[^/\s]+/MODULE_")


class _Sighting(NamedTuple):
    line: int
    match: re.Match[str]

    def excerpt(self) -> str:
        text, start, end = self.match.string, self.match.start(), self.match.end()
        # Secrets go first, from a wider span, so that the cut cannot part one from the flag that marks it.
        before = re.split(r"[\r\n]", text[max(0, start - KiB) : start])[-1]
        after = self.match[0] + re.split(r"[\r\n]", text[end : end + KiB])[0]
        before, after = (_SECRETS.sub(r"\1***", part) for part in (before, after))
        return " ".join((before[-_BEFORE:] + after[:_AFTER]).split())


@dataclass
class _Story:
    """Follows a run from stage to stage, since what a kill means depends on when it came."""

    facts: dict[str, str] = field(default_factory=lambda: {"model": "", "tp": ""})
    """The model and tp last named."""
    found: dict[str, tuple[int, str, dict[str, str]]] = field(default_factory=dict)
    """For each rule its first line and evidence, with the facts as they then stood."""
    stage: str = ""
    unfinished: tuple[str, _Sighting] | None = None
    """The rule that applies if the run ends here: a container's log has no line for the kill or the hang."""

    def add(self, kind: str, sighting: _Sighting) -> None:
        value = sighting.match[sighting.match.lastindex or 0]
        if kind in self.facts:
            self.facts[kind] = value
        elif kind == "started":
            self.end_run()
        elif kind in ("loading", "tracing", "waiting", "compiled", "ready"):
            self.stage = kind
            is_midway = kind == "waiting" or (kind == "loading" and value != "100")
            self.unfinished = (_STOPPED_WHILE[kind], sighting) if is_midway else None
        else:
            self.unfinished = None
            if kind == "sigkill":
                self._find(_KILLED_WHILE.get(self.stage, "killed"), sighting)
            elif kind in RULES:
                self._find(kind, sighting)

    def end_run(self) -> None:
        if self.unfinished:
            self._find(*self.unfinished, remark=" (the run gets no further)")
        self.stage, self.unfinished = "", None

    def findings(self) -> Iterator[Finding]:
        for rule, (line, evidence, facts_then) in self.found.items():
            model, tp = (facts_then[name] or self.facts[name] for name in ("model", "tp"))
            subjects = _SUBJECTS.get(rule, [])
            if rule.startswith("sdk-cache"):
                subjects = _CACHE_IN_LINE.findall(evidence)[:1] or subjects
            yield RULES[rule].finding(evidence, *subjects, line=line, model=model or "MODEL", tp=tp or "N")

    def _find(self, rule: str, sighting: _Sighting, remark: str = "") -> None:
        if rule not in self.found:
            self.found[rule] = sighting.line, sighting.excerpt() + remark, dict(self.facts)


def diagnose_log(log: io.BufferedReader) -> tuple[Finding, ...]:
    """What went wrong in this log, root causes first."""
    texts = {rule.id: rule.texts for rule in RULES.values()} | _MARKS
    patterns = [(kind, _compiled(text)) for kind in texts for text in texts[kind]]
    story, line = _Story(), 1
    for block in _blocks(log):
        matches = [(kind, match) for kind, pattern in patterns for match in pattern.finditer(block)]
        position = 0
        for kind, match in sorted(matches, key=lambda found: found[1].start()):
            line += block.count("\n", position, match.start())
            position = match.start()
            story.add(kind, _Sighting(line, match))
        line += block.count("\n", position)
    story.end_run()
    return in_order(story.findings())


def _compiled(text: str) -> re.Pattern[str]:
    """A space between two words also stands for the line break of a wrapped paste."""
    return re.compile(re.sub(r"(?<=\w) (?=\w)", r"\\s+", text), re.MULTILINE)


def _blocks(log: io.BufferedReader) -> Iterator[str]:
    """The log's text without colours or prompts, cut at line ends."""
    start = log.peek(2)[:2]
    is_utf16 = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's `>` writes
    raw = gzip.GzipFile(fileobj=log) if start == b"\x1f\x8b" else log
    text = io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8", errors="replace", newline="\n")
    try:
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            for noise in (*_COLOURS, *_PROMPTS):
                block = noise.sub("", block)
            yield block
    finally:
        text.detach()  # the caller's file stays open
