"""From whatever was saved to a module of our own: on the CPU, in float32 and in eval mode."""

import copy
import io
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from bnfold.errors import BadInput
from bnfold.pytorch.checkpoints import architecture, formats, weights
from bnfold.pytorch.checkpoints.architecture import SPEC, Architecture
from bnfold.pytorch.checkpoints.unpickling import TRUST, missing_code
from bnfold.pytorch.user_code import blaming, import_from_working_folder, listing

CheckpointLike = str | os.PathLike[str] | nn.Module | ExportedProgram | Mapping[str, object]
ModelArguments = Mapping[str, object] | Iterable[str]

log = logging.getLogger("bnfold")


@dataclass(frozen=True)
class Checkpoint:
    module: nn.Module
    architecture: str
    key: str | None = None
    program: ExportedProgram | None = None
    format: str = "memory"
    file: Path | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_captured(self) -> bool:
        """Whether it is a recorded graph, which has no Python layers left."""
        return self.program is not None or isinstance(self.module, torch.jit.ScriptModule)


def refuse_to_overwrite(output: Path, *sources: object) -> None:
    for source in sources:
        if (
            isinstance(source, str | os.PathLike)
            and output.exists()
            and Path(source).exists()
            and output.samefile(source)
        ):
            raise BadInput(f"the output would overwrite {source}: name another file with -o")


def load(
    source: CheckpointLike, model: str | nn.Module | None, model_args: ModelArguments, key: str | None, trust: bool
) -> Checkpoint:
    log.info("loading the checkpoint")
    if not isinstance(source, str | os.PathLike | nn.Module | ExportedProgram | Mapping):
        raise BadInput(f"expected a path, a module or a state dict, not {type(source).__name__}")
    arguments = dict(model_args) if isinstance(model_args, Mapping) else architecture.parse_arguments(model_args)
    network = None
    if isinstance(model, nn.Module):
        network = Architecture(type(model).__name__, lambda: _copy(weights.unwrapped(model)), arguments)
    elif model is not None:
        network = architecture.from_spec(model, arguments)

    if trust:
        import_from_working_folder()
    if isinstance(source, str | os.PathLike):
        file = formats.weights_file(Path(source))
        kind = formats.identify(file)
        if not network and file.name in formats.HUB_FILES:
            network = architecture.from_timm_config(file.with_name("config.json"), arguments)
        content = formats.read(file, kind, trust, network.neighbours if network else {})
        with blaming(f"cannot use what {file} holds"):
            checkpoint = replace(_assemble(content, network, key, trust, borrowed=False), format=kind.value, file=file)
    else:
        checkpoint = _assemble(source, network, key, trust, borrowed=True)
    if arguments and not network:
        raise BadInput(f"--model-arg has no model to go to: add {SPEC}")
    return _ready(checkpoint)


def _assemble(
    content: object, network: Architecture | None, key: str | None, trust: bool, borrowed: bool
) -> Checkpoint:
    if isinstance(content, ExportedProgram):
        if not network:
            program = move_to_device_pass(_copy_program(content) if borrowed else content, "cpu")
            return Checkpoint(program.module(), "ExportedProgram", program=program)
        content = content.state_dict
    if not (found := weights.gather(content, key)):
        hint = "" if trust else f" that load without {TRUST}"
        raise BadInput(f"the checkpoint holds no tensors and no module{hint}")
    scope = weights.select(found, key) if key else found
    # The weights under --key can go into a module that is saved beside them.
    modules = weights.modules_among(scope) or ([] if network else weights.modules_among(found))
    modules = [saved for saved in modules if not network or network.describes(saved.module)]
    saved = weights.only(modules).module if modules else None
    missing = [] if saved is None else missing_code(saved)

    if saved is not None and not missing:
        module, name = _copy(saved) if borrowed else saved, getattr(saved, "original_name", type(saved).__name__)
        if len(scope) == 1 and scope[0].module is saved:
            return Checkpoint(module, name, scope[0].key or None)
    elif network:
        module, name = network.build(), network.name
    elif missing:
        hint = "" if trust else f", or if that code can be imported, {TRUST}"
        raise BadInput(f"the saved module needs the code of {listing(missing, 3)}: add {SPEC}{hint}")
    else:
        raise BadInput(f"the checkpoint holds weights but no architecture: add {SPEC}")
    chosen = weights.best_for(module, scope)
    weights.load(module, chosen, name)
    return Checkpoint(weights.unwrapped(module), name, chosen.key or None)


def _copy(module: nn.Module) -> nn.Module:
    # Pruning and weight_norm leave computed tensors on a layer, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(value): value.detach().clone() for value in attributes if torch.is_tensor(value) and value.grad_fn}
    with blaming(f"cannot copy the {type(module).__name__}, which is to stay unchanged"):
        return copy.deepcopy(module, computed)


def _copy_program(program: ExportedProgram) -> ExportedProgram:
    """Not with deepcopy, which breaks a program whose parameter is called `input`."""
    with blaming("cannot copy the program, which is to stay unchanged"):
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue()))


def _ready(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.program:
        return checkpoint  # its mode and types are part of its graph
    module = checkpoint.module
    with blaming(f"cannot put {checkpoint.architecture} in eval mode on the CPU"):
        types = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()} - {torch.float32}
        module.cpu().float().eval()
        for layer in module.modules():
            layer.training = False  # also where an override of train() would have it otherwise
    return replace(checkpoint, notes=tuple(f"weights in {dtype} are converted to float32" for dtype in types))
