"""Nothing is lost in reading, and bad files are refused by name."""

import io
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Builder, build, conv_bn, error, left, save
from onnx import helper, numpy_helper
from programs import EXTERNAL, command, contents

import bnfold


@pytest.mark.parametrize("tidy", [True, False])
def test_all_that_the_fold_does_not_need_is_kept(tidy):
    def recipe(g):
        sparse = g.Add(g.input(4), "sparse", name="unrelated", doc_string="a node")
        g.const(1.0)
        return [conv_bn(g), sparse]

    model = build(recipe)
    model.doc_string, model.graph.doc_string, model.producer_name, model.model_version = "model", "graph", "maker", 7
    helper.set_model_props(model, {"labels": "chat,\u732b"})
    values, indices = numpy_helper.from_array(np.float32([2]), "sparse"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    before = model.SerializeToString()
    result = bnfold.fold(model, tidy=tidy).model
    assert model.SerializeToString() == before
    assert result.graph.node[0] == model.graph.node[0]
    assert (model.graph.initializer[0] in result.graph.initializer) != tidy  # nothing reads it
    for each in (model, result):
        del each.graph.node[:], each.graph.initializer[:]
    assert result == model


def listing_weights(ir_version, how_many=None):
    g = Builder(opset=8, ir_version=ir_version)
    y = g.bn(g.conv(g.image(), bias=False))
    g.inputs += [g.info(weight.name, weight.dims) for weight in g.weights[:how_many]]
    return g.model(y)


def test_weights_listed_as_inputs():
    old, new, some = (bnfold.fold(listing_weights(*case)) for case in ((3,), (4,), (4, 1)))
    onnx.checker.check_model(old.model)
    assert (left(old), len(old.model.graph.input)) == ("Conv", 3)
    assert (left(new), len(new.model.graph.input), len(new.notes)) == ("Conv", 1, 1)
    assert (len(some.kept), len(some.model.graph.input)) == (1, 2)


def test_unsorted_nodes_a_repeated_output_and_stale_notes():
    model = build(conv_bn)
    nodes = list(model.graph.node)[::-1]
    model.graph.value_info.append(Builder().info(nodes[-1].output[0], [1, 6, 6, 6]))
    model.graph.output.append(model.graph.output[0])
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    report = bnfold.fold(model)
    assert left(report) == "Conv Relu" and report.model.graph.output == model.graph.output


def edited(change, recipe=conv_bn):
    model = build(recipe)
    change(model)
    return model.SerializeToString()


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return buffer.getvalue()


def nested(depth):
    g = Builder()
    flag, x = g.input(dtype=bool), g.input(1)

    def level(n):
        return (
            g.If(flag, then_branch=g.body(lambda: level(n - 1)), else_branch=g.body(lambda: g.Abs(x)))
            if n
            else g.Abs(x)
        )

    return g.model(level(depth)).SerializeToString()


def calling(body_calls):
    """Functions of which each calls some others."""
    model = build(conv_bn)
    for number, callees in enumerate(body_calls):
        nodes = [helper.make_node(f"F{callee}", ["a"], [f"b{i}"], domain="local") for i, callee in enumerate(callees)]
        nodes.append(helper.make_node("Abs", ["a"], ["y"]))
        model.functions.append(helper.make_function("local", f"F{number}", ["a"], ["y"], nodes, model.opset_import))
    model.graph.node.append(helper.make_node("F0", ["x0"], ["unused"], domain="local"))
    return model.SerializeToString()


BAD_FILES = {
    "empty": lambda: b"",
    "cut short": lambda: build(conv_bn).SerializeToString()[:700],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": lambda: b"\n\n<!DOCTYPE html>\n<html></html>",
    "bnfold export": zipped,
    "cycle": lambda: edited(lambda m: m.graph.node[0].input.__setitem__(0, m.graph.node[2].output[0])),
    "nothing defines": lambda: edited(lambda m: m.graph.initializer.pop()),
    "has no output": lambda: edited(lambda m: m.graph.node.add(op_type="Mul", input=["x0", "x0"])),
    "wrong length": lambda: build(lambda g: g.bn(g.conv(g.image()), channels=5)).SerializeToString(),
    "does not match its type and shape": lambda: edited(lambda m: setattr(m.graph.initializer[0], "raw_data", b"1234")),
    "training graphs": lambda: edited(lambda m: m.training_info.add()),
    "the limit is 1 GiB": lambda: build(
        lambda g: g.Add(g.input(1), g.ConstantOfShape([10**6, 10**6]))
    ).SerializeToString(),
    "4 GiB for all": lambda: build(lambda g: [g.Expand(1.0, [2**27]) for _ in range(9)]).SerializeToString(),
    "subgraphs are nested deeper": lambda: nested(26),
    "call each other": lambda: calling([[1], [0]]),
    "expand to more than": lambda: calling([[n + 1] * 9 for n in range(12)] + [[]]),
}


@pytest.mark.parametrize(("cause", "make"), BAD_FILES.items(), ids=BAD_FILES)
def test_a_bad_file_gets_one_message(cli, tmp_path, cause, make):
    (tmp_path / "model.onnx").write_bytes(make())
    result = cli("fold", "model.onnx")
    assert (result.exit_code, result.stdout, list(contents(tmp_path))) == (2, "", ["model.onnx"])
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_paths_that_are_no_model(cli, tmp_path):
    save(build(conv_bn), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz")
    assert "No such file" in cli("fold", "missing.onnx").stderr
    assert "is a folder" in cli("verify", ".", "m.onnx").stderr
    assert "is a folder" in cli("export", "m.pt", "-o", "new/").stderr
    assert "no regular file" in cli("fold", "m.onnx", "-o", os.devnull).stderr
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    assert "symbolic links" in cli("fold", "m.onnx", "-o", "loop.onnx").stderr
    assert "overwrite the input" in cli("fold", "m.onnx", "-o", "x.npz", "--inputs", "x.npz").stderr
    assert "cannot write" in cli("fold", "m.onnx", "-o", "m.onnx/inside.onnx").stderr


def test_limits_hold_under_a_cap_on_memory(tmp_path):
    source = save(build(lambda g: g.bn(g.Conv(g.image(), g.Expand(1.0, [6, 6, 10**5, 10**5])))), tmp_path / "m.onnx")
    result = command(
        "fold", source, timeout=60, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    )
    assert result.returncode == 2 and "the limit is" in result.stderr


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_cache_of_links(tmp_path, external, link):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    for number, name in enumerate(["m.onnx", "weights.bin"]):
        link(snapshot / name, (tmp_path / name).rename(blobs / str(number)))
    bnfold.fold(snapshot / "m.onnx", tmp_path / "folded.onnx")
    assert error(build(conv_bn), tmp_path / "folded.onnx") < 2e-5


def test_missing_and_short_external_data(tmp_path, external):
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(bnfold.BadInput, match="too short"):
        bnfold.fold(external)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(bnfold.BadInput, match=r"'weights\.bin' is missing"):
        bnfold.fold(external)
    with pytest.raises(bnfold.BadInput, match="pass the path"):
        bnfold.fold(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize("location", ["../weights.bin", "{}/weights.bin", "link.bin"])
def test_external_data_outside_the_folder(tmp_path, external, location, monkeypatch):
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    Path("link.bin").symlink_to(tmp_path / "weights.bin")
    Path("m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bnfold.BadInput, match="outside the model's folder"):
        bnfold.fold("m.onnx")


def test_more_external_tensors_than_open_files(tmp_path):
    g = Builder()
    x = g.input(1, 16)
    for _ in range(60):
        x = g.Tanh(g.bn(g.Gemm(x, g.normal(16, 16) / 2), 16))
    source = save(g.model(x), tmp_path / "m.onnx", **EXTERNAL)
    result = command(
        "fold", source, "--require-all", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
    )
    assert result.returncode == 0, result.stderr


def test_long_graphs_hit_no_recursion_limit():
    g = Builder()
    stream, weight = g.dense(g.input(1, 2), 2, 2), g.const(g.normal(2, 2) / 100)
    for _ in range(sys.getrecursionlimit() + 100):
        weight = g.Identity(weight)
        stream = g.Add(stream, g.Gemm(g.Relu(g.bn(stream, 2)), weight))
    assert not bnfold.fold(g.model(g.dense(stream, 2, 2)), verify=False).kept


def test_a_thread_that_outlives_the_main_one_can_load(tmp_path):
    script = """
import sys, threading, bnfold
fold = bnfold.fold
def late():
    threading.main_thread().join()
    fold(sys.argv[1], sys.argv[2], verify=False)
threading.Thread(target=late).start()
"""
    source = save(build(conv_bn), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "folded.onnx"], check=True)
    assert error(source, tmp_path / "folded.onnx") < 2e-5
