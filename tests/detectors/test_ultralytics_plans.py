"""Every family of Ultralytics' files through TensorRT's builder."""

import pytest

from boxsieve.repository.revisions import read_recipes
from tests.detectors.repositories import export
from tests.detectors.seeded_ultralytics import FAMILIES
from tests.detectors.test_real_plans import check_plan

IN_HALF = ["free_segment", "rtdetr", "nms_obb"]  # one of each way to the plain head


@pytest.mark.parametrize(("name", "flags"), [*((x, "") for x in FAMILIES), *((x, "--fp16 --fuse") for x in IN_HALF)])
def test_export_builds_the_plan(name, flags, ultralytics_file, tmp_path):
    out = export(ultralytics_file(name), tmp_path / "models", "--target", "tensorrt", *flags.split())

    (recipe,) = read_recipes(out)
    check_plan(out, recipe)
