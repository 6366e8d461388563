"""Loading any kind of checkpoint into a private module: on the CPU, in float32 and in eval mode."""

import copy
import io
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, FakeQuantizeBase, FusedMovingAvgObsFakeQuantize
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from bnfold.data.user_code import import_from_working_folder
from bnfold.errors import BadInput, blaming
from bnfold.pytorch.checkpoints import folders, formats, state_dicts, weights
from bnfold.pytorch.checkpoints.architecture import SPEC, TRUST, Architecture, Arguments, MissingFlag, parse_arguments
from bnfold.pytorch.checkpoints.rebuilding import missing_code
from bnfold.pytorch.checkpoints.sources import registry
from bnfold.pytorch.checkpoints.sources.source import Conventions
from bnfold.pytorch.checkpoints.weights import Weights
from bnfold.pytorch.signature import tensors_in
from bnfold.text import listing

CheckpointLike = str | os.PathLike[str] | nn.Module | ExportedProgram | Mapping[str, object]
ModelArguments = Arguments | Iterable[str]

log = logging.getLogger("bnfold")


@dataclass(frozen=True)
class Checkpoint:
    module: nn.Module
    architecture: str
    key: str | None = None
    conventions: Conventions = field(default_factory=Conventions)
    program: ExportedProgram | None = None
    format: str = "memory"
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_captured(self) -> bool:
        """Whether it is a recorded graph, which has no Python layers left."""
        return self.program is not None or isinstance(self.module, torch.jit.ScriptModule)


def load(
    source: CheckpointLike, model: str | nn.Module | None, model_args: ModelArguments, key: str | None, trust: bool
) -> Checkpoint:
    log.info("loading the checkpoint")
    if not isinstance(source, str | os.PathLike | nn.Module | ExportedProgram | Mapping):
        raise BadInput(f"expected a path, a module or a state dict, not {type(source).__name__}")
    arguments = dict(model_args) if isinstance(model_args, Mapping) else parse_arguments(model_args)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    folder = path and folders.folder_of(path)
    if isinstance(model, nn.Module):
        network: Architecture | None = Architecture(type(model).__name__, lambda: _copy(model), arguments)
    else:
        network = registry.architecture(model, folder, arguments)
    if trust:
        import_from_working_folder()

    checkpoint = _read(path, network, key, trust) if path else _assemble(source, network, key, trust, borrowed=True)
    if arguments and not network:
        raise BadInput(f"--model-arg has no model to go to: add {SPEC}")
    return _ready(replace(checkpoint, files=folders.files_in(folder) if folder else (path,) if path else ()))


def _read(path: Path, network: Architecture | None, key: str | None, trust: bool) -> Checkpoint:
    if network and network.loads_its_weights:
        if key:
            raise BadInput(f"{network.name} finds its own weights, so leave --key out")
        module = network.build()
        return Checkpoint(module, network.name, None, registry.adopt(module, None), format="folder")
    kind, content = formats.read(folders.weights_file(path), trust, network.neighbors if network else {})
    return replace(_assemble(content, network, key, trust, borrowed=False), format=kind.value)


def _assemble(
    content: object, network: Architecture | None, key: str | None, trust: bool, borrowed: bool
) -> Checkpoint:
    """A module with the weights in `content`. If that is `borrowed` from the caller, it must stay unchanged."""
    if isinstance(content, ExportedProgram):
        if not network:
            program = move_to_device_pass(_copy_program(content) if borrowed else content, "cpu")
            return Checkpoint(program.module(), "ExportedProgram", program=program)
        content = content.state_dict
    key = key or registry.preferred_key(content)
    if not (found := weights.gather(content, key)):
        hint = "" if trust else f" that load without {TRUST}"
        raise BadInput(f"the checkpoint holds no tensors and no module{hint}")
    scope = weights.select(found, key) if key else found
    # The weights under --key can go into a module that is saved beside them.
    whole = weights.modules_among(scope) or ([] if network else weights.modules_among(found))
    whole = [saved for saved in whole if not network or network.describes(saved.module)]
    saved = whole[0].module if whole else None

    if saved is not None and not missing_code(saved):
        module, name = _copy(saved) if borrowed else saved, getattr(saved, "original_name", type(saved).__name__)
    elif network:
        module, name, saved = network.build(), network.name, None
    else:
        raise _no_architecture(saved, scope, trust)
    conventions = registry.adopt(module, content)
    try:
        # A saved module keeps its own weights if there are no others. `only` raises if there are several modules.
        if saved is not None and weights.only(whole) is scope[0] and len(scope) == 1:
            return Checkpoint(module, str(name), scope[0].key or None, conventions)
        chosen = weights.best_for(module, scope)
    except MissingFlag as failure:
        failure.knows_inputs = conventions.example is not None
        raise
    state_dicts.load(module, chosen.tensors, name)
    return Checkpoint(weights.unwrapped(module), str(name), chosen.key or None, conventions)


