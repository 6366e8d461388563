"""The models of onnx's own operator tests, as they are and with their inputs made constant.

A fixed share of them runs by default. Set BNFOLD_ALL_NODE_CASES=1 for all, which takes about a minute.
"""

import os
import warnings
import zlib

import numpy as np
import onnx
import pytest
from graphs import session
from onnx import numpy_helper

import bnfold

ONE_IN = 1 if os.environ.get("BNFOLD_ALL_NODE_CASES") else 12
ALWAYS = ("test_affine_grid_2d_expanded", "test_simple_rnn_defaults", "test_gru_defaults", "test_lstm_defaults")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        found = collect_testcases()
    return [case for case in found if case.name in ALWAYS or zlib.crc32(case.name.encode()) % ONE_IN == 0]


def as_given(model, inputs):
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs]
    arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in arrays]
    return model, {info.name: x for info, x in zip(model.graph.input, arrays, strict=False)}


def with_constant_inputs(model, inputs):
    _, feeds = as_given(model, inputs)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # before it, initializers had to be inputs too
    for info in list(copy.graph.input):
        if info.type.HasField("tensor_type") and isinstance(feeds.get(info.name), np.ndarray):
            copy.graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            copy.graph.input.remove(info)
    return copy, feeds


def assert_same(got, want):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray) and want.dtype.kind == "f":
        # Relative to the whole output, as onnxruntime may or may not round to float16 between two nodes.
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=4 * np.finfo(want.dtype).eps * scale, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def check(model, feeds):
    """Returns whether onnxruntime runs the model, so that results were compared."""
    result = bnfold.fold(model, verify=False).model
    onnx.checker.check_model(result)
    try:
        want, again = (session(model).run(None, feeds) for _ in range(2))
        assert_same(again, want)
    except Exception:  # an operator or type that it lacks, or random results; its errors share no base class
        return False
    assert_same(session(result).run(None, feeds), want)
    return True


@pytest.mark.parametrize("variant", [as_given, with_constant_inputs])
def test_none_crashes_or_changes_its_results(cases, variant):
    compared, failures = 0, []
    for case in cases:
        try:
            compared += check(*variant(case.model, case.data_sets[0][0]))
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    assert compared > len(cases) / 2
