"""onnxruntime sessions, set up the same way for every command."""

import _thread
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Timer
from typing import Any

from bnfold import limits
from bnfold.algebra.affine import Array
from bnfold.check.workers import run_options
from bnfold.errors import BadInput, BnfoldError, CouldNotVerify, root_cause
from bnfold.files.load import ModelFile

Feeds = dict[str, Array]
Tensors = dict[str, Any]  # arrays, or the lists and dicts that stand for sequences and maps
Libraries = Iterable[str | os.PathLike[str]]

_SILENT = 4  # onnxruntime need not log its errors, since it raises them too


class LoadFailed(CouldNotVerify):
    """onnxruntime refuses a model."""


class RunFailed(CouldNotVerify):
    """A model loads, but fails on some inputs."""


@dataclass(frozen=True)
class Runtime:
    custom_ops: tuple[str | os.PathLike[str], ...] = ()
    optimize: bool = False
    threads: int = 0  # all cores
    pools_memory: bool = True  # onnxruntime's arena, which pays off only in a session that runs many times
    profile_prefix: Path | None = None  # where onnxruntime writes a profile, if it should

    def open(self, file: ModelFile) -> "Session":
        options = self._options(file)
        # A path saves a copy of the file, but onnxruntime takes only paths that are valid Unicode.
        data = str(file.source) if isinstance(file.source, Path) and str(file.source).isprintable() else bytes(file)
        try:
            return Session(file.name, self._start(data, options))
        except BnfoldError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise LoadFailed(f"onnxruntime cannot load {file.name}: {_explain(error)}") from None

    def loads(self, file: ModelFile) -> bool:
        try:
            return bool(self.open(file))
        except LoadFailed:
            return False

    def _options(self, file: ModelFile) -> Any:
        import onnxruntime as ort  # not at the top, since `inspect` and `--no-verify` can do without it

        options = ort.SessionOptions()
        options.log_severity_level = _SILENT
        options.intra_op_num_threads = self.threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = self.pools_memory
        # Threads that spin would take time from whichever session runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file's name ends in
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(self.profile_prefix)
        if file.folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.folder))
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(os.path.abspath(library))  # noqa: PTH100
            except Exception as error:
                raise BadInput(f"cannot load the custom operators in {library}: {_explain(error)}") from None
        return options

    def _start(self, data: bytes | str, options: Any) -> Any:
        import onnxruntime as ort

        return ort.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)


@dataclass(frozen=True)
class Session:
    name: str
    native: Any

    def run(self, feeds: Feeds, names: Sequence[str] | None = None) -> Tensors:
        names = names or [output.name for output in self.native.get_outputs()]
        options = run_options()
        options.log_severity_level = _SILENT
        watchdog = Timer(limits.RUN_SECONDS, setattr, (options, "terminate", True))
        # `Timer.start` waits until the thread runs, which can take longer than a small model does.
        _thread.start_new_thread(watchdog.run, ())
        try:
            return dict(zip(names, self.native.run(names, feeds, options), strict=True))
        except Exception as error:
            if options.terminate:
                raise CouldNotVerify(f"{self.name} ran past the limit of {limits.RUN_SECONDS} seconds") from None
            raise RunFailed(f"onnxruntime cannot run {self.name}: {_explain(error)}") from None
        finally:
            watchdog.cancel()


def _explain(error: Exception) -> str:
    """onnxruntime's message, less its status code and the places in its own source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return root_cause(
        ValueError(re.sub(r"\S+\.(cc|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with [^\]]*\])? ", "", text))
    )
