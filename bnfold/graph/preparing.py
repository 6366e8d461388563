"""Changes to a model's form that put its weights within reach."""

import onnx_ir as ir

from bnfold.errors import BadInput, root_cause

_FIRST_IR_WITH_HIDDEN_WEIGHTS = 4


def unlist_weights(model: ir.Model) -> int:
    """Take the weights off the list of inputs, unless only some are on it, as those are meant to be overridden.

    Returns how many will be missing from the saved file.
    """
    graph = model.graph
    listed = sum(value.is_initializer() for value in graph.inputs)
    must_list = model.ir_version < _FIRST_IR_WITH_HIDDEN_WEIGHTS
    if not listed or not (must_list or listed == len(graph.initializers)):
        return 0
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    return 0 if must_list else listed


def relist_weights(model: ir.Model) -> None:
    """Old IR versions need every initializer listed as an input."""
    if model.ir_version < _FIRST_IR_WITH_HIDDEN_WEIGHTS:
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None:
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)


def inline_functions(model: ir.Model) -> None:
    from onnx_ir.passes.common import InlinePass  # slow to import, and rarely needed

    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise BadInput(f"cannot inline the model's functions: {root_cause(error)}") from None
