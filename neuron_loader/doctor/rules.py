"""Everything `doctor` can report, as one table. `logs` and `checks` gather the evidence."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from neuron_loader.host.packages import NEURON_PIP, install_command
from neuron_loader.terminal import printable

Severity = Literal["problem", "warning"]
Versions = Mapping[str, str | None]
"""For each package a version specifier that it meets, or None for a package that is not installed."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. Its `id` never changes, and is a heading in docs/troubleshooting.md."""

    id: str
    severity: Severity
    cause: str
    evidence: str
    fix: str
    """A shell command. Words in capitals, such as MODEL, stand for what the evidence did not tell."""
    line: int | None = None
    """Where the evidence is, if it came from a log."""


@dataclass(frozen=True)
class Rule:
    id: str
    cause: str
    fix: str
    """May name {model}, {tp} and {subjects}: the paths or packages at fault."""
    texts: tuple[str, ...] = ()
    """Regular expressions that give it away in a log. A space stands for any white space, as pasted text wraps.
    Each starts with plain letters, which `re` finds many times faster."""
    versions: tuple[Versions, ...] = ()
    """Sets of installed packages that bring it about."""
    severity: Severity = "problem"
    symptom: bool = False
    """It often follows from another failure, so it is listed after the rest."""

    def finding(
        self, evidence: str, *subjects: object, line: int | None = None, model: str = "MODEL", tp: str = "N"
    ) -> Finding:
        fix = self.fix.format(model=shlex.quote(model), tp=tp, subjects=shlex.join(map(str, subjects)))
        return Finding(self.id, self.severity, self.cause, printable(evidence), printable(fix), line)


_PREPARE = "neuron-prep {model} --tp {tp}"
_SERVE = "neuron-prep serve {model} --tp {tp}"
_PLAN = "neuron-prep plan {model} --tp {tp}"
_GOOD_VLLM = "VLLM_TARGET_DEVICE=neuron pip install --no-binary vllm --no-build-isolation --no-deps vllm==0.6.6.post1"

