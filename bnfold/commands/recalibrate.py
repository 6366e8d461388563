"""`recalibrate`: replace running averages with the statistics of the whole training set."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from bnfold.data.user_code import hosting, imported_files
from bnfold.errors import owns_its_faults
from bnfold.files.atomic import refuse_to_overwrite, replacing
from bnfold.files.hashing import Hashing, chunks_of
from bnfold.files.provenance import Provenance
from bnfold.pytorch.checkpoints import checkpoint as checkpoints
from bnfold.pytorch.checkpoints.checkpoint import CheckpointLike, ModelArguments
from bnfold.pytorch.recalibration.data import DEFAULT_BATCH_SIZE, Data, DataLike
from bnfold.pytorch.recalibration.ranks import joined
from bnfold.pytorch.recalibration.settle import settle
from bnfold.reports import RecalibrationReport


@owns_its_faults
def recalibrate(
    checkpoint: CheckpointLike,
    data: DataLike,
    output: str | os.PathLike[str] | None = None,
    *,
    model: str | nn.Module | None = None,
    model_args: ModelArguments = (),
    key: str | None = None,
    trust: bool = False,
    samples: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: str = "cpu",
    seed: int = 0,
) -> RecalibrationReport:
    """Give each BatchNorm of a copy of the model the mean and variance that its input has over all of `data`.

    The copy's state dict is written to `output`, or without one the copy is returned as `report.model`.
    In a torch.distributed process group, every rank must call this.
    """
    provenance = Provenance()
    with hosting(), joined() as group:  # the user's data loader may need the process group
        loaded = checkpoints.load(checkpoint, model, model_args, key, trust)
        stream = Data(data, loaded.module, samples, batch_size, seed)
        refuse_to_overwrite(output, *loaded.files, stream.file, *imported_files())
        provenance.add(*loaded.files)
        report = provenance.stamp(settle(loaded, stream, group, device))
    if output is None:
        return replace(report, model=loaded.module)
    if report.rank == 0:
        with replacing(Path(output)) as file:
            torch.save(loaded.module.state_dict(), file)
        report = replace(report, written=(Hashing(Path(output), chunks_of(Path(output))).digest(),))
    return replace(report, output=Path(output))
