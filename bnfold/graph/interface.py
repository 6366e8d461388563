"""Which of a model's inputs callers feed, and which are weights."""

import onnx_ir as ir

_FIRST_IR_WITH_HIDDEN_WEIGHTS = 4
_NEARLY_ALL = 5  # more than this many weights are listed for each one that is not


def hides_weights(model: ir.Model) -> bool:
    """Whether the file's IR version allows initializers that are not listed as inputs."""
    return model.ir_version >= _FIRST_IR_WITH_HIDDEN_WEIGHTS


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """An input with an initializer is a weight."""
    return [value for value in graph.inputs if not value.is_initializer()]


def overridable(model: ir.Model) -> list[ir.Value]:
    """The weights that callers are meant to set.

    Some exporters list every weight as an input, and tools that edit such a file then add a few that are not listed.
    """
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    unlisted = [value.const_value for value in model.graph.initializers.values() if not value.is_graph_input()]
    if not (listed and unlisted and hides_weights(model)):
        return []
    # Shapes, axes and single numbers are settings rather than weights.
    weights = sum(tensor.size > 1 and tensor.dtype.is_floating_point() for tensor in unlisted if tensor is not None)
    return [] if len(listed) > _NEARLY_ALL * max(weights, 1) else listed


def unlist_weights(model: ir.Model) -> list[str]:
    """Take weights off the list of inputs, unless callers are meant to set them. Returns notes for the user."""
    inputs = model.graph.inputs
    fed = [value for value in inputs if not value.is_initializer()]
    if overridable(model) or not (listed := len(inputs) - len(fed)):
        return []
    inputs[:] = fed
    note = f"took {listed} weights off the list of inputs, so that runtimes treat them as constant"
    return [note] if hides_weights(model) else []


def relist_weights(model: ir.Model) -> None:
    """Old IR versions need every initializer listed as an input."""
    if not hides_weights(model):
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
