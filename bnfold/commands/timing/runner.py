"""One run of a model, without the copies to and from an accelerator that would hide how long the model takes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from bnfold.algebra.affine import Array
from bnfold.check.runtime import Feeds, Session


class Runner:
    """`run` returns when the model has finished. `on_device` tells whether its inputs and outputs stay there."""

    def __init__(self, session: Session, feeds: Feeds) -> None:
        results = session.run(feeds)
        self.session, self.on_device = session, False
        self.run: Callable[[], object] = lambda: session.native.run(None, feeds)
        memories = [*session.native.get_output_memory_infos(), *session.native.get_input_memory_infos()]
        if device := next(filter(_is_device, memories), None):
            # onnxruntime cannot bind strings or sequences, nor allocate on every device, and has no class for that.
            with suppress(Exception):
                self.run, self.on_device = _bound(session.native, feeds, results, device), True


def _bound(native: Any, feeds: Feeds, results: dict[str, Any], device: Any) -> Callable[[], object]:
    binding = native.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)  # copies it to where it is read, once
    for (name, array), memory in zip(results.items(), native.get_output_memory_infos(), strict=True):
        if _is_device(memory):
            binding.bind_ortvalue_output(name, _copy_to(memory, array))
        else:
            binding.bind_output(name)
    binding.synchronize_inputs()
    fence = _copy_to(device, np.zeros(4, np.float32))

    def run() -> None:
        native.run_with_iobinding(binding)
        binding.synchronize_outputs()
        fence.numpy()  # WebGPU has only queued its work so far, but reading anything back waits for the queue

    run()
    return run


def _is_device(memory: Any) -> bool:
    return bool(memory.name != "Cpu" and memory.mem_type.name == "DEFAULT")


def _copy_to(memory: Any, array: Array) -> Any:
    from onnxruntime import OrtValue

    return OrtValue.ortvalue_from_numpy(array, "gpu", memory.device_id, memory.device_vendor_id)
