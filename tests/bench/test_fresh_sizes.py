"""The benchmark of calls with new box counts. It asserts answers and structure, never a time."""

import boxsieve
from boxsieve.bench import fresh_sizes
from boxsieve.ops import OPERATORS


def test_each_band_has_a_row_with_torchvisions_answers():
    rows = fresh_sizes.measure_fresh_sizes(rounds=1)
    assert [row["images"] for row in rows] == [3 * len(band) for band in fresh_sizes.BANDS]
    assert [row["differing_images"] for row in rows] == [0] * len(fresh_sizes.BANDS)
    assert all(row["time_over_peer"] == row["boxsieve_ms"] / row["peer_ms"] for row in rows)


def test_different_answers_are_counted(monkeypatch):
    nms = boxsieve.nms
    monkeypatch.setattr(fresh_sizes, "BANDS", (range(10, 14),))
    monkeypatch.setattr(boxsieve, "nms", lambda *arguments: nms(*arguments)[:-1])
    assert fresh_sizes.measure_fresh_sizes(rounds=1)[0]["differing_images"] == 12


def test_a_cache_of_exact_counts_would_serve_no_timed_call(monkeypatch):
    operator, planned = OPERATORS["nms"], []
    describe = operator.describe
    monkeypatch.setattr(fresh_sizes, "BANDS", (range(10, 14),))
    monkeypatch.setattr(operator, "_box_list", False)
    monkeypatch.setattr(operator, "describe", lambda **call: planned.append(call["boxes"].shape[0]) or describe(**call))
    (row,) = fresh_sizes.measure_fresh_sizes(rounds=2)
    assert sum(count in range(10, 14) for count in planned) == row["images"] == 24
