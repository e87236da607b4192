"""Choosing a TensorRT, `boxsieve build`, and loading plans, as far as that goes without a GPU."""

import errno
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import pytest

from boxsieve.core import compile_cache
from boxsieve.core.errors import BoxsieveError
from boxsieve.repository.plans import rebuild_plans
from boxsieve.repository.revisions import read_recipes
from boxsieve.tensorrt import build
from boxsieve.tensorrt.build import build_plans
from boxsieve.tensorrt.driver import has_gpu
from boxsieve.tensorrt.library import import_tensorrt, name_and_version
from boxsieve.tensorrt.loaded_plan import PlanInput
from boxsieve.tensorrt.runtime import load_plan
from boxsieve.tensorrt.script import build_script
from tests.detectors import stand_in_driver
from tests.detectors.repositories import FOR_TENSORRT, ROOT, export, run

PLAN = "yolo_network/1/model.plan"


@pytest.fixture
def released(tmp_path):
    """Exported by the first release, without plans."""
    return shutil.copytree(ROOT / "tests/released/2d2f954/yolo_tensorrt", tmp_path / "it's $HOME")


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def full_tensorrt(version):
    module = ModuleType("tensorrt")
    module.__version__ = version
    return module


@pytest.mark.parametrize(
    ("module", "chosen"), [(None, "TensorRT-RTX 1."), (full_tensorrt("10.3.0"), "TensorRT 10.3.0")]
)
def test_the_full_tensorrt_comes_before_rtx(module, chosen, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", module)

    assert name_and_version(import_tensorrt()).startswith(chosen)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("__version__ = '8.6.1'", "10 or later, found 8.6.1"), ("import its_libraries", "cannot be imported: .*its_lib")],
)
def test_an_old_or_broken_tensorrt_is_named_and_not_passed_over(source, cause, monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    with mock.patch.dict(sys.modules), pytest.raises(BoxsieveError, match=cause):
        sys.modules.pop("tensorrt", None)
        import_tensorrt()


def trtexec_calls(repository):
    """Run the repository's script. Each "plan" holds the arguments that it was built with."""
    recorder = repository.parent / "trtexec"
    recorder.write_text('#!/bin/sh\necho "$@" > "${2#*=}"\n')
    recorder.chmod(0o755)
    subprocess.run([repository / "build_plans.sh"], env={"TRTEXEC": str(recorder)}, check=True)
    calls = {str(path.relative_to(repository)): path.read_text() for path in repository.rglob("model.plan")}
    for path in calls:
        (repository / path).unlink()
    return calls


@pytest.mark.parametrize("stored", ["2d2f954/yolo_tensorrt", "f86c81d/tensorrt", "f86c81d/tensorrt_sizes"])
def test_the_recipes_of_format_1_are_those_of_its_script(stored, tmp_path):
    out = shutil.copytree(ROOT / "tests/released" / stored, tmp_path / "models")
    expected = trtexec_calls(out)
    if "single_network/1/model.plan" in expected:  # trtexec itself takes a batch axis without a range as 1
        shapes = "".join(f" --{each}Shapes=images:1x3x64x96" for each in ("min", "opt", "max"))
        expected["single_network/1/model.plan"] = expected["single_network/1/model.plan"].replace(shapes, "")

    (out / "build_plans.sh").write_text(build_script(read_recipes(out)))

    assert trtexec_calls(out) == expected != {}


@pytest.mark.parametrize("stored", ["tensorrt", "tensorrt_sizes"])
def test_build_gives_every_plan_of_a_released_export(stored, tmp_path):
    out = shutil.copytree(ROOT / "tests/released/f86c81d" / stored, tmp_path / "models")

    assert run("build", out) == 0

    assert all(graph.with_name("model.plan").stat().st_size > 1000 for graph in out.rglob("model.onnx"))


@pytest.mark.filterwarnings("ignore:.*Timing cache:DeprecationWarning")
def test_the_full_tensorrt_gets_the_timings_of_its_last_build(released, monkeypatch):
    """TensorRT-RTX has the same calls, though it puts nothing into the cache."""
    config, kept, given = import_tensorrt().IBuilderConfig, {}, []
    create = config.create_timing_cache
    monkeypatch.setattr(build, "is_rtx", lambda _: False)
    monkeypatch.setattr(compile_cache, "recall", lambda *key: kept.get(key))
    monkeypatch.setattr(
        compile_cache, "remember", lambda name, library, timings: kept.update({(name, library): timings})
    )
    monkeypatch.setattr(config, "create_timing_cache", lambda self, data: (given.append(data), create(self, b""))[1])

    build_plans(released, read_recipes(released))
    (key,) = kept
    kept[key] = b"timings"
    build_plans(released, read_recipes(released))

    assert given == [b"", b"timings"]


def test_a_plan_goes_to_its_own_revision_if_an_export_lands_during_the_build(released, yolo_file):
    rebuild_plans(released, "yolo", lambda _: export(yolo_file, released, *FOR_TENSORRT))

    assert list(released.rglob("model.plan")) == [released / "yolo/revisions/1" / PLAN]


def test_build_replaces_the_plans_of_a_released_export_in_one_step(released):
    (released / PLAN).write_bytes(b"from another card")

    with (released / PLAN).open("rb") as being_loaded:
        assert run("build", released) == 0
        assert being_loaded.read() == b"from another card"

    assert (released / PLAN).stat().st_size > 1000
    assert not list(released.rglob("*.partial"))
    (recipe,) = read_recipes(released)
    assert recipe.profile("images")[2] == (8, 3, 64, 96)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda script, _: script.with_name("boxsieve.json").unlink(), "expected an export with --target tensorrt"),
        (lambda _, graph: edit(graph.parents[1] / "config.pbtxt", "64, 96", "32, 96"), "cannot build yolo_net"),
        (lambda script, _: script.with_name("boxsieve.json").write_text('{"format_version": 9}'), "format version 9"),
        (lambda _, graph: graph.unlink(), "model.onnx is missing"),
        (lambda _, graph: graph.write_bytes(b"not a graph"), "cannot read yolo_network/1/model.onnx"),
    ],
)
def test_a_build_that_fails_names_the_cause_and_keeps_the_plan(spoil, cause, released, capsys):
    (released / PLAN).write_bytes(b"earlier")
    spoil(released / "build_plans.sh", (released / PLAN).with_name("model.onnx"))

    assert run("build", released) == 1

    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert (released / PLAN).read_bytes() == b"earlier"


