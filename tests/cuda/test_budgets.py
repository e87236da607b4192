"""What a call may cost the GPU: launches, waits, scratch memory and work."""

import sys
from functools import partial

import numpy as np
import pytest

from boxsieve import ops, padded
from boxsieve.core.records import dtype_of
from boxsieve.cuda.declarations import INLINE_RECORDS, WAVE, LevelBuffers
from boxsieve.cuda.idle_device import IDLE_DEVICE, idle_array
from boxsieve.cuda.schedule import Schedule
from boxsieve.cuda.spaces import CudaSpace
from boxsieve.ops.operator import run_together
from tests import emulator
from tests.cuda.comparison import assert_same_bits
from tests.cuda.workload_calls import WORKLOADS, crowd, workload
from tests.emulator.device import EmulatedDevice
from tests.ops.cases import FORMS, OPERATOR_NAMES, disjoint_boxes, map_arrays, random_call

MEGABYTE = 10**6


def run_idle(function, arguments):
    function(**map_arrays(idle_array, arguments))
    return IDLE_DEVICE


def batch_of(name, batch):
    """Only shapes reach the idle device, so one image's arrays stand for all."""
    operator, arguments = workload(name)
    shared = {key: arguments[key] for key in ("anchors", "variances") if key in arguments}
    widened = map_arrays(lambda array: np.empty((batch * len(array), *array.shape[1:]), array.dtype), arguments)
    return getattr(padded, operator), widened | shared


def blank(*shape):
    return np.empty(shape, np.float32)


@pytest.mark.parametrize("name", WORKLOADS)
def test_launches_do_not_depend_on_the_batch(name):
    counts = {len(run_idle(*batch_of(name, batch)).launches) for batch in (1, 8, 32)}
    assert len(counts) == 1
    assert counts.pop() <= 8


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_launches_and_waits_of_every_operator(emulated, name, form):
    for seed, rows in enumerate([None, None, 700]):
        function, arguments = getattr(FORMS[form], name), map_arrays(emulator.upload, random_call(name, seed, rows))
        function(**arguments)  # a plan's constants are uploaded on its first call
        emulated.reset_counts()
        function(**arguments)
        assert 0 < len(emulated.launches) <= 8
        assert emulated.uploads == 0  # which a graph could not capture
        assert emulated.waits == 0 or form == "exact"


def test_host_arguments_are_uploaded_without_a_wait(emulated):
    boxes, scores = crowd(100)
    padded.nms(emulator.upload(boxes), scores, 0.5)
    assert (emulated.uploads, emulated.waits) == (1, 0)


@pytest.mark.parametrize("classes", [1, 80, 1203])
def test_launches_do_not_depend_on_the_classes(classes):
    arguments = {"boxes": blank(8, WAVE, 4), "scores": blank(8, classes, WAVE), "max_output_boxes_per_class": WAVE}
    assert len(run_idle(padded.onnx_nms, arguments).launches) <= 8


