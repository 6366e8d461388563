"""Adding nodes without an `Editor`, where nothing has to be logged and no analysis kept up to date."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bnfold.algebra.affine import Array
from bnfold.graph.editing.names import Names


class Inserter:
    """For a model without functions. The names of new tensors start with `prefix`."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model, self.names, self._prefix = model, Names(model), prefix

    def add(self, before: ir.Node | None, op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        """The result of a new node. It goes just before another, or else at the end of the main graph."""
        result = ir.Value(name=self.names.fresh(f"{self._prefix}_{op_type.lower()}"))
        node = ir.node(op_type, list(map(self.stored, inputs)), attributes, outputs=[result], name="")
        if before is None:
            self.model.graph.append(node)
        else:
            before.prepend(node)
        return result

    def stored(self, operand: ir.Value | Array) -> ir.Value:
        """An array becomes an initializer. A tensor of the graph stays as it is."""
        if isinstance(operand, ir.Value):
            return operand
        value = ir.Value(name=self.names.fresh(f"{self._prefix}_constant"), const_value=ir.Tensor(np.array(operand)))
        self.model.graph.register_initializer(value)
        return value