def _no_architecture(saved: nn.Module | None, scope: list[Weights], trust: bool) -> MissingFlag:
    need = f"the checkpoint holds weights but no architecture: add {SPEC}"
    if saved is not None:
        missing = missing_code(saved)
        for source in filter(None, map(registry.source_of, missing)):
            source.library()  # raises if the library is not installed, which is then the real cause
        hint = "" if trust else f", or if that code can be imported, {TRUST}"
        need = f"the saved module needs the code of {listing(missing, 3)}: add {SPEC}{hint}"
    knows_inputs = any(hasattr(saved, name) for name in ("example_input_array", "pretrained_cfg"))
    return MissingFlag(". Also, ".join([need, *weights.likely_choice(scope)]), knows_inputs)


def _copy(module: nn.Module) -> nn.Module:
    module = weights.unwrapped(module)
    # Pruning and weight_norm leave computed tensors on a layer, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(value): value.detach().clone() for value in attributes if torch.is_tensor(value) and value.grad_fn}
    with blaming(f"cannot copy the {type(module).__name__}, which is to stay unchanged"):
        return copy.deepcopy(module, computed)


def _copy_program(program: ExportedProgram) -> ExportedProgram:
    """Copy by saving and loading, since deepcopy breaks a program whose parameter is called `input`."""
    with blaming("cannot copy the program, which is to stay unchanged"):
        torch.export.save(program, file := io.BytesIO())
        copied = torch.export.load(io.BytesIO(file.getvalue()))
    # Saving drops the sign of a lazy view, so the values come from the original.
    originals = program.state_dict | program.constants
    for name, tensor in (copied.state_dict | copied.constants).items():
        if isinstance(tensor, torch.Tensor) and isinstance(original := originals[name], torch.Tensor):
            tensor.data = original.detach().clone()
    return copied


def _ready(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.program:
        return checkpoint  # its mode and types are part of its graph
    module = checkpoint.module
    with blaming(f"cannot put {checkpoint.architecture} in eval mode on the CPU"):
        types = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()} - {torch.float32}
        _resolve_lazy_views(module.cpu().float().eval())
        for layer in module.modules():
            layer.training = False  # some modules override train() to keep layers training
            _freeze_fake_quantization(layer)
    return replace(checkpoint, notes=tuple(f"weights in {dtype} are converted to float32" for dtype in types))


def _resolve_lazy_views(module: nn.Module) -> None:
    """Compute the tensors that are only marked as negated or conjugated, since the exporters read raw storage."""
    held: list[object] = [*module.parameters(), *module.buffers(), *(vars(layer) for layer in module.modules())]
    if isinstance(module, torch.jit.ScriptModule):
        graph: Any = module.inlined_graph  # its nodes are valid only while it is held
        held += [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    for tensor in tensors_in(held):
        if tensor.is_neg() or tensor.is_conj():
            tensor.data = tensor.data.resolve_conj().resolve_neg()


def _freeze_fake_quantization(layer: nn.Module) -> None:
    """An observer goes on learning in eval mode, so the samples of the check would replace the trained ranges."""
    if isinstance(layer, FakeQuantizeBase):
        layer.disable_observer()
    if isinstance(layer, FusedMovingAvgObsFakeQuantize):
        one_per_channel = [len(layer.scale) if axis == layer.ch_axis else 1 for axis in range(4)]
        layer(torch.zeros(one_per_channel))  # brings its scale up to date
        cast(Any, layer).__class__ = FakeQuantize  # it now computes the same, with an operator that ONNX has