@pytest.mark.parametrize("levels", [1, 5, INLINE_RECORDS])
def test_a_pyramids_table_travels_as_a_kernel_argument(emulated, levels):
    sides = [1 + 40 // 2**level for level in range(levels)]
    shapes = {"scores": (1, 3), "bbox_deltas": (1, 12)}
    arguments = {key: [np.ones((*axes, side, side), np.float32) for side in sides] for key, axes in shapes.items()}
    arguments |= {"anchors": [np.ones((side, side, 3, 4), np.float32) for side in sides], "im_shape": np.ones((1, 2))}
    padded.generate_fpn_proposals(**map_arrays(emulator.upload, arguments))
    assert 0 < len(emulated.launches) <= 8
    assert emulated.uploads == 0


def test_a_merged_batch_is_one_sequence_of_launches(emulated):
    sizes = [10, 2000] * 32
    calls = [dict(zip(("boxes", "scores"), map(emulator.upload, crowd(size)), strict=True)) for size in sizes]
    run_together([ops.torchvision.nms.prepare({**call, "iou_threshold": 0.5}) for call in calls])
    assert 0 < len(emulated.launches) <= 8
    assert (emulated.uploads, emulated.waits) == (1, 0)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("name", WORKLOADS)
def test_scratch_per_image_on_the_workloads(name, batch):
    assert run_idle(*batch_of(name, batch)).scratch_bytes <= 64 * MEGABYTE * batch


def test_a_large_crowd_needs_linear_scratch_and_spreads_over_the_gpu():
    device = run_idle(padded.nms, {"boxes": blank(300_000, 4), "scores": blank(300_000), "iou_threshold": 0.5})
    assert device.scratch_bytes <= 256 * MEGABYTE
    assert len(device.launches) <= 4 + 2 * -(-300_000 // WAVE)
    assert min(x * y for name, x, y, *_ in device.launches if name.startswith(("wide_link", "wide_sort"))) > 250


@pytest.mark.parametrize("options", [{}, {"detections_per_im": 0}, {"soft_nms_enabled": True}])
def test_scratch_is_linear_when_images_share_their_rows(options):
    def scratch_bytes(batch):
        arguments = {"scores": blank(1000 * batch, 3), "boxes": blank(1000 * batch, 12), "batch_splits": blank(batch)}
        call = ops.caffe2_nms.box_with_nms_limit.prepare(map_arrays(idle_array, arguments) | options, padded=False)
        call.space.engine.search((call.plan,), call.table)
        return IDLE_DEVICE.scratch_bytes

    assert scratch_bytes(64) <= 8.01 * scratch_bytes(8)


@pytest.mark.parametrize("name", WORKLOADS)
def test_python_does_little_and_no_more_for_a_larger_batch(name):
    """Counts function calls. `boxsieve bench` gives the microseconds."""

    def calls(images):
        function, arguments = batch_of(name, images)
        call, events = partial(function, **map_arrays(idle_array, arguments)), []
        call()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            call()
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    assert calls(8) == calls(2) < (400 if name == "fpn" else 200)


@pytest.mark.parametrize("name", ["rpn", "fpn", "roi_head", "roi_head soft", "dense", "dense yolo"])
def test_recorded_launches_replay_on_new_values(emulated, monkeypatch, name):
    """As a graph does: the same argument bytes, on scratch memory that holds an earlier run's leavings."""
    operator, arguments = workload(name)
    function, placed, recorded = getattr(padded, operator), map_arrays(emulator.upload, arguments), []
    with monkeypatch.context() as capture:
        capture.setattr(emulated, "launch", lambda *launch: recorded.append(launch))
        result = function(**placed)
    key = "scores" if "scores" in arguments else "prediction"
    scores = placed[key] if isinstance(placed[key], list) else [placed[key]]
    for _ in range(2):
        for array in scores:
            array.memory[...] = array.memory[..., ::-1]
        for launch in recorded:
            emulated.launch(*launch)
        values = [array.memory for array in scores] if scores is placed[key] else scores[0].memory
        assert_same_bits(tuple(map(emulator.download, result)), function(**arguments | {key: values}))


@pytest.mark.parametrize(("name", "candidates"), [("rpn", 63_000), ("roi_head", 2_400), ("dense", 19_000)])
def test_no_thread_walks_all_candidates(name, candidates):
    """Such a walk would take at least one step for each score that passes the threshold."""
    operator, arguments = workload(name)
    device = EmulatedDevice(count_steps=True)
    getattr(padded, operator)(**map_arrays(CudaSpace(device).adopt, arguments))
    assert device.launches
    assert all(0 < launch.steps < candidates for launch in device.launches), device.launches


def barriers_of(kernel, device, boxes, limit):
    """Return a measure of the work in each launch of one kernel, on one class of boxes."""
    scores = crowd(len(boxes))[1][None, :, None]
    device.reset_counts()
    padded.efficient_nms(emulator.upload(boxes[None]), scores, score_threshold=0.0, max_output_boxes=limit)
    return [launch.barriers for launch in device.launches if launch.kernel == kernel]


def test_the_narrow_route_stops_at_the_limit(emulated):
    (reached,) = barriers_of("narrow_plain", emulated, disjoint_boxes(30_000), 100)
    (never_reached,) = barriers_of("narrow_plain", emulated, disjoint_boxes(1).repeat(30_000, 0), 100)
    assert reached < never_reached / 50


def test_the_wide_route_stops_at_the_limit(emulated):
    boxes = disjoint_boxes(2 * WAVE + 1)
    assert [work > 0 for work in barriers_of("wide_link_plain", emulated, boxes, 600)] == [True, False, False]
    early, late = (barriers_of("wide_settle", emulated, boxes, limit)[0] for limit in (600, WAVE))
    assert early < late / 10


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["classes adjacent", "rows adjacent"])
def test_neighbouring_lanes_read_neighbouring_scores(axes):
    """With one group and every score passing, a warp appends its keys in the order of its loads and lanes."""
    stored = np.arange(1, 1 + 1024 * 80, dtype=np.float32).reshape(np.array([1, 1024, 80])[list(axes)])
    arrays = {"boxes": emulator.upload(disjoint_boxes(1024)[None]), "scores": emulator.upload(stored.transpose(axes))}
    call = ops.tensorrt.efficient_nms.prepare({**arrays, "class_agnostic": True})

    search = call.space.engine.search((call.plan,), call.table)

    schedule = call.plan.cache[Schedule]
    start = schedule.plans_at + np.frombuffer(schedule.table_suffix, dtype_of(LevelBuffers), 1)["keys"][0]
    keys = search._scratch[start : start + 8 * stored.size].view(np.uint64)
    positions = (np.uint32(keys >> np.uint64(32)) ^ 0x7FFFFFFF).astype(np.uint32).view(np.float32)
    assert (np.diff(positions.reshape(-1, 32)) == 1).all()
