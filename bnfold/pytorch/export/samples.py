"""Sample inputs of several sizes with PyTorch's outputs: the reference for checking an exported model."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from bnfold import limits
from bnfold.check.inputs.cases import first_guesses, variations
from bnfold.errors import BadInput, blaming
from bnfold.pytorch.export.inputs import Input
from bnfold.pytorch.export.outputs import Outputs, named_tensors
from bnfold.pytorch.signature import Signature, Tensors

Sizes = dict[str, int]

_INTEGERS = (range(1, 3), range(2))  # a length must not be 0, and an index may have only two values
_ADVICE = "Give its real shape with --input-shape, a type other than float32 with --input-type, or both with --inputs"


@dataclass(frozen=True)
class Sample:
    sizes: Sizes
    inputs: Tensors
    outputs: Tensors
    places: dict[str, int]  # of each output, among all the tensors that the module returns


class Sampler:
    def __init__(self, signature: Signature, outputs: Outputs, seed: int) -> None:
        self._signature, self._outputs = signature, outputs
        self._random = torch.Generator().manual_seed(seed % 2**64)
        self.is_random = False

    def draw(self, inputs: list[Input], hints: list[str]) -> list[Sample]:
        """At least two samples, between which every dynamic dimension changes. `hints` explain a failure."""
        symbols = [symbol for item in inputs for symbol in item.shape if isinstance(symbol, str)]
        batches = [symbol for symbol in symbols if any(item.shape[:1] == (symbol,) for item in inputs)]
        others = [symbol for symbol in symbols if symbol not in batches]
        usual = {symbol: size for item in inputs for symbol, size in zip(item.shape, item.usual_sizes, strict=False)}
        guesses = [
            {symbol: usual.get(symbol, guess[symbol]) for symbol in symbols} for guess in first_guesses(batches, others)
        ]
        counters = self._batches_tracked()
        try:
            first = self._first_that_runs(inputs, guesses, real=True)
        except BadInput as failure:
            raise BadInput(". Also, ".join([str(failure), *hints])) from failure
        if not first.outputs:
            raise BadInput("the model returns no tensors")
        if counters != self._batches_tracked():
            raise BadInput(
                "the model was captured in training mode, so each output depends on the rest of its batch. Call "
                "eval() before tracing or exporting it, or add --model SPEC to take only its weights"
            )

        changed, *optional = variations(first.sizes, batches)
        samples = [first, self._first_that_runs(inputs, changed)]
        if others:  # to tell an output's fixed sizes from those that change only in steps
            optional.append([first.sizes | {symbol: 2 * first.sizes[symbol] for symbol in others}])
        for choices in optional:
            with suppress(BadInput):
                samples.append(self._first_that_runs(inputs, choices))
        if any(sample.places != first.places for sample in samples):
            raise BadInput("the model returns another number of tensors")
        return samples

    def guessed_types(self, inputs: list[Input], sample: Sample) -> list[str]:
        """The inputs that are float32 only by default, though the model also runs on integers there."""
        guessed = []
        for name in (item.name for item in inputs if item.dtype is None):
            with suppress(BadInput):
                self._call(sample.inputs | {name: torch.ones_like(sample.inputs[name], dtype=torch.int64)})
                guessed.append(name)
        return guessed

    def _batches_tracked(self) -> list[int]:
        buffers = self._signature.module.named_buffers()
        return [int(buffer) for name, buffer in buffers if name.endswith("num_batches_tracked")]

    def _first_that_runs(self, inputs: list[Input], choices: list[Sizes], real: bool = False) -> Sample:
        failures = []
        has_integers = any(item.example is None and item.dtype not in (None, torch.float32) for item in inputs)
        distinct = {tuple(sizes.values()): sizes for sizes in choices}.values()
        for sizes, integers in product(distinct, _INTEGERS if has_integers else _INTEGERS[:1]):
            try:
                tensors = {item.name: self._values(item, sizes, integers, real) for item in inputs}
                result = self._call(tensors)
            except BadInput as failure:
                failures.append(failure)
            else:
                places, returned = self._outputs.places(result, tensors), list(named_tensors(result).values())
                return Sample(
                    sizes, tensors, {name: returned[n].detach().clone() for name, n in places.items()}, places
                )
        raise failures[0]

    def _call(self, tensors: Tensors) -> object:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        random_state = torch.get_rng_state()
        with blaming(f"the model does not run on {shapes}", _ADVICE), torch.no_grad():
            result = self._signature.call({name: tensor.clone() for name, tensor in tensors.items()})
        self.is_random |= not random_state.equal(torch.get_rng_state())
        return result

    def _values(self, item: Input, sizes: Sizes, integers: range, real: bool) -> Tensor:
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in item.shape)
        example, dtype = item.example, item.dtype or torch.float32
        if not 0 < 4 * math.prod(shape) <= limits.GENERATED_INPUT_BYTES:
            raise BadInput(f"an input of shape {list(shape)} is empty or over 1 GiB: change --input-shape")
        if example is not None and item.uses_example:
            if real and example.shape == shape:
                return example
            # The example's own values are valid ones, whether they are pixels, indices or flags.
            return example.flatten()[torch.randint(example.numel(), shape, generator=self._random)]
        if dtype.is_floating_point:
            return torch.randn(shape, generator=self._random, dtype=dtype)
        values = {torch.bool: range(2), torch.uint8: range(256)}.get(dtype, integers)
        return torch.randint(values.start, values.stop, shape, generator=self._random, dtype=dtype)
