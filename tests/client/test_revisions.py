"""An answer has the labels, limits and outputs of the revision that gave it, and all that this revision gives."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from boxsieve.client import BoxsieveError, Client, drawing, session
from tests.client.stand_in import MODEL, paint, save_painted

PIXELS = np.full((8, 8, 3), paint(1), np.uint8)
SIZES = ["small", "large"]


def by_number(rows):
    """Scores for `SIZES` that tell an object by its box's width. The padding's row follows."""
    widths = [row["boxes"][2] - row["boxes"][0] for row in rows]
    return np.float32([*([15, width] for width in widths), [0, 0]])


@pytest.fixture
def switch(stand_in, monkeypatch):
    """No config goes stale, so only an answer can tell of a switch. Revision 0 stands for a model without one."""
    monkeypatch.setattr(session, "_FRESH_SECONDS", 1e9)

    def switch(revision, further=(), others=None, **parameters):
        names = {"class_names": json.dumps([f"ant {revision}", f"bee {revision}"])}
        stand_in.parameters = names | parameters | ({"revision": revision} if revision else {})
        stand_in.further, stand_in.others = further, others or {}

    return switch


def attach(switch, revision=2, for_classes=None):
    attached = {"size": {"class_names": SIZES, "for_classes": for_classes}}
    switch(revision, others={"detection_size": ([9, 2], by_number)}, attached=json.dumps(attached))


def scene():
    """Objects of 10, 20 and 12 pixels, of the classes 0, 0 and 1, in overlaps of the tiles."""
    pixels = np.zeros((100, 240, 3), np.uint8)
    for number, (left, side, class_id) in enumerate([(75, 10, 0), (145, 20, 0), (200, 12, 1)], 1):
        pixels[40 : 40 + side, left : left + side] = paint(number, class_id)
    return pixels


def test_labels_follow_every_switch_at_no_second_request(client, stand_in, switch):
    for revision in (0, 2, 3, 2, 7):
        switch(revision)

        found = client.detect(MODEL, PIXELS)

        assert (found.revision, found.labels) == (revision or 1, [f"ant {revision}"])
    assert len(stand_in.received) == 5


def test_outputs_appear_and_vanish_with_their_revision(client, switch, caplog):
    for revision, further in ((1, []), (2, ["masks"]), (3, ["keypoints"]), (0, []), (2, ["masks"]), (1, [])):
        switch(revision, further)

        found = client.detect(MODEL, PIXELS)

        assert found.labels == [f"ant {revision}"]
        assert [name for name in ("masks", "keypoints") if getattr(found, name) is not None] == further
    assert not caplog.text


def test_an_answer_whose_revision_is_gone_is_asked_for_again(client, stand_in, switch):
    switch(1)
    client.describe(MODEL)
    switch(2)
    stand_in.before_config = lambda context: switch(3)

    found = client.detect(MODEL, PIXELS)

    assert (found.revision, found.labels, len(stand_in.received)) == (3, ["ant 3"], 2)


def test_servers_that_take_turns_behind_a_balancer_keep_their_own_labels(client, stand_in, switch):
    turns = itertools.cycle((1, 2))
    stand_in.before_config = stand_in.before_answer = lambda context: switch(next(turns))

    answers = [client.detect(MODEL, PIXELS) for _ in range(6)]

    assert {(each.revision, *each.labels) for each in answers} == {(1, "ant 1"), (2, "ant 2")}


def test_a_config_that_never_fits_its_answers_is_an_error(stand_in, switch):
    stand_in.before_config, stand_in.before_answer = lambda context: switch(1), lambda context: switch(2)

    with Client(stand_in.url, deadline=0.2) as client, pytest.raises(BoxsieveError, match="revision 2 answered"):
        client.detect(MODEL, PIXELS)


@pytest.mark.parametrize("tile", [None, 7])
def test_a_photo_meets_the_limits_of_the_revision_that_serves_now(tile, client, switch):
    switch(1, limit_photo_pixels=10)
    with pytest.raises(ValueError, match="limit_photo_pixels of 10"):
        client.detect(MODEL, PIXELS, tile=tile)

    switch(2)

    assert client.detect(MODEL, PIXELS, tile=tile).revision == 2


@pytest.mark.parametrize("at", [1, 2, 4])
def test_one_revision_answers_all_tiles_of_a_photo(at, client, stand_in, switch):
    switch(1, ["masks"])
    stand_in.before_answer = lambda context: len(stand_in.received) >= at and attach(switch)

    (found,) = client.detect_many(MODEL, [scene()], tile=100, in_flight=1)

    assert (found.revision, sorted(found.labels), found.masks) == (2, ["ant 2", "ant 2", "bee 2"], None)
    np.testing.assert_array_equal(found.attributes["size"][:, 1], found.boxes[:, 2] - found.boxes[:, 0])


def test_attributes_and_best_labels_keep_their_rows(client, switch):
    attach(switch, for_classes=[0])

    found = client.detect(MODEL, scene(), tile=100)

    found = found[np.argsort(-found.boxes[:, 0])]
    assert found.attributes["size"].tolist() == [[15, 12], [15, 20], [15, 10]]
    assert found.classified == {"size": [None, ("large", 1, 20), ("small", 0, 15)]}
    assert [each.classified for each in found[:2]] == [None, {"size": ("large", 1, 20)}]
    assert found.to_supervision()[1:]["size"].tolist() == [[15, 20], [15, 10]]
    assert found[:0].attributes["size"].shape == (0, 2)


def test_outputs_that_the_client_does_not_know_are_handed_over(client, switch):
    others = {
        "detection_text": ([9], lambda rows: np.array([b"AB 12\xff", b""], object)),
        "detection_masks": ([9, 2], lambda rows: np.float32([[1, np.nan], [0, 0]])),  # not ours, by its shape
        "detection_count": ([-1], lambda rows: np.int64([4, 5, 6])),
        "brightness": ([1], lambda rows: np.float32([0.5])),
    }
    switch(1, others=others)

    found = client.detect(MODEL, PIXELS)

    line = json.loads(json.dumps(found.as_json(), allow_nan=False))
    assert (found.attributes["text"].tolist(), found.masks) == ([b"AB 12\xff"], None)
    assert line["detections"][0]["attributes"] == {"text": "AB 12\\xff", "masks": [1, None]}
    assert line["outputs"] == {"detection_count": [4, 5, 6], "brightness": [0.5]}


def test_a_segmenters_prototypes_do_not_travel(client, switch):
    def ones(*dims):
        return dims, lambda rows: np.ones(dims, np.float32)

    switch(1, ["masks"], {"detection_extras": ones(9, 4), "output1": ones(4, 8, 8), "depth": ones(1, 8, 8)})

    assert {"depth"} == {"depth", "output1", "detection_extras"} & set(client.describe(MODEL).outputs)


def test_detect_prints_and_draws_the_best_label(command, switch, monkeypatch):
    attach(switch)
    save_painted("a.png")
    captions, lettering = [], drawing.lettering
    monkeypatch.setattr(drawing, "lettering", lambda text, size: captions.append(text) or lettering(text, size))

    line = json.loads(command("detect", "a.png", "--json", "--draw", "out")[1])

    (row,) = line["detections"]
    assert (line["revision"], row["attributes"]) == (2, {"size": [15, 20]})
    assert row["classified"] == {"size": {"label": "large", "class_id": 1, "score": 20}}
    assert captions == ["ant 2 0.50, large 20.00"]
    assert "[20, 30, 40, 50]  size: large 20.00" in command("detect", "a.png")[1]


def test_eval_does_not_score_two_revisions_as_one(command, stand_in, switch):
    switch(1)
    save_painted("a.png")
    Path("a.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("classes.txt").write_text("ant 1")
    stand_in.before_answer = lambda context: switch(2)

    status, out, err = command("eval", ".", "--labels", ".")

    assert (status, out) == (1, "") and "from revision 1 to 2" in err
