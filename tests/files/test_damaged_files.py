"""A damaged file is folded or refused. It never shows up a fault in bnfold."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from random_graphs import random_model

from bnfold.files.structure import graphs_of

NUMBERS = [0, 1, 2, 3, -1, -2, 7, -9, 2**31, 2**62, -(2**63)]
ATTRIBUTES = "axis axes group pads strides dilations kernel_shape perm epsilon alpha transB mode auto_pad to".split()


def with_damaged_bytes(model, rng):
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.2:
        del data[rng.integers(len(data)) :]
    for position in rng.integers(len(data) + 1, size=rng.integers(1, 4)):
        data[position : position + 1] = bytes([rng.choice([0, 1, 2, 127, 255, rng.integers(256)])])
    return bytes(data)


def with_impossible_content(model, rng):
    """Still a protobuf, but with an attribute, a shape, a type or a connection that makes no sense."""

    def pick(items):
        return items[rng.integers(len(items))]

    def numbers():
        return [pick(NUMBERS) for _ in range(rng.integers(6))]

    graph = pick([graph for graph in graphs_of(model.graph) if graph.node])
    node, info = pick(graph.node), pick([*graph.input, *graph.output])
    weight = pick(graph.initializer or [onnx.TensorProto()])
    names = ["", *(each.name for each in [*graph.input, *graph.initializer]), *(each.output[0] for each in graph.node)]
    match rng.integers(12):
        case 0 | 1:
            attribute = pick([*node.attribute, node.attribute.add(name=pick(ATTRIBUTES))])
            value = pick([pick(NUMBERS), numbers() or [0], np.nan, "odd", b"\xff", [0.5], weight])
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))
            if not node.attribute[-1].type:
                del node.attribute[-1]
        case 2:
            del (listed := pick([node.input, node.output, node.attribute]))[rng.integers(len(listed) + 1) :]
        case 3:
            (listed := pick([node.input, node.output]))[(at := rng.integers(len(listed) + 1)) : at + 1] = [pick(names)]
        case 4:
            node.op_type = pick([*(each.op_type for each in graph.node), "If", "Constant", "Cast", "Resize", "Pad"])
        case 5:
            shape, dtype = rng.integers(4, size=rng.integers(5)), pick(["f2", "f4", "f8", "i8", "u1", "?", "c8", "U"])
            weight.CopyFrom(numpy_helper.from_array(np.ones(shape, dtype), weight.name))
        case 6:
            weight.CopyFrom(numpy_helper.from_array(np.int64(numbers()), weight.name))
        case 7:
            weight.dims[:], weight.data_type = pick([(numbers(), weight.data_type), (weight.dims[:], rng.integers(30))])
        case 8:
            info.CopyFrom(helper.make_tensor_value_info(info.name, rng.integers(30), pick([None, numbers()])))
        case 9:
            info.type.CopyFrom(pick([onnx.TypeProto(), helper.make_sequence_type_proto(info.type)]))
        case 10:
            model.opset_import[0].version, model.ir_version = pick([*NUMBERS, 9, 11, 13]), pick([0, 3, 8, 99])
        case 11:
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key in ("location", "offset", "length")[: rng.integers(4)]:
                weight.external_data.add(key=key, value=pick(["model.onnx", "", "\0", str(pick(NUMBERS))]))
    return model.SerializeToString()


@pytest.mark.parametrize("damage", [with_damaged_bytes, with_impossible_content])
@pytest.mark.parametrize("seed", range(2))
def test_a_damaged_file_is_folded_or_refused(cli, tmp_path, damage, seed):
    rng = np.random.default_rng(seed)
    source, target = tmp_path / "model.onnx", tmp_path / "model.folded.onnx"
    for _ in range(60):
        source.write_bytes(damage(random_model(int(rng.integers(400))), rng))
        target.unlink(missing_ok=True)
        result = cli("fold", source, "--json")
        assert result.exit_code == result.report["exit_status"] in (0, 1, 2, 3), result.stderr
        assert target.exists() == (result.exit_code == 0)
        assert len(result.stderr.splitlines()) == (result.exit_code != 0)
