"""Sessions on the execution provider that the user names, be it built into onnxruntime or a plugin."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import onnx

from bnfold.check.runtime import Runtime, Session
from bnfold.errors import BadInput, CouldNotVerify, root_cause
from bnfold.files.load import ModelFile

ProviderOptions = Mapping[str, object] | Iterable[str]

CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_REMOTE = "AzureExecutionProvider"  # only calls models in the cloud, and would leave every node to the CPU
_TRIVIAL = '<ir_version: 8, opset_import: ["" : 13]> trivial (float[4] x) => (float[4] y) { y = Relu(x) }'


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: dict[str, str] = field(default_factory=dict)
    plugin_device: Any = None

    def add_to(self, session_options: Any) -> list[tuple[str, dict[str, str]]] | None:
        """Returns the providers for `InferenceSession`, unless they are now in the session's options."""
        import onnxruntime as ort

        if self.plugin_device:
            session_options.add_provider_for_devices([self.plugin_device], self.options)
            return None
        if self.name == _TENSORRT and _CUDA in ort.get_available_providers():  # takes the nodes that TensorRT cannot
            return [(self.name, self.options), (_CUDA, {"device_id": self.options.get("device_id", "0")})]
        return [(self.name, self.options)]


@dataclass(frozen=True)
class ProviderRuntime(Runtime):
    on: Provider = field(default_factory=Provider)

    def _options(self, file: ModelFile) -> Any:
        options = super()._options(file)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def _start(self, data: bytes | str, options: Any) -> Any:
        import onnxruntime as ort

        session = ort.InferenceSession(data, options, self.on.add_to(options), enable_fallback=0)
        if session.get_providers()[0] != self.on.name:
            raise BadInput(f"{self.on.name} could not start: check its options, its driver and its libraries")
        return session


def nodes_by_provider(session: Session) -> dict[str, int]:
    counts = Counter[str]()
    for part in session.native.get_provider_graph_assignment_info():
        counts[part.ep_name] += len(part.get_nodes())
    return dict(counts)


def find_provider(name: str, options: ProviderOptions, plugin: str | os.PathLike[str] | None) -> Provider:
    """`cuda` will do for CUDAExecutionProvider."""
    import onnxruntime as ort

    if plugin is None:
        offered = dict.fromkeys(each for each in ort.get_available_providers() if each != _REMOTE)
    else:
        _register(os.fspath(plugin), name)
        offered = {device.ep_name: device for device in reversed(ort.get_ep_devices())}
        if _short(name) == _short(CPU):
            raise BadInput(f"--plugin needs --provider too, to choose among {', '.join(offered)}")
    found = next((each for each in offered if _short(each) == _short(name)), None)
    if found is None:
        cause = ". The plugin may have found no device" if plugin else _clash_of_wheels()
        raise BadInput(f"onnxruntime has no provider '{name}' here, only {', '.join(offered)}{cause}")
    if found in (_CUDA, _TENSORRT) and plugin is None:
        ort.preload_dlls()  # finds the CUDA libraries that pip has installed
    provider = Provider(found, _parsed(options), offered[found])
    try:  # on a model that any provider takes, so that the user's own is not blamed
        ProviderRuntime(on=provider).open(ModelFile(found, onnx.parser.parse_model(_TRIVIAL).SerializeToString()))
    except CouldNotVerify as failure:
        raise BadInput(str(failure)) from None
    return provider


def _short(name: str) -> str:
    return name.strip().lower().removesuffix("executionprovider")


def _parsed(options: ProviderOptions) -> dict[str, str]:
    if isinstance(options, Mapping):
        return {key: str(value) for key, value in options.items()}
    texts = [options] if isinstance(options, str) else list(options)
    if wrong := [text for text in texts if "=" not in text]:
        raise BadInput(f"--provider-option takes KEY=VALUE, not '{wrong[0]}'")
    return {key.strip(): value.strip() for key, value in (text.split("=", 1) for text in texts)}


@cache  # onnxruntime takes a library only once
def _register(plugin: str, name: str) -> None:
    import onnxruntime as ort

    try:
        is_file = Path(plugin).is_file() or not plugin.replace("-", "_").isidentifier()
        library = Path(plugin).absolute() if is_file else import_module(plugin.replace("-", "_")).get_library_path()
        ort.register_execution_provider_library(name, str(library))
    except Exception as error:  # a foreign package, or onnxruntime, whose errors share no base class
        raise BadInput(f"cannot load the plugin {plugin}: {root_cause(error)}") from None


def _clash_of_wheels() -> str:
    """onnxruntime's builds all install into one folder, and the last one wins."""
    wheels = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    if len(wheels) < 2:
        return ""
    wanted = next(wheel for wheel in wheels if wheel != "onnxruntime")
    return (
        f". {' and '.join(wheels)} are installed over each other. To mend that: "
        f"pip uninstall -y {' '.join(wheels)} && pip install {wanted}"
    )
