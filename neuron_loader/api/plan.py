"""`plan`: whether a model will work on an instance and what it will take, from its config and headers alone."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from neuron_loader.api.forecast import Degree, Forecast, Placement
from neuron_loader.backends import make_plan
from neuron_loader.capacity import fit
from neuron_loader.capacity.estimates import Stage, count_parameters, estimate_stages
from neuron_loader.checkpoint import Checkpoint, open_checkpoint
from neuron_loader.errors import InputError, explaining_os_errors
from neuron_loader.events import Progress
from neuron_loader.host.files import free_disk
from neuron_loader.host.instances import INSTANCES, Instance, find_instance
from neuron_loader.paths import cache_root
from neuron_loader.plans.outputs import Plan
from neuron_loader.request.keywords import takes_options
from neuron_loader.request.resolve import resolve
from neuron_loader.request.table import Options, checked, in_groups
from neuron_loader.settings import DEFAULT_MAX_MEMORY, DEFAULT_TP, Settings
from neuron_loader.units import format_size, parse_size

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Cut(NamedTuple):
    plan: Plan
    settings: Settings


class _Request:
    """The caller's request, tried at any degree. Each degree is planned once, and only when it is needed."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self._checkpoint, self._options, self._model = checkpoint, options, checkpoint.architecture
        self._cuts: dict[int, _Cut | InputError] = {}

    def cut(self, tp: int) -> _Cut:
        if tp not in self._cuts:
            try:
                settings = resolve(self._checkpoint, {**self._options, "tp": tp}, lambda event: None)
                self._cuts[tp] = _Cut(make_plan(self._checkpoint, settings), settings)
            except InputError as error:
                self._cuts[tp] = error
        if isinstance(cut := self._cuts[tp], InputError):
            raise cut
        return cut

    def degree(self, tp: int, instance: Instance) -> Degree:
        try:
            plan, settings = self.cut(tp)
        except InputError as error:
            return Degree(tp, "invalid", 0, 0, error.message)
        sizes = plan.device_bytes_per_rank, fit.kv_bytes(self._model, settings)
        if isinstance(refusal := fit.refusal(self._model, plan, settings, instance), InputError):
            return Degree(tp, "invalid", *sizes, refusal.message)
        spare = fit.spare_bytes(self._model, plan, settings, instance)
        return Degree(tp, "too large" if refusal else "tight" if spare < fit.MARGIN else "fits", *sizes)

    def degrees(self, instance: Instance, chosen: int) -> Iterator[Degree]:
        for tp in sorted({*instance.tp_degrees, chosen}):
            if tp == chosen or self._could_hold(instance, tp):
                yield self.degree(tp, instance)
            else:
                yield Degree(tp, "too large", 0, 0, "It would not fit even in 8 bits.")

    def first_fit(self, places: Sequence[tuple[Instance, int]]) -> tuple[Instance, int] | None:
        """The first place that raises no doubt, or else the first that is not refused."""
        doubtful = None
        for instance, tp in places:
            if self._could_hold(instance, tp) and self.degree(tp, instance).verdict in ("fits", "tight"):
                if not fit.doubts(self._model, *self.cut(tp), instance):
                    return instance, tp
                doubtful = doubtful or (instance, tp)
        return doubtful

    def smallest(self) -> Placement | None:
        if place := self.first_fit(list(_places(INSTANCES, None))):
            instance, tp = place
            return Placement(instance.name, tp, " ".join(fit.doubts(self._model, *self.cut(tp), instance)) or None)
        return None

    def _could_hold(self, instance: Instance, tp: int) -> bool:
        """Two MLP matrices a layer at a byte a weight: a floor that spares planning the hopeless degrees."""
        model = self._model
        return tp * instance.core_bytes >= 2 * model.layers * model.hidden * model.mlp * max(1, model.experts)


@takes_options("source", "weights", "graphs")
def plan(
    model: str | os.PathLike[str],
    *,
    instance: str | None = None,
    max_memory: str | int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    **options: "Unpack[Options]",
) -> Forecast:
    """Say whether `model` fits an instance type, and what each stage will take. No weight is read or downloaded.

    With no `instance`, on a machine that is not a Neuron instance, it takes the smallest type that fits. With no `tp`
    it takes the lowest degree from the default up that fits. A request that does not fit is an answer, not an error:
    see `.fits`.
    """
    budget, known = parse_size(max_memory, "--max-memory"), find_instance(instance)
    with explaining_os_errors():
        checkpoint = open_checkpoint(model, progress=progress, **in_groups(checked(options), "source"))
    request, asked = _Request(checkpoint, options), checked(options).get("tp")
    places = list(_places([known] if known else INSTANCES, asked))
    chosen, tp = request.first_fit(places) or _nearest_miss(request, places)
    layout, settings = request.cut(tp)
    resolve(checkpoint, {**options, "tp": tp}, progress)  # this time aloud, to say which choices were made

    architecture = checkpoint.architecture
    refusal = fit.refusal(architecture, layout, settings, chosen)
    stages = estimate_stages(checkpoint, layout, settings, chosen, budget)
    warnings = list(layout.warnings)
    if not refusal:
        warnings += [*fit.doubts(architecture, layout, settings, chosen), *_host_doubts(stages, chosen)]
    if not instance and known and (free := free_disk(cache_root())) < layout.nbytes:
        warnings.append(f"{cache_root()} has only {format_size(free)} free. Give --out a folder on a larger disk.")
    return Forecast(
        model=checkpoint.name,
        family=architecture.family,
        parameters=count_parameters(checkpoint),
        settings=settings,
        instance=chosen.name,
        instance_source="given" if instance else "detected" if known else "chosen",
        fits=refusal is None,
        refusal=str(refusal) if refusal else None,
        warnings=tuple(warnings),
        smallest=request.smallest(),
        core_bytes=chosen.core_bytes,
        weight_bytes=layout.device_bytes_per_rank,
        kv_bytes=fit.kv_bytes(architecture, settings),
        margin_bytes=fit.MARGIN,
        largest=fit.largest_shapes(architecture, layout, settings, chosen),
        degrees=tuple(request.degrees(chosen, tp)),
        host_bytes=chosen.usable_host_bytes,
        stages=stages,
        disk_bytes=layout.nbytes,
        download_bytes=checkpoint.download_bytes,
    )


def _places(instances: Sequence[Instance], tp: int | None) -> Iterator[tuple[Instance, int]]:
    """Smallest first. Unless asked for, tp 1 comes last: it leaves a core idle."""
    for instance in instances:
        degrees = sorted(instance.tp_degrees, key=lambda each: each < DEFAULT_TP) if tp is None else [tp]
        yield from ((instance, each) for each in degrees)


def _nearest_miss(request: _Request, places: Sequence[tuple[Instance, int]]) -> tuple[Instance, int]:
    """Where nothing fits, what to show: the smallest instance that runs the highest degree that the layout allows."""
    by_degree = sorted(places, key=lambda place: -place[1])
    valid = (place for place in by_degree if request.degree(place[1], place[0]).verdict != "invalid")
    return next(valid, None) or max(places, key=lambda place: place[0].cores)


def _host_doubts(stages: Sequence[Stage], instance: Instance) -> Iterator[str]:
    for stage in stages:
        if stage.host_bytes > instance.usable_host_bytes:
            remedy = (
                " Compile on a larger machine, and use `neuron-prep cache push`." if stage.name == "compile" else ""
            )
            yield (
                f"To {stage.name} may take {format_size(stage.host_bytes)} of host memory (an estimate), "
                f"and {instance.name} has {format_size(instance.usable_host_bytes)}.{remedy}"
            )
