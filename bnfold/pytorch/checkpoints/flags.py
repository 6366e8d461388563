"""How messages ask for a flag that is missing."""

from bnfold.errors import BadInput

TRUST = "--trust, which lets the file run any code"
SPEC = "--model file.py:Name, package.module:Name, torchvision:NAME or timm:NAME"


class MissingFlag(BadInput):
    """Loading cannot go on. `knows_inputs` lets the same message ask for the input shape, if that is needed next."""

    def __init__(self, message: str, knows_inputs: bool = False) -> None:
        super().__init__(message)
        self.knows_inputs = knows_inputs
