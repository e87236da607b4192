"""Every launch count that the manual gives is what a call asks of a device."""

import re

import numpy as np
import pytest

import boxsieve
from boxsieve import padded
from boxsieve.bench import cases
from boxsieve.cuda.declarations import WAVE
from boxsieve.cuda.idle_device import IDLE_DEVICE, IdleArray, idle_array
from tests.cuda.workload_calls import WORKLOADS, workload
from tests.ops.cases import OPERATOR_NAMES, map_arrays, random_call
from tests.test_manual import ROOT


def table_under(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    lines = re.search(r"^(\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    names, _, *rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
    return [dict(zip(names, row, strict=True)) for row in rows]


def documented(start):
    (row,) = [row for row in table_under("cuda.md", "Costs") if row["Call"].startswith(start)]
    return int(row["Launches"].split()[0])


@pytest.fixture
def launches(monkeypatch):
    """Return the kernels of one whole call, which may queue them in several parts."""
    queued = []
    monkeypatch.setattr(IDLE_DEVICE, "launch", lambda more, *_: queued.extend(name for name, *_ in more))

    def count(function, arguments):
        queued.clear()
        function(**map_arrays(idle_array, arguments))
        return list(queued)

    return count


def box_list(count):
    return {"boxes": np.empty((count, 4), np.float32), "scores": np.empty(count, np.float32), "iou_threshold": 0.5}


def expected(kernels):
    waves = kernels.count("wide_settle")
    if not waves:
        return documented("On the narrow")
    return documented("On the wide") + documented("Each further wave") * (waves - 1)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_every_padded_operator(launches, name):
    for seed, rows in enumerate([40, 700]):
        kernels = launches(getattr(padded, name), random_call(name, seed, rows))
        assert len(kernels) == (documented("bbox_transform") if name == "bbox_transform" else expected(kernels))


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_workloads(launches, name):
    operator, arguments = workload(name)
    kernels = launches(getattr(padded, operator), arguments)
    both_routes = "wide_sort" in kernels and "narrow_plain" in kernels
    assert len(kernels) == expected(kernels) + both_routes * documented("Each further route")


def test_a_pyramid_whose_levels_take_two_routes(launches):
    scores = [np.ones((1, 3, side, side), np.float32) for side in (40, 5)]
    anchors = [np.ones((level[0].size, 4), np.float32) for level in scores]
    arguments = {
        "scores": scores,
        "bbox_deltas": [np.tile(level, (1, 4, 1, 1)) for level in scores],
        "anchors": anchors,
    }
    kernels = launches(padded.generate_fpn_proposals, arguments | {"im_shape": np.ones((1, 2))})
    assert {"wide_sort", "narrow_plain"} <= set(kernels)
    assert len(kernels) == documented("On the wide") + documented("Each further route")


@pytest.mark.parametrize(("count", "waves"), [(WAVE, 1), (WAVE + 1, 2), (300_000, 19)])
def test_waves_and_outputs_of_exact_size(launches, count, waves):
    kernels = launches(padded.nms, box_list(count))
    assert (kernels.count("wide_settle"), len(kernels)) == (waves, expected(kernels))
    assert len(launches(boxsieve.nms, box_list(count))) == len(kernels) + documented("An output whose size")


def test_an_input_that_needs_a_copy(launches):
    crooked = IdleArray((100,), (5,), "float32", 4)
    kernels = launches(padded.nms, box_list(100) | {"scores": crooked})
    assert len(kernels) == documented("On the narrow") + documented("Each input")


def test_the_performance_page(launches):
    page = {(row["Input"], row["Operator"]): int(row["Launches"]) for row in table_under("performance.md", "CUDA")}
    assert page == {
        (case.name, case.operator): len(
            launches(getattr(padded, case.operator), case.make_inputs(1, 0) | case.parameters)
        )
        for case in cases.WORKLOADS
    }
