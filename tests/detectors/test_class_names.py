import pytest

from boxsieve.core.errors import BoxsieveError
from boxsieve.detectors.class_names import read_class_names


@pytest.mark.parametrize(
    "content",
    [
        'Käfer\ntraffic light\na, "b"\n',
        '\ufeffKäfer\r\ntraffic light\r\na, "b"',
        '\nKäfer \r\r\n\t\n traffic light\ra, "b"\n\n\n',
    ],
)
def test_line_ends_marks_and_blank_lines_change_nothing(content, tmp_path):
    (tmp_path / "names").write_bytes(content.encode())

    assert read_class_names(tmp_path / "names") == ("Käfer", "traffic light", 'a, "b"')


def test_windows_utf16_reads_the_same(tmp_path):
    (tmp_path / "names").write_bytes("Käfer\r\ntraffic light\r\n".encode("utf-16"))

    assert read_class_names(tmp_path / "names") == ("Käfer", "traffic light")


@pytest.mark.parametrize(("content", "cause"), [("Käfer".encode("cp1252"), "save it as UTF-8"), (b" \n", "is empty")])
def test_another_file_is_refused(content, cause, tmp_path):
    (tmp_path / "names").write_bytes(content)

    with pytest.raises(BoxsieveError, match=cause):
        read_class_names(tmp_path / "names")
