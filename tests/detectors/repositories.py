"""Exporting through the command line, and checking a repository without a server."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from boxsieve.cli.main import main

ROOT = Path(__file__).parents[2]
FOR_TENSORRT = ("--target", "tensorrt", "--no-build")
AS_YOLO = ("--preprocess", "yolo")
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop"}


def run(*words):
    return main([str(word) for word in words])


def export(detector, out, *flags):
    assert run("export", detector, "--out", out, *flags) == 0
    check_repository(out)
    return out


def read_configs(repository):
    """Parse with Triton's own schema, which refuses unknown fields and ill-typed values."""
    return {
        path.parent.name: text_format.Parse(path.read_text(encoding="utf-8"), model_config_pb2.ModelConfig())
        for path in repository.glob("*/config.pbtxt")
    }


def parameters_of(config):
    return {name: value.string_value for name, value in config.parameters.items()}


def check_repository(repository):
    configs = read_configs(repository)
    for name, config in configs.items():
        assert config.name == name
        assert any((repository / name / "1").iterdir())
        if config.platform == "ensemble":
            _check_ensemble(config, configs)
        elif config.backend == "tensorrt" or parameters_of(config)["operator"] == "onnx":
            _check_graph(config, repository / name / "1" / "model.onnx")
        elif parameters_of(config)["operator"] == "fused":
            for step, graph_config in _fused_graphs(config).items():
                _check_graph(graph_config, repository / name / "1" / step / "model.onnx")


def _fused_graphs(config):
    parameters, graphs = parameters_of(config), {}
    for step in json.loads(parameters["steps"]):
        if parameters[f"{step}.operator"] in ("onnx", "tensorrt"):
            fields = {side: json.loads(parameters[f"{step}.{side}s"]) for side in ("input", "output")}
            graphs[step] = model_config_pb2.ModelConfig(max_batch_size=config.max_batch_size)
            json_format.ParseDict(fields, graphs[step], ignore_unknown_fields=True)
    return graphs


def _types(tensors):
    return {each.name: (model_config_pb2.DataType.Name(each.data_type), list(each.dims)) for each in tensors}


def _check_graph(config, path):
    onnx.checker.check_model(path, full_check=True)  # this includes types, which a strongly typed build relies on
    graph = onnx.load(path).graph
    assert not _DATA_DEPENDENT & {node.op_type for node in graph.node}
    inferred = onnx.shape_inference.infer_shapes(onnx.load(path)).graph.value_info
    assert onnx.TensorProto.UINT8 not in {info.type.tensor_type.elem_type for info in inferred}  # TensorRT has none
    inputs, served = (
        [each for each in side if not each.name.endswith(("scaled_pixels", "canvas_placement", "_dims"))]
        for side in (config.input, config.output)
    )
    outputs = graph.output
    if not config.name:  # a fused model's step lists only the outputs that it passes on
        outputs = [info for info in outputs if info.name in _types(config.output)]
    for tensors, infos in ((inputs, graph.input), (served, outputs)):
        assert [each.name for each in tensors] == [info.name for info in infos]
        for (data_type, dims), info in zip(_types(tensors).values(), infos, strict=True):
            batch, *sizes = (dim.dim_value for dim in info.type.tensor_type.shape.dim)
            assert [size or -1 for size in sizes] == dims
            assert batch == 0 or batch == config.max_batch_size == 1
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            assert dtype == np.dtype(triton_to_np_dtype(data_type.removeprefix("TYPE_")))


def _check_ensemble(ensemble, configs):
    known = _types(ensemble.input)
    for step in ensemble.ensemble_scheduling.step:
        model = configs[step.model_name]
        assert model.max_batch_size >= ensemble.max_batch_size
        assert {each.name for each in model.input if not each.optional} <= set(step.input_map)
        for key, source in step.input_map.items():
            (wanted_type, wanted_dims), (data_type, dims) = _types(model.input)[key], known[source]
            assert wanted_type == data_type
            assert all(wanted in (-1, size) for wanted, size in zip(wanted_dims, dims, strict=True))
        known |= {name: _types(model.output)[key] for key, name in step.output_map.items()}
    assert all(known[name] == declared for name, declared in _types(ensemble.output).items())


def assert_matches_committed(repository, name):
    def texts(folder):
        return {path.relative_to(folder): path.read_text(encoding="utf-8") for path in folder.glob("*/config.pbtxt")}

    committed = ROOT / "ensembles" / name
    if os.environ.get("BOXSIEVE_UPDATE_ENSEMBLES"):
        shutil.rmtree(committed, ignore_errors=True)
        for path, text in texts(repository).items():
            (committed / path).parent.mkdir(parents=True)
            (committed / path).write_text(text, encoding="utf-8")
    assert texts(committed) == texts(repository), "if the change is meant, run this with BOXSIEVE_UPDATE_ENSEMBLES=1"
