"""The lines of `verify` and `bench`."""

from collections.abc import Iterator

from bnfold.cli.render.lines import Line, plural, shapes
from bnfold.reports import BenchReport, Fidelity, Latency, VerifyReport

_CPU = "CPUExecutionProvider"
_MOST_OUTPUTS = 8
TIMING_STYLES = {"faster": "green", "slower": "red", "no measurable difference": ""}


def verification(report: VerifyReport) -> Iterator[Line]:
    yield Line("Verdict", report.verdict, "bold green" if report else "bold red")
    if shown := report.first_mismatch or report.worst:
        is_excused = shown.error == shown.tolerance > 0  # the limit was raised to what rounding explains
        limit = "explained by rounding" if is_excused else f"tolerance {shown.tolerance:.1e}"
        yield Line("Error", f"{shown.error:.1e} ({limit}) at '{shown.tensor}'")
    yield from fidelity(report.outputs)
    if report.tensors_compared:
        yield Line("Compared", f"{plural(report.tensors_compared, 'tensor')}, on {shapes(*report.input_shapes)}")
    if report and report.reason:
        yield Line("Note", report.reason, "yellow")


def fidelity(outputs: tuple[Fidelity, ...]) -> Iterator[Line]:
    """A line for each output, or if there are many, for the worst ones."""
    worst = sorted(outputs, key=lambda each: each.snr_db)[:_MOST_OUTPUTS]
    for index, each in enumerate(output for output in outputs if output in worst):
        agreement = "" if each.top1_agreement is None else f", top-1 agrees on {each.top1_agreement:.0%}"
        yield Line("" if index else "SNR", f"{each.snr_db:.1f} dB at '{each.tensor}'{agreement}", "bold")
    if len(outputs) > len(worst):
        yield Line("", f"and {len(outputs) - len(worst)} better, which --json lists", "dim")


def bench(report: BenchReport, inputs: str | None = None) -> Iterator[Line]:
    setting = f"with {report.provider} and {plural(report.threads, 'thread')}"
    yield Line("Timed", f"on {inputs or shapes(report.input_shapes)}, {setting}")
    if report.provider != _CPU:
        yield from _placement(report.optimiser_on.before, report.optimiser_on.after)
    yield Line("Optimizer", f"{'before (median, p95)':<24}{'after (median, p95)':<24}speed-up (95% interval)", "dim")
    for state, timing in (("on", report.optimiser_on), ("off", report.optimiser_off)):
        before, after = (f"{each.median_ms:.4g}, {each.p95_ms:.4g} ms" for each in (timing.before, timing.after))
        low, high = timing.interval
        text = f"{before:<24}{after:<24}{timing.speedup:.2f}x ({low:.2f} to {high:.2f}), {timing.verdict}"
        yield Line(f"  {state}", text, TIMING_STYLES[timing.verdict])


def _placement(*models: Latency) -> Iterator[Line]:
    before, after = (f"{each.nodes.get(_CPU, 0)} of {plural(sum(each.nodes.values()), 'node')}" for each in models)
    fell = any(_CPU in each.nodes for each in models)
    yield Line("On the CPU", f"{before} before, {after} after", "yellow" if fell else "")
    if not all(each.on_device for each in models):
        yield Line(
            "Note", "inputs and outputs were in the host's memory, so any copying of them is timed too", "yellow"
        )
