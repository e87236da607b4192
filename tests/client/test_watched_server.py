"""The client against a live Triton that switches between revisions of other sizes, classes and outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from boxsieve.client import Client
from boxsieve.launcher.server import Server
from tests.detectors.repositories import run
from tests.detectors.samples import photo
from tests.serving.live import wait_for
from tests.serving.revisions import TinyRevisions

LABELS = {1: ["ant", "bee", "cow"], 2: ["dog", "eel"]}


def test_no_photo_fails_or_gets_another_revisions_labels(tmp_path):
    revisions, pixels = TinyRevisions(tmp_path), np.asarray(photo("coffee", 150, 100))
    revisions.export("tiny", "boxes", "--fuse")
    seen, has_ended = {None: [], 100: []}, False

    def ask(tile):
        while not has_ended:
            found = client.detect("tiny", pixels, tile=tile)
            assert found.labels == [LABELS[found.revision][each] for each in found.class_ids] != []
            assert (found.keypoints is not None) == (found.revision == 2)
            seen[tile].append(found.revision)

    def wait_until_serving(number):
        wait_for(lambda: any(x.done() for x in askers) or all(each[-1:] == [number] for each in seen.values()))

    with (
        Server([revisions.repository], models=["tiny"], watch=True) as server,
        Client(server.grpc_url) as client,
        ThreadPoolExecutor() as threads,
    ):
        askers = [threads.submit(ask, tile) for tile in seen]
        try:
            wait_until_serving(1)
            wait_until_serving(revisions.export("tiny", "poses", "--fuse"))
            assert run("rollback", revisions.repository, "tiny") == 0
            wait_until_serving(1)
        finally:
            has_ended = True

    assert [each.result() for each in askers] == [None, None]
    assert all(set(each) == {1, 2} for each in seen.values())
