"""What PyTorch computes on inputs of several sizes: the truth that an exported model is held to."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from bnfold import limits
from bnfold.errors import BadInput
from bnfold.pytorch.export.inputs import Input
from bnfold.pytorch.signature import Signature, Tensors, named_outputs
from bnfold.pytorch.user_code import blaming

Sizes = dict[str, int]

# Many networks need multiples of 32, and some need a large image.
_OPEN_SIZES = (64, 224, 256, 512, 3, 1)
_ADVICE = "Give its real shape with --input-shape, or for types other than float32 an example with --inputs"


@dataclass(frozen=True)
class Sample:
    sizes: Sizes
    inputs: Tensors
    outputs: Tensors


class Sampler:
    def __init__(self, signature: Signature, seed: int) -> None:
        self._signature = signature
        self._random = torch.Generator().manual_seed(seed % 2**64)
        self.is_random = False

    def draw(self, inputs: list[Input], hints: list[str]) -> list[Sample]:
        """At least two samples, between which every open dimension changes. `hints` explain a failure."""
        batch_words = {item.shape[0] for item in inputs if item.shape}
        counters = self._batches_tracked()
        try:
            first = self._first_that_runs(inputs, list(_starting_sizes(inputs)), real=True)
        except BadInput as failure:
            raise BadInput(". Also, ".join([str(failure), *hints])) from failure
        if not first.outputs:
            raise BadInput("the model returns no tensors")
        if counters != self._batches_tracked():
            raise BadInput(
                "the model was captured in training mode, so each output depends on the rest of its batch. Call "
                "eval() before tracing or exporting it, or add --model SPEC to take only its weights"
            )

        def changed(change: Callable[[int, int], int]) -> Sizes:
            sizes = enumerate(first.sizes.items(), 1)
            return {
                word: (2 if size == 3 else 3) if word in batch_words else change(size, n) for n, (word, size) in sizes
            }

        others = [
            changed(lambda size, n: size + 32 * n),
            changed(lambda size, _: 2 * size),
            changed(lambda size, _: size - 1),
        ]
        samples = [first, self._first_that_runs(inputs, others)]
        if first.outputs.keys() != samples[1].outputs.keys():
            raise BadInput("the model returns another number of tensors")
        if first.sizes.keys() - batch_words:
            with suppress(BadInput):  # padding that was computed for even sizes fails here, if odd ones run at all
                samples.append(self._run(inputs, changed(lambda size, n: size + 2 * n + 1)))
        return samples

    def _batches_tracked(self) -> list[int]:
        buffers = self._signature.module.named_buffers()
        return [int(buffer) for name, buffer in buffers if name.endswith("num_batches_tracked")]

    def _first_that_runs(self, inputs: list[Input], choices: list[Sizes], real: bool = False) -> Sample:
        failures = []
        for sizes in {tuple(sizes.values()): sizes for sizes in choices}.values():
            try:
                return self._run(inputs, sizes, real)
            except BadInput as failure:
                failures.append(failure)
        raise failures[0]

    def _run(self, inputs: list[Input], sizes: Sizes, real: bool = False) -> Sample:
        tensors = {item.name: self._values(item, sizes, real) for item in inputs}
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        random_state = torch.get_rng_state()
        with blaming(f"the model does not run on {shapes}", _ADVICE), torch.no_grad():
            outputs = named_outputs(self._signature.call({name: tensor.clone() for name, tensor in tensors.items()}))
        self.is_random |= not random_state.equal(torch.get_rng_state())
        # In ONNX, an output cannot have the name of an input.
        renamed = {f"{name}_out" if name in tensors else name: t.detach().clone() for name, t in outputs.items()}
        return Sample(sizes, tensors, renamed)

    def _values(self, item: Input, sizes: Sizes, real: bool) -> Tensor:
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in item.shape)
        count, example = math.prod(shape), item.example
        if not 0 < 4 * count <= limits.GENERATED_INPUT_BYTES:
            raise BadInput(f"an input of shape {list(shape)} is empty or over 1 GiB: change --input-shape")
        if example is None or not item.has_values:
            return torch.randn(shape, generator=self._random, dtype=torch.float32 if example is None else example.dtype)
        if real and example.shape == shape:
            return example
        # The example's own values are valid ones, whether they are pixels, indices or flags.
        return example.flatten()[torch.randint(example.numel(), shape, generator=self._random)]


def _starting_sizes(inputs: list[Input]) -> Iterator[Sizes]:
    for guess in _OPEN_SIZES:
        sizes: Sizes = {}
        for item in inputs:
            for axis, word in enumerate(item.shape):
                if isinstance(word, str):
                    sizes.setdefault(word, item.usual_sizes[axis] if item.usual_sizes else guess if axis else 1)
        yield sizes
