"""Which of a model's inputs callers feed, and which are weights."""

import onnx_ir as ir

_FIRST_IR_WITH_HIDDEN_WEIGHTS = 4


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """An input with an initializer is a weight."""
    return [value for value in graph.inputs if not value.is_initializer()]


def overridable(model: ir.Model) -> list[ir.Value]:
    """The weights that callers are meant to set. To list all of them as inputs is only an exporter's habit."""
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    is_habit = model.ir_version < _FIRST_IR_WITH_HIDDEN_WEIGHTS or len(listed) == len(model.graph.initializers)
    return [] if is_habit else listed


def unlist_weights(model: ir.Model) -> int:
    """Take a habit's weights off the list of inputs. Returns how many will be missing from the saved file."""
    inputs = model.graph.inputs
    fed = [value for value in inputs if not value.is_initializer()]
    if overridable(model) or not (listed := len(inputs) - len(fed)):
        return 0
    inputs[:] = fed
    return listed if model.ir_version >= _FIRST_IR_WITH_HIDDEN_WEIGHTS else 0


def relist_weights(model: ir.Model) -> None:
    """Old IR versions need every initializer listed as an input."""
    if model.ir_version < _FIRST_IR_WITH_HIDDEN_WEIGHTS:
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
