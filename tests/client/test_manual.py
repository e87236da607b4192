"""The README's first screen and the page on clients, run as they stand, but for their addresses."""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from boxsieve.client import BoxsieveError, Client, Tls
from tests.client.proxy import SERVER_NAME, TOKEN, proxy
from tests.detectors.repositories import ROOT, run
from tests.detectors.samples import photo
from tests.test_manual import README, blocks

PAGE = (ROOT / "docs" / "clients.md").read_text(encoding="utf-8")
SECTIONS = ("Python", "`boxsieve detect`", "Tiles", "TLS and headers")  # the others have tests of their own
EXAMPLES = [
    example
    for title in SECTIONS
    for example in re.findall(
        r"```(python|sh)\n(.*?)```", PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0], re.DOTALL
    )
]
HEADERS = {"Authorization": TOKEN}


@pytest.fixture(scope="module")
def url(yolo_file, tmp_path_factory):
    """Follow the README in a new folder. The server may still be starting."""
    _, export, serve = (shlex.split(line.removesuffix("&")) for line in blocks(README, "sh")[0].splitlines())
    with contextlib.chdir(tmp_path_factory.mktemp("readme")), socket.socket() as held:
        shutil.copy(yolo_file, "yolo11n.onnx")
        Path("photos").mkdir()
        for name in ("photo.jpg", "photos/a.jpg"):
            photo("coffee").save(name)
        photo("coffee", 1200, 800).save("large.jpg")
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        ports = ["--grpc-port", str(held.getsockname()[1]), "--http-port", "0", "--metrics-port", "0"]
        assert run(*export[1:]) == 0
        with subprocess.Popen([Path(sys.executable).with_name(serve[0]), *serve[1:], *ports]) as process:
            try:
                yield f"127.0.0.1:{ports[1]}"
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def proxied(url):
    with Client(url, wait=True) as client:
        client.describe("yolo11n")
    with proxy(url, Path.cwd()) as urls:
        yield urls


def test_the_readme_goes_from_a_file_to_results_in_under_ten_lines(url, capsys):
    shell, program = blocks(README, "sh")[0], blocks(README, "python")[0]
    assert len((shell + program).splitlines()) < 10
    assert "localhost:8001" in program

    exec(program.replace("localhost:8001", url), {})

    assert re.search(r"\['(ant|bee|cow)', ", capsys.readouterr().out)


@pytest.mark.parametrize(("language", "example"), EXAMPLES, ids=[f"{each[0]}{n}" for n, each in enumerate(EXAMPLES)])
def test_every_example_runs(language, example, url, proxied):
    if language == "sh" and "--url" not in example:
        example += " --url localhost:8001"
    example, addresses = re.subn(r"localhost:8001|detector\.example\.com:443", "{address}", example)
    assert addresses == 1
    example = example.replace("{address}", proxied[0] if "ca.pem" in example else url)

    if language == "sh":
        assert run(*shlex.split(example)[1:]) == 0
    else:
        exec(example, {})


def test_json_has_the_keys_shown(url, proxied, capsys):
    found, failed = map(
        json.loads, re.search(r"```json\n(.*?)```", PAGE.split("## `boxsieve detect`")[1], re.S)[1].splitlines()
    )
    Path("b.txt").write_text("notes")

    assert run("detect", "b.txt", "photo.jpg", "--model", "yolo11n", "--url", url, "--json") == 1

    text_line, photo_line = map(json.loads, capsys.readouterr().out.splitlines())
    assert text_line == failed
    assert (list(photo_line), list(photo_line["detections"][0])) == (list(found), list(found["detections"][0]))


def test_mutual_tls_under_another_name_gives_the_plain_answer(url, proxied, capsys):
    flags = ["--tls-ca", "ca.pem", "--tls-certificate", "ca.pem", "--tls-key", "key.pem"]
    flags += ["--tls-server-name", SERVER_NAME, "--header", f"authorization:{TOKEN}"]

    for words in (["--url", url], ["--url", proxied[1], *flags]):
        assert run("detect", "photo.jpg", "--model", "yolo11n", "--json", *words) == 0

    plain, encrypted = capsys.readouterr().out.splitlines()
    assert plain == encrypted


@pytest.mark.parametrize(
    ("port", "settings", "cause"),
    [
        (0, {"tls": Tls("ca.pem")}, "denied the request: check the headers"),
        (0, {"tls": Tls("ca.pem"), "headers": {"Authorization": "Bearer 0"}}, "denied the request"),
        (0, {"headers": HEADERS}, "check the URL and the TLS settings"),
        (0, {"tls": True, "headers": HEADERS}, "CERTIFICATE_VERIFY_FAILED"),
        (0, {"tls": Tls("ca.pem", server_name="other.example.com"), "headers": HEADERS}, "TLS settings"),
        (1, {"tls": Tls("ca.pem"), "headers": HEADERS}, "TLS settings"),
    ],
    ids=["no token", "wrong token", "no TLS", "unknown authority", "wrong name", "no certificate"],
)
def test_wrong_settings_fail_at_once_with_the_cause(port, settings, cause, proxied):
    with Client(proxied[port], **settings) as client, pytest.raises(BoxsieveError, match=cause):
        client.detect("yolo11n", "photo.jpg")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tls-key", "key.pem"], "a certificate and its key together"),
        (["--tls-ca", "photo.jpg"], "expected a PEM file"),
        (["--header", "a b: secret"], "got 'a b'"),
        (["--header", "a: secret\n1"], "printable ASCII"),
        (["--deadline", "0"], "positive number"),
        (["--tile-overlap", "0.2"], "needs --tile"),
        (["--tile", "64", "--tile-overlap", "1"], "from 0 to 0.9"),
    ],
)
def test_a_wrong_flag_gets_one_line_without_secrets(flags, cause, url, proxied, capsys):
    assert run("detect", "photo.jpg", "--model", "yolo11n", "--url", url, *flags) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "secret" not in line
