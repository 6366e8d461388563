"""Several models in one call: finding them, naming their results, and going on after one fails."""

import gc
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from bnfold.errors import BadInput, BnfoldError, owns_its_faults
from bnfold.files.atomic import real
from bnfold.files.external import common_folder
from bnfold.files.load import ModelLike
from bnfold.reports import BatchEntry, BatchReport, FoldReport

PathLike = str | os.PathLike[str]
Models = ModelLike | Iterable[PathLike]
Output = PathLike | Callable[[Path], PathLike] | None

_log = logging.getLogger("bnfold")


def folded_name(source: Path) -> Path:
    return source.parent / f"{source.stem}.folded.onnx"


def for_each(
    model: Models, output: Output, job: Callable[[ModelLike, Path | None], FoldReport]
) -> FoldReport | BatchReport:
    """Give `job` each model and where its result goes."""
    if isinstance(model, str | os.PathLike):
        # One model with an output folder is a batch too, so the report has the same form if a glob matches once.
        if _is_folder(model) or _is_folder(output):
            return _run_batch([model], output, job)
        output = output(Path(model)) if callable(output) else output
    elif isinstance(model, Iterable) and not isinstance(model, bytes):
        return _run_batch(list(model), output, job)
    if callable(output) or _is_folder(output):
        raise BadInput("a model in memory has no name of its own: name the file to write")
    return job(model, None if output is None else Path(output))


def _run_batch(models: list[PathLike], output: Output, job: Callable[[Path, Path | None], FoldReport]) -> BatchReport:
    """If any model fails, raises the failure with the highest status after the last one."""
    sources, skipped = _sources(models, will_write=output is not None)
    targets = _targets(sources, output)
    owners = {real(source): source for source in sources}

    @owns_its_faults
    def attempt(source: Path, target: Path | None) -> FoldReport:
        if target and (owner := owners.setdefault(real(target), source)) != source:
            raise BadInput(f"cannot write {target}: that would overwrite {owner} or its result")
        return job(source, target)

    entries: list[BatchEntry] = []
    worst = None
    for source, target in zip(sources, targets, strict=True):
        _log.info("%s", source.name, extra={"done": len(entries), "total": len(sources)})
        try:
            entries.append(BatchEntry(source, 0, None, attempt(source, target)))
        except BnfoldError as failure:
            found = failure.report if isinstance(failure.report, FoldReport) else None
            entries.append(BatchEntry(source, failure.exit_status, str(failure), found))
            if not worst or failure.exit_status > worst.exit_status:
                worst = failure
        gc.collect()  # a graph is full of cycles, which would keep its weights in memory
    reports = [entry.report for entry in entries if entry.report]
    read = tuple(digest for each in reports for digest in each.read)
    written = tuple(digest for each in reports for digest in each.written)
    report = BatchReport(tuple(entries), tuple(skipped), read=read, written=written)
    if worst:
        raise type(worst)(f"{len(report.failed)} of {len(entries)} models failed", report) from worst
    return report


def _sources(models: list[PathLike], will_write: bool) -> tuple[list[Path], list[Path]]:
    """The models without duplicates, and those that are skipped as results of an earlier run."""
    if not models or not all(isinstance(item, str | os.PathLike) for item in models):
        raise BadInput("a list of models must hold one or more paths")
    named = dict.fromkeys(map(Path, models))
    paths = [path for item in named for path in (_models_in(item) if _is_folder(item) else [item])]
    unique = list({real(path.parent) / path.name: path for path in paths}.values())
    results = set(map(folded_name, unique))
    skipped = dict.fromkeys(path for path in unique if path in results and (will_write or path not in named))
    return [path for path in unique if path not in skipped], list(skipped)


def _models_in(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".onnx" and not path.is_dir())
    if not paths:
        raise BadInput(f"{folder} is a folder without .onnx files")
    return paths


def _targets(sources: list[Path], output: Output) -> list[Path | None]:
    """Where each result goes. Models with the same name keep the parent folders that tell them apart."""
    if output is None or callable(output):
        return [Path(output(source)) if output else None for source in sources]
    folder = Path(output)
    if not _is_folder(output) and (folder.suffix.lower() == ".onnx" or os.path.lexists(folder)):
        raise BadInput(f"cannot write several models to the file {output}: name a folder, as in -o folded/")
    results = [real(source.parent) / folded_name(source).name for source in sources]
    namesakes = defaultdict(list)
    for result in results:
        namesakes[result.name.casefold()].append(result)
    roots = {name: common_folder(paths) for name, paths in namesakes.items()}
    return [folder / result.relative_to(roots[result.name.casefold()]) for result in results]


def _is_folder(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and (os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)))  # noqa: PTH112
