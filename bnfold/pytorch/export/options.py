"""What the user asks of the file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bnfold.errors import BadInput
from bnfold.pytorch.export.outputs import OutputsLike

MetadataLike = Mapping[str, object] | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    opset: int
    fixed_batch: bool
    one_path: bool
    outputs: OutputsLike
    metadata: Mapping[str, str]
    tolerance: float | None
    seed: int


def parse_metadata(metadata: MetadataLike) -> dict[str, str]:
    if isinstance(metadata, Mapping):
        return {str(key): str(value) for key, value in metadata.items()}
    parts = [text.partition("=") for text in ([metadata] if isinstance(metadata, str) else metadata)]
    if wrong := ["".join(part) for part in parts if not (part[0].strip() and part[1])]:
        raise BadInput(f"--metadata takes KEY=VALUE, not '{wrong[0]}'")
    return {key.strip(): value for key, _, value in parts}
