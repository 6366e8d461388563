"""The lines of `export`."""

from collections.abc import Iterator

from bnfold.cli.render import checks, fold
from bnfold.cli.render.lines import Line
from bnfold.reports import ExportReport, Movement, RecalibrationReport, Shape

_LAYERS_SHOWN = 10


def exported(report: ExportReport) -> Iterator[Line]:
    yield Line("Loaded", f"{report.architecture}{f' from {report.key}' if report.key else ''} ({report.format})")
    if report.recalibration:
        yield from _recalibration(report.recalibration)
    if report.outputs:
        yield Line("Exported", f"{_signature(report.inputs)} -> {_signature(report.outputs)}, opset {report.opset}")
        yield Line("Types", ", ".join(f"{name} {kind}" for name, kind in report.types.items()))
    if report.metadata:
        yield Line("Metadata", ", ".join(report.metadata))
    if report.fold:
        yield from fold.at_a_glance(report.fold)
    elif report.outputs:
        yield Line("BatchNorms", str(report.batchnorms), "bold")
    if report.verification is not None:
        yield Line("Checked", "in onnxruntime against PyTorch")
        yield from checks.verification(report.verification)
    yield from (Line("Note", note, "yellow") for note in report.notes)
    if report.output:
        yield Line("Wrote", str(report.output))


def _signature(shapes: dict[str, Shape]) -> str:
    return ", ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in shapes.items())


def _recalibration(report: RecalibrationReport) -> Iterator[Line]:
    work = f"samples: {report.samples}, passes: {report.passes}, processes: {report.processes}"
    yield Line("Statistics", f"BatchNorms: {len(report.layers)}, {work}")
    layers = sorted(report.layers, key=lambda layer: -(layer.mean_shift or 0))
    yield from (Line("", f"{layer.name}: {_movement(layer)}", "dim") for layer in layers[:_LAYERS_SHOWN])
    if len(layers) > _LAYERS_SHOWN:
        yield Line("", f"and {len(layers) - _LAYERS_SHOWN} more, which --json lists", "dim")
    if report.unused:
        yield Line("", f"no sample reaches {', '.join(report.unused)}", "dim")


def _movement(layer: Movement) -> str:
    if layer.mean_shift is None:
        return "had no statistics"
    return f"mean moved by up to {layer.mean_shift:.3g} std; largest change of std: {layer.std_ratio:.3g}x"
