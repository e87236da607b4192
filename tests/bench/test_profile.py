"""`boxsieve profile` on stored exports, with the real perf_analyzer."""

import json
import os
import shlex
from pathlib import Path

import pytest

from boxsieve.bench.perf_analyzer import PerfAnalyzer, Reading
from boxsieve.bench.profile import Profile
from boxsieve.launcher.probes import children
from tests.detectors.repositories import ROOT, read_configs, run
from tests.detectors.samples import encode, photo

RELEASED = ROOT / "tests" / "released" / "f86c81d"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "astronaut.jpg"
    path.write_bytes(encode(photo("astronaut"), "JPEG"))
    return path


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = children(os.getpid()).keys()
    yield
    assert children(os.getpid()).keys() <= before


def model_of(form):
    return min(read_configs(RELEASED / form), key=len)


def profile(form, *words):
    return run("profile", RELEASED / form, "--model", model_of(form), "--seconds", 1, *words)


def test_json_has_each_run_and_stages_that_add_up(sample, capsys):
    assert profile("ensemble", "--sample", sample, "--concurrency", 1, 3, "--json") == 0
    printed, progress = capsys.readouterr()
    runs, stages = (json.loads(printed)[key] for key in ("runs", "stages_ms"))
    assert [each["concurrency"] for each in runs] == [1, 3]
    assert all(each["photos_per_s"] > 0 and 0 < each["p50_ms"] <= each["p99_ms"] for each in runs)
    assert sum(stages.values()) == pytest.approx(runs[0]["p50_ms"])
    # Transport is the rest, so it would be 0 if any time were counted twice.
    assert all(stages[name] > 0 for name in ("decoding", "scaling", "network", "nms", "transport"))
    assert "concurrency 3 (2 of 2)" in progress
    assert progress.count("perf_analyzer -i grpc") == 2


def test_the_report_has_the_tables_the_command_and_a_chart(sample, tmp_path, capsys):
    chart, saved = tmp_path / "new" / "curve.svg", tmp_path / "my photos.json"
    assert profile("fused", "--sample", sample.parent, "--concurrency", 4, "--chart", chart, "--save-input", saved) == 0
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("Photos/s", "p50 ms", "p99 ms", "| network", "bounds it"))
    command = shlex.split(printed.splitlines()[-1])
    assert Path(command[command.index("--input-data") + 1]) == saved
    assert len(json.loads(saved.read_text())["data"]) == 1
    assert "<svg" in chart.read_text()


def test_a_photo_that_the_server_refuses_is_named(sample, tmp_path, capsys):
    (cut := tmp_path / "cut.jpg").write_bytes(sample.read_bytes()[:5000])
    assert profile("fused", "--sample", sample, cut) == 1
    assert f"boxsieve: {cut}: " in capsys.readouterr().err


def test_more_clients_than_the_queue_holds_is_said_once(sample, capsys):
    assert profile("fused", "--sample", sample, "--concurrency", 400) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "at concurrency 400" in error
    assert error.count("Exceeds maximum queue size") == 1


def test_the_server_ends_with_an_interrupted_sweep(sample, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(PerfAnalyzer, "_unpack", interrupt)
    monkeypatch.setattr(PerfAnalyzer, "run", interrupt)
    assert profile("fused", "--sample", sample) == 130


def test_bad_input_is_refused_before_a_server_starts(sample, tmp_path, capsys):
    for words, cause in [
        (["--sample", tmp_path / "missing.jpg"], "missing.jpg"),
        (["--sample", tmp_path], "holds no photos"),
        (["--sample", __file__], "not a photo"),
        (["--sample", sample, "--model", "other"], "there is no model 'other'"),
        (["--sample", sample, "--model", f"{model_of('fused')}_tensor"], "expected a model that takes photos"),
        (["--sample", sample, "--chart", tmp_path / "curve.txt"], ".png or .svg"),
    ]:
        assert profile("fused", *words) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize(
    ("rates", "trend"), [((50, 98, 100), "levels off at concurrency 2"), ((20, 40, 80), "is highest at concurrency 4")]
)
def test_the_sentence_names_the_largest_share_of_the_work(rates, trend):
    runs = {clients: Reading(rate, 1, 1, 1, "") for clients, rate in zip((1, 2, 4), rates, strict=True)}
    sentence = Profile(runs, {"decoding": 6, "network": 3, "waiting": 50, "transport": 1}).bound()
    assert trend in sentence
    assert "'decoding' bounds it, with 60%" in sentence
