"""A trained detector as other toolkits write it: right with its flags, and right or refused without."""

import functools

import pytest
from PIL import Image

from tests.detectors import toolkits
from tests.detectors.emulated_server import EmulatedServer
from tests.detectors.repositories import ROOT, export, run
from tests.detectors.samples import as_request, assert_same_detections, detections_of, photo

pytestmark = pytest.mark.skipif(not toolkits.YOLOX.is_file(), reason="needs the trained detectors in ../shared")


@functools.cache
def case_of(name):
    return toolkits.CASES[name]()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """As BMP, which every decoder reads alike."""
    folder = tmp_path_factory.mktemp("photos")
    for path in sorted((ROOT.parent / "shared" / "coco_sample").glob("*.jpg"))[::2]:
        Image.open(path).save(folder / f"{path.stem}.bmp")
    return sorted(folder.iterdir())


def assert_right(case, repository, photos, box_tolerance=0.1, rounded=False):
    server, found = EmulatedServer(repository), 0
    for path in photos:
        expected = toolkits.right_answer(case, path, rounded=rounded)
        actual = detections_of(server.ask("model", as_request(path.read_bytes())))
        assert len(actual[0]) == len(expected)
        if len(expected):
            assert_same_detections(actual, (expected[:, :4], expected[:, 4], expected[:, 5]), box_tolerance)
        found += len(expected)
    assert found >= len(photos)


def assert_case(name, repository, photos):
    if name == "wrong_box_coding":  # without --preprocess yolox, each side is rounded and has its own ratio
        assert_right(case_of(name), repository, photos, box_tolerance=1, rounded=True)
    else:
        assert_right(case_of(name), repository, photos)


@pytest.mark.parametrize("name", toolkits.CASES)
def test_right_with_its_flags(name, photos, tmp_path):
    case = case_of(name)

    assert_case(name, export(case.save(tmp_path), tmp_path / "models", "--fuse", *case.flags.split()), photos)


@pytest.mark.parametrize("name", ["decoded", "legacy", "wrong_box_coding"])
def test_refused_with_too_few(name, tmp_path, capsys):
    case, remedy = case_of(name), "--box-format" if name == "wrong_box_coding" else "--preprocess"

    assert run("export", case.save(tmp_path), "--out", tmp_path / "models", *case.silent.split()) == 1
    assert remedy in capsys.readouterr().err.split("boxsieve: ")[1]


def test_yolox_goes_back_to_a_large_photo_by_its_one_ratio(tmp_path):
    photo("astronaut", 4000, 2672).save(tmp_path / "large.bmp")
    flags = "--layout", "yolox", "--name", "model", "--fuse", *toolkits.NMS.split()

    assert_right(case_of("decoded"), export(toolkits.YOLOX, tmp_path / "models", *flags), [tmp_path / "large.bmp"])
