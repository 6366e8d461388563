"""The lines of `quantize`."""

from collections import defaultdict
from collections.abc import Iterator

from bnfold.cli.render.checks import TIMING_STYLES, fidelity
from bnfold.cli.render.lines import Line, change, plural, rounded, shapes
from bnfold.reports import QuantizeReport
from bnfold.text import listing

_MOST_NOTES = 6


def quantized(report: QuantizeReport) -> Iterator[Line]:
    yield from fidelity(report.outputs)
    counts = f"{report.calibration_samples} calibrated and {report.held_out_samples} others judged"
    yield Line("Samples", f"{counts}, such as {shapes(report.input_shapes)}")
    before, after = report.bytes_before, report.bytes_after
    yield Line("Size", f"{rounded(before, 'B')} -> {rounded(after, 'B')}{change(before, after)}")
    if timing := report.timing:
        times = f"{timing.before.median_ms:.3g} ms -> {timing.after.median_ms:.3g} ms"
        gain = timing.verdict if timing.verdict == "no measurable difference" else f"{timing.speedup:.2f}x"
        yield Line("Latency", f"{times}, {gain}, on one thread of this CPU", TIMING_STYLES[timing.verdict])
    yield Line("In int8", f"{report.int8_layers} of {plural(report.int8_layers + len(report.float_layers), 'layer')}")
    by_reason = defaultdict(list)
    for layer in report.float_layers:
        by_reason[layer.reason].append(layer.name)
    for reason, names in by_reason.items():
        yield Line("In float", f"{listing(names, 2)}: {reason}")
    yield from (line for note in report.notes[:_MOST_NOTES] for line in Line("Note", note, "yellow").wrapped())
    if report.output:
        yield Line("Wrote", str(report.output))