_TABLE = (
    # Host memory and disk.
    Rule(
        "killed-loading-shards",
        "The process ran out of host memory while the stock loader read the whole model into it. "
        "Prepare the model within a memory budget, then serve it with the command that this prints.",
        _PREPARE,
    ),
    Rule(
        "killed-tracing",
        "The process ran out of host memory while NxD Inference traced the model.",
        f"{_PREPARE} --layout nxdi",
    ),
    Rule(
        "killed",
        "A process got SIGKILL, most often from the kernel when the host or container runs out of memory.",
        _PLAN,
        symptom=True,
    ),
    Rule("memory-low", "Too little memory is free to convert and load a model.", "ps -eo rss,pid,args --sort=-rss"),
    Rule(
        "memory-limit-low",
        "A cgroup limit leaves too little memory to load a model.",
        "docker update --memory 8g --memory-swap 8g CONTAINER",
    ),
    Rule(
        "disk-full",
        "A disk is full. Free some space, or point NEURON_LOADER_CACHE at a larger one.",
        "neuron-prep cache prune --older-than 7d",
        texts=("No space left on device",),
    ),
    Rule(
        "disk-low",
        "The cache's disk has no room for a model of 8 billion parameters.",
        "export NEURON_LOADER_CACHE=LARGER_DISK/neuron-loader",
        severity="warning",
    ),
    Rule(
        "cache-read-only",
        "The cache cannot be written, so only what is already in it can be used.",
        "export NEURON_LOADER_CACHE=WRITABLE_FOLDER",
        severity="warning",
    ),
    # Devices.
    Rule(
        "driver-missing",
        "This is a Neuron instance, but the driver is not loaded. A kernel upgrade can leave it unbuilt.",
        'sudo apt-get install --reinstall "linux-headers-$(uname -r)" aws-neuronx-dkms && sudo modprobe neuron',
    ),
    Rule(
        "device-hidden",
        "No Neuron device is visible to the process. A container has to be given each one.",
        "docker run --device /dev/neuron0 IMAGE",
        texts=("No neuron device available",),
    ),
    Rule("device-denied", "This user may not open the Neuron devices.", "sudo chmod a+rw {subjects}"),
    Rule(
        "device-memory",
        "The weights and KV cache do not fit the cores. vLLM sets aside 256 full-length sequences unless told less.",
        _PLAN,
        texts=("Failed to alloc DEVICE memory", r"nrt_tensor_allocate status=4\b"),
    ),
    Rule(
        "tp-unsupported",
        "The runtime does not take this tensor-parallel degree on this instance.",
        _PLAN,
        texts=(r"Unsupported topology\. Supported number",),
    ),
    # Packages.
    Rule(
        "placeholder-package",
        "A Neuron package is the empty placeholder from PyPI. The real one is on AWS's index.",
        f"{NEURON_PIP} {{subjects}}",
        texts=("WRONG PACKAGE",),
    ),
    Rule(
        "toolchain-missing",
        "Part of the Neuron toolchain is not installed. Weights can be converted, but not compiled or loaded.",
        f"{NEURON_PIP} {{subjects}}",
    ),
    Rule(
        "version-conflict",
        "A Neuron package needs another version of a package than the one that is installed.",
        f"{NEURON_PIP} {{subjects}}",
    ),
    Rule(
        "tnx-unsupported",
        "neuron-loader compiles and loads with transformers-neuronx 0.10 to 0.13 only.",
        f"{NEURON_PIP} 'transformers-neuronx>=0.10,<0.14'",
        versions=({"transformers-neuronx": "<0.10"}, {"transformers-neuronx": ">=0.14"}),
    ),
    Rule(
        "nxdi-needs-trn2",
        "From 0.9 (SDK 2.29) AWS supports NxD Inference only on Trn2 and newer.",
        f"{NEURON_PIP} 'neuronx-distributed-inference==0.8.*'",
        severity="warning",
    ),
    # The compiler and the SDK's own cache.
    Rule("compiler-not-on-path", "neuronx-cc is installed, but is not on PATH.", 'export PATH={subjects}:"$PATH"'),
    Rule("compiler-broken", "neuronx-cc does not start.", f"{install_command('neuronx-cc')} --force-reinstall"),
    Rule(
        "compiler-needs-libxml2",
        "The compiler needs a system library that this image lacks.",
        "sudo apt-get install libxml2",
        texts=(r"libxml2\.so\.2\W+cannot open",),
    ),
    Rule(
        "compiler-killed",
        "The compiler was killed, usually for host memory. neuron-prep runs one at a time, with no weights in memory. "
        "If that is still too much, compile on a larger machine and use `neuron-prep cache push`.",
        f"{_PREPARE} --compile require",
        texts=(r"F137\]",),
    ),
    Rule("compiler-hbm", "The compiler estimates that a graph overflows a core's memory.", _PLAN, texts=("XCG815",)),
    Rule(
        "compiler-too-many-instructions",
        "A graph is too large for the compiler. Optimise less, or use fewer or shorter sequences.",
        f"{_PREPARE} --compiler-flags=-O1",
        texts=("Too many instructions after unroll",),
    ),
    Rule(
        "compiler-crashed",
        "The compiler ended abnormally. Compiling by itself shows its own error line and keeps its log.",
        f"{_PREPARE} --compile require",
        texts=(r"F134\]", r"exit (?:status|code):? 70\b", r"returned 70\b"),
        symptom=True,
    ),
    Rule(
        "sdk-cache-failure",
        "The SDK's cache remembers a failed compile, and fails that graph at once even after the cause is gone.",
        "find {subjects} -path '*/MODULE_*/model.log' -delete",
        texts=("Got a cached failed neff",),
    ),
    Rule(
        "sdk-cache-lock",
        "The SDK's cache has a lock that no compiler may own, and waits on it for ever. "
        "Remove it once no machine that shares the cache is compiling.",
        "find {subjects} -name model.hlo_module.pb.lock -delete",
    ),
    # vLLM.
    Rule(
        "triton-too-old",
        "vLLM 0.5.4 to 0.6.3 import a name that triton 2.1 lacks. Neuron does not use triton.",
        "pip uninstall -y triton",
        texts=(r"cannot import name\W+default_dump_dir",),
        versions=({"vllm": ">0.5.3.post1,<0.6.4", "triton": "<2.2"},),
    ),
    Rule(
        "torch-infer-schema",
        "Snapshots of vLLM between 0.6.4.post1 and 0.6.5 do not work with torch 2.1.",
        _GOOD_VLLM,
        texts=(r"infer_schema\(\) takes 1 positional argument",),
        versions=({"vllm": ">0.6.4.post1,<0.6.5", "torch": "<2.2"},),
    ),
    Rule(
        "torch-impl-abstract",
        "vLLM 0.6.3, and 0.7 onwards, need a newer torch than 2.1.",
        _GOOD_VLLM,
        texts=(r"cannot import name\W+impl_abstract",),
        versions=({"vllm": "==0.6.3.*", "torch": "<2.2"}, {"vllm": ">=0.7", "torch": "<2.2"}),
    ),
    Rule(
        "vllm-model-import",
        "vLLM could not import the model's module. The import error, which this command shows, is the cause.",
        "python -c 'import vllm.model_executor.models.llama'",
        texts=("failed to be inspected",),
        symptom=True,
    ),
    Rule(
        "vllm-rpc-timeout",
        "vLLM 0.6.2 and 0.6.3 give up on the engine when one step takes 30 seconds.",
        "export VLLM_RPC_TIMEOUT=100000",
        texts=("Engine loop has died",),
        versions=({"vllm": ">=0.6.2,<0.6.4"},),
        symptom=True,
    ),
    Rule(
        "vllm-swap-space",
        "vLLM refuses swap space (4 GiB a rank) above 70% of host memory, although it uses none on Neuron.",
        f"{_SERVE} -- --swap-space 0",
        texts=("Too large swap space",),
    ),
    Rule(
        "vllm-swap-warning",
        "vLLM warns of its swap space, but uses none on Neuron. This is not what gets a process killed.",
        f"{_SERVE} -- --swap-space 0",
        texts=("Possibly too large swap space",),
        severity="warning",
    ),
    Rule(
        "vllm-no-backend",
        "vLLM found no Neuron back end. From 0.10.2 that is the vllm-neuron package, in a version to match; "
        "before, a placeholder in place of a Neuron package has this effect. Run `neuron-prep doctor` on that host.",
        install_command("vllm-neuron"),
        texts=("Failed to infer device type",),
        versions=tuple(
            {"vllm": ">=0.10.2", "vllm-neuron": None, library: ""}
            for library in ("transformers-neuronx", "neuronx-distributed-inference")
        ),
        symptom=True,
    ),
    Rule(
        "vllm-needs-ray",
        "vLLM 0.5.0 to 0.6.0 ask for Ray above tp 1, although Neuron runs all ranks in one process.",
        f"{_SERVE} -- --distributed-executor-backend mp",
        texts=("Unable to load Ray",),
        versions=({"vllm": ">=0.5.0,<0.6.1", "ray": None},),
    ),
    Rule(
        "vllm-cache-operations",
        "The Neuron back end of vLLM 0.4.3 to 0.5.0.post1 fails in LLM.generate. It is mended from 0.5.1.",
        _GOOD_VLLM,
        texts=("Cache operations are not supported",),
        versions=({"vllm": ">=0.4.3,<0.5.1"},),
    ),
    Rule(
        "vllm-framework-variable",
        "vLLM 0.9 to 0.10.1 reject VLLM_NEURON_FRAMEWORK=transformers-neuronx even when it is installed. "
        "They choose it themselves when NxD Inference is absent.",
        "unset VLLM_NEURON_FRAMEWORK && pip uninstall -y neuronx-distributed-inference",
        texts=("Specified framework transformers-neuronx",),
    ),
    Rule(
        "vllm-block-size",
        "A sequence outgrew its block. On Neuron the block size must equal --max-model-len; the launcher sets it.",
        _SERVE,
        texts=(r"assert len\(block_table\) == 1",),
    ),
    Rule(
        "vllm-needs-max-model-len",
        "vLLM 0.6 fails like this on Neuron when --max-model-len, from which it takes its block size, is not given.",
        f"{_SERVE} --max-model-len 2048",
        texts=(r"TypeError: [^\n]{0,60}\Wint\W+and\W+NoneType",),
        symptom=True,
    ),
    Rule(
        "vllm-prefix-caching",
        "vllm-neuron turns prefix caching on by default, and then needs a block size.",
        f"{_SERVE} -- --no-enable-prefix-caching",
        texts=("block_size must be set",),
    ),
    # Our plugin.
    Rule(
        "plugin-needs-launcher",
        "vLLM before 0.5.5 has no plugins, so only the launcher keeps it from the stock load.",
        _SERVE,
        severity="warning",
    ),
    Rule(
        "plugin-not-registered",
        "vLLM will not find the plugin, as neuron-loader is not installed in this environment with its entry point.",
        "pip install --force-reinstall --no-deps NEURON_LOADER_WHEEL_OR_URL",
    ),
    Rule("plugin-excluded", "VLLM_PLUGINS leaves the plugin out.", 'export VLLM_PLUGINS="$VLLM_PLUGINS,neuron_loader"'),
    Rule("plugin-disabled", "The plugin is turned off.", "unset {subjects}", severity="warning"),
    Rule(
        "plugin-broken",
        "The plugin fails to import. vLLM only logs that, and goes on to the stock load.",
        "pip install --force-reinstall NEURON_LOADER_WHEEL_OR_URL",
        texts=(r"Failed to load plugin neuron_loader",),
    ),
)

RULES = {rule.id: rule for rule in _TABLE}


def in_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Root causes, then symptoms, then warnings; each kind in the order of the log."""
    return tuple(sorted(findings, key=lambda it: (it.severity == "warning", RULES[it.id].symptom, it.line or 0)))