@pytest.mark.parametrize("has_links", [True, False])
def test_copies_get_the_plan_of_one_build(has_links, released, monkeypatch):
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=OSError(errno.EPERM, "no links here")))
    recipes = [read_recipes(released)[0]._replace(copies=["yolo_tensor/1/network"])]
    copy = released / "yolo_tensor/1/network/model.plan"

    for _ in range(2):
        build_plans(released, recipes)

        assert copy.read_bytes() == (released / PLAN).read_bytes()
        assert copy.samefile(released / PLAN) == has_links


@pytest.mark.skipif(has_gpu(), reason="the build would succeed")
def test_with_a_driver_rtx_builds_for_its_card(released, monkeypatch, tmp_path, capfd):
    stand_in_driver.install(monkeypatch, tmp_path)

    assert run("build", released) == 1

    assert "cudaError 35" in "".join(capfd.readouterr())  # it looked for the card


@pytest.mark.parametrize(("content", "cause"), [(None, "is missing"), (b"from another TensorRT", "cannot load")])
def test_a_plan_that_cannot_load_gives_the_command_that_builds_it(content, cause, released, tmp_path):
    (tmp_path / "link").symlink_to(released)
    if content:
        (released / PLAN).write_bytes(content)

    with pytest.raises(BoxsieveError, match=cause) as failure:
        load_plan(tmp_path / "link" / PLAN)

    (line,) = str(failure.value).splitlines()
    assert shlex.split(line.rpartition("with: ")[2]) == ["boxsieve", "build", str(released.resolve())]


def test_a_plan_outside_an_export_is_not_given_a_command_that_would_fail(tmp_path):
    with pytest.raises(BoxsieveError, match="on the export that it came from"):
        load_plan(tmp_path / "model.plan")


@pytest.fixture
def engine(released, monkeypatch):
    """Only a GPU gives a real one. This has just the methods of the real classes, and returns the real value types."""
    tensorrt = import_tensorrt()
    engine = mock.Mock(tensorrt.ICudaEngine, num_io_tensors=3)
    shapes = {"images": (-1, 3, 8), "fixed": (1, 2), "boxes": (-1, 4)}
    engine.get_tensor_name = list(shapes).__getitem__
    engine.get_tensor_shape = lambda name: tensorrt.Dims(shapes[name])
    engine.get_tensor_dtype = {"images": tensorrt.uint8, "fixed": tensorrt.float16, "boxes": tensorrt.float32}.get
    engine.get_tensor_mode = lambda name: getattr(tensorrt.TensorIOMode, "OUTPUT" if name == "boxes" else "INPUT")
    engine.get_tensor_profile_shape.return_value = [tensorrt.Dims((batch, 3, 8)) for batch in (1, 2, 4)]
    context = engine.create_execution_context.return_value = mock.Mock(tensorrt.IExecutionContext)
    context.infer_shapes.return_value, context.get_tensor_shape.return_value = [], tensorrt.Dims((2, 4))
    runtime = mock.Mock(tensorrt.Runtime, **{"deserialize_cuda_engine.return_value": engine})
    monkeypatch.setattr(tensorrt, "Runtime", lambda _: runtime)
    (released / PLAN).write_bytes(b"plan")
    return engine


def test_a_loaded_plan_gives_plain_shapes_and_numpys_types(engine, released):
    plan, context = load_plan(released / PLAN), engine.create_execution_context()

    assert plan.inputs == {
        "images": PlanInput(np.dtype(np.uint8), (1, 3, 8), (4, 3, 8)),
        "fixed": PlanInput(np.dtype(np.float16), (1, 2), (1, 2)),
    }
    assert plan.outputs == {"boxes": np.dtype(np.float32)}
    assert plan.set_input_shapes({"images": (2, 3, 8)}) == {"boxes": (2, 4)}
    plan.enqueue({"boxes": 512}, 7)
    assert context.method_calls[-2:] == [mock.call.set_tensor_address("boxes", 512), mock.call.execute_async_v3(7)]


@pytest.mark.parametrize(
    ("refusal", "error"),
    [
        ({"set_input_shape.return_value": False}, ValueError),
        ({"infer_shapes.return_value": ["fixed"]}, ValueError),
        ({"infer_shapes.side_effect": RuntimeError("infer_shapes error code: -1")}, ValueError),
        ({"set_tensor_address.return_value": False}, BoxsieveError),
        ({"execute_async_v3.return_value": False}, BoxsieveError),
    ],
)
def test_no_refusal_of_tensorrts_goes_unnoticed(refusal, error, engine, released):
    engine.create_execution_context().configure_mock(**refusal)
    plan = load_plan(released / PLAN)

    with pytest.raises(error, match="log says why"):
        plan.set_input_shapes({"images": (2, 3, 8)})
        plan.enqueue({"boxes": 512}, 7)


def test_a_plan_that_does_not_fit_in_memory_says_what_to_lower(engine, released):
    engine.create_execution_context.return_value = None

    with pytest.raises(BoxsieveError, match="smaller --max-batch-size"):
        load_plan(released / PLAN)
