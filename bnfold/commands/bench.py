"""`bnfold bench`: the latency of two models, side by side."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bnfold.check.inputs.feeder import Feeder
from bnfold.check.interface import pair_inputs
from bnfold.check.runtime import Libraries
from bnfold.check.user_inputs import ArraysLike, ShapesLike
from bnfold.commands.timing.providers import CPU, ProviderOptions, ProviderRuntime, find_provider
from bnfold.commands.timing.race import Contestant, check_min_speedup, race, require_speedup
from bnfold.errors import BadInput, owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite
from bnfold.files.load import Document, ModelFile, ModelLike
from bnfold.files.provenance import Provenance
from bnfold.graph.analysis import Analysis
from bnfold.reports import BenchReport


@owns_its_faults
def bench(
    original: ModelLike,
    other: ModelLike,
    *,
    threads: int = 1,
    provider: str = CPU,
    provider_options: ProviderOptions = (),
    plugin: str | os.PathLike[str] | None = None,
    by_position: bool = False,
    min_speedup: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    input_shapes: ShapesLike = (),
    inputs: ArraysLike = None,
    seed: int = 0,
    custom_ops: Libraries = (),
) -> BenchReport:
    """Time two models.

    With `min_speedup`, raises CheckFailed if the speed-up with the optimizer on is below it, and CouldNotVerify if the
    timings are too noisy to tell.
    """
    if threads < 1:
        raise BadInput(f"--threads must be 1 or more, not {threads}")
    check_min_speedup(min_speedup)
    if plot is not None:
        from bnfold.commands.timing import plotting  # matplotlib is slow to import

        plotting.check_format(Path(plot))
    runtime = ProviderRuntime(tuple(custom_ops), threads=threads, on=find_provider(provider, provider_options, plugin))
    provenance = Provenance()
    first, second = provenance.load(original), provenance.load(other)
    data_files = first.file.data_files | second.file.data_files
    refuse_to_overwrite(plot, original, other, *data_files, inputs, plugin, *runtime.custom_ops)
    names = pair_inputs(first.model, second.model, by_position)
    Analysis(second.model)  # refuses a model that is past the limits
    read = provenance.digests()  # waits for the hashing, which would disturb the timings
    report = replace(measure(first, second.file, runtime, input_shapes, inputs, seed, names, min_speedup), read=read)
    if plot is not None:
        plotting.draw(report, (first.file.name, second.file.name), Path(plot))
    require_speedup(report.optimiser_on, min_speedup, report)
    return report


def measure(
    original: Document,
    other: ModelFile,
    runtime: ProviderRuntime,
    input_shapes: ShapesLike,
    inputs: ArraysLike,
    seed: int,
    other_names: Mapping[str, str] = {},
    min_speedup: float | None = None,
) -> BenchReport:
    """Time two models, for as long as `require_speedup` needs to decide `min_speedup`.

    `other_names` gives the name that an input of the original has in the other model, if that differs.
    """
    feeder = Feeder(original.model.graph, Analysis(original.model), input_shapes, inputs, seed)
    feeds = feeder.example(runtime.open(original.file))
    renamed = {other_names.get(name, name): array for name, array in feeds.items()}
    contestants = [Contestant(original.file, feeds), Contestant(other, renamed)]
    on = race(contestants, replace(runtime, optimize=True), min_speedup)
    off = race(contestants, replace(runtime, optimize=False))
    return BenchReport(on, off, runtime.on.name, runtime.threads, {name: array.shape for name, array in feeds.items()})
