import numpy as np
import pytest

from boxsieve.core.class_names import check_ids_are_places, names_by_class, read_class_names
from boxsieve.core.errors import BoxsieveError
from tests.detectors.repositories import AS_YOLO, export
from tests.detectors.tiny_detectors import save_constant_graph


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


FORMS = [
    ("data.yaml", "path: ../sets  # a comment\nnc: 3\nnames: [Käfer, 'traffic light', no]\n"),
    ("data.YML", "train: a\nnames:\n- Käfer\n- traffic light\n- no\nroboflow:\n  version: 2\n"),
    ("data.yaml", "names:\n  2: no\n  0: Käfer\n  1: traffic light\ndownload: |\n  import os\n"),
    ("data.yaml.txt", "nc: 3\nnames: [Käfer, traffic light, no]"),
    ("names.yaml", "0: Käfer\n1: traffic light\n2: no"),
    ("infer_cfg.yml", "arch: YOLO\nlabel_list:\n- Käfer\n- traffic light\n- no"),
    ("names.json", '["K\\u00e4fer", "traffic light", "no"]'),
    ("names.txt", '[\n"Käfer",\n"traffic light",\n"no"\n]'),
    ("names.json", '{"10": "no", "0": "Käfer", "2": "traffic light"}'),
    ("names.json", '{"no": 2, "Käfer": 0, "traffic light": 1}'),
    ("config.json", '{"id2label": {"0": "Käfer", "1": "traffic light", "2": "no"}, "d_model": 256}'),
    (
        "instances.json",
        '{"images": [], "categories": [{"id": 5, "name": "no"}, {"id": 1, "name": "Käfer"}, '
        '{"id": 2, "name": "traffic light", "supercategory": "x"}]}',
    ),
    *(("names.txt", f"0{mark}Käfer\n1{mark}traffic light\n2{mark}no\n") for mark in (" ", "  ", ": ", ",", "\t")),
    ("names.txt", "# id; name\n0;Käfer\n1;traffic light\n2;no"),
    ("names.csv", 'Report,\n,\nid,name\n"0","Käfer",\n"1","traffic light",\n"2","no",\n,\n'),
    ("names.csv", "sep=;\nname;id\nno;2\nKäfer;0\ntraffic light;1"),
    ("names.csv", "id,name\n2.0,no\n0.0,Käfer\n1.0,traffic light"),
    ("names.csv", "no;2.00\nKäfer;0.00\ntraffic light;1.00"),
    ("names.txt", "2.0,no\n0.0,Käfer\n1.0,traffic light"),
    ("names.tsv", "id\tname\tgroup\n0\tKäfer\tx\n1\ttraffic light\n2\tno\ty"),
    ("names.csv", 'Käfer;\n"traffic light";\nno;\n;'),
    *(("names.csv", f"{x}\nKäfer\ntraffic light\nno") for x in ("name", "Class", "class_name", '"Labels",')),
    ("names.csv", "id,name\n1,Käfer\n2,traffic\xa0light\n3,no"),
    ("names.json", '[" Käfer ", "traffic\\u00a0light", "no"]'),
    ("names.txt", "1. Käfer\n2. traffic light\n3. no"),
    ("names.txt", "2: 'no'\n0: 'Käfer'\n1: \"traffic light\""),
]


@pytest.mark.parametrize(("name", "content"), FORMS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_gives_the_same_names(name, content, encoding, line_end, tmp_path):
    (tmp_path / name).write_text(content, encoding, newline=line_end)

    assert read_class_names(tmp_path / name) == ("Käfer", "traffic light", "no")


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2"),
        ("20 km/h", "30 mph"),
        ("1 euro", "2 euro"),
        ("1 dollar", "5 dollars", "10 cents"),
        ("1 star", "2 stars", "3 stars"),
        ("1 cent", "2 cents", "1 euro"),
        ("0.5 litre", "1.5 litres"),
        ("1.0 kg", "2.0 lb"),
        ("1 way", "stop"),
        ("1 way", "2 lanes", "stop"),
        ("#", "a", "# b"),
        ("[background]", "names", "nc: 3"),
    ],
)
def test_names_that_look_like_another_form_stay_whole(names, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(names))

    assert read_class_names(tmp_path / "names.txt") == names


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.yaml", "nc: 3\nnames: [a, b]", "nc is 3, but names has 2"),
        ("data.yaml", "nc: 3", "expected a list of class names"),
        ("data.yaml", "names: coco.names", "expected a list of class names"),
        ("data.yaml", "names: [a, b", "not YAML"),
        ("data.yaml", "names:\n  0: a\n  1:\n", "to be text, got ''"),
        ("data.yaml", "names: [[a], b]", "to be text"),
        ("names.json", '["a", "b"', "line 1 column 10"),
        ("names.json", "[]", "is empty"),
        ("names.json", '[{"id": -1, "name": "a"}]', "ids of 0 or more, got -1"),
        ("names.json", '{"a": 0, "b": 0}', "class 0 is named twice"),
        ("names.txt", "id name\n0 a\n1 b", "most lines start with a class id, but not 'id name'"),
        ("names.csv", "0,a\n,b\n2,c", r"a class id and a name in each row, got \['', 'b'\]"),
        ("names.csv", "id,group,name\n0,x,a", "a class id and a name in each row"),
        ("names.txt", "1 penny\n2 pence\n5 pounds", "'5 pounds' may be a class id or part of a name"),
        ("names.txt", "1 euro\n2 euros\n3 dollars", "may be a class id or part of a name"),
        ("names.csv", "name,count\nant,120\nbee,7", "ids from 0 or 1"),
        ("names.csv", "ant,#REF!\nbee,1\ncow,2", "may be a heading, or class 0 without its id"),
        ("names.csv", "a,0\nb,1\nc,2\nd,3\nTotal,6", "the sum of the ids"),
        ("names.csv", "ant,bee,cow", "a class id and a name in each row"),
        ("names.csv", "1,0\n2,1\n0,2", "either column could hold the class ids"),
        ("names.txt", "0: a\n0: b", "class 0 is named twice"),
    ],
)
def test_a_file_that_does_not_name_classes_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)

    with pytest.raises(BoxsieveError, match=cause) as refusal:
        read_class_names(tmp_path / name)

    assert name in str(refusal.value)


def test_numbers_beside_whole_ids_are_names(tmp_path):
    (tmp_path / "coins.csv").write_text("0.5,0\n1.0,1\n2.0,2")

    assert read_class_names(tmp_path / "coins.csv") == ("0.5", "1.0", "2.0")


def test_a_column_whose_first_row_may_be_a_heading_needs_the_number_of_classes(tmp_path):
    (tmp_path / "names.csv").write_text("Tierart\nAmeise\nBiene")
    names = read_class_names(tmp_path / "names.csv")

    with pytest.raises(BoxsieveError, match="'Tierart', which may be a heading"):
        check_ids_are_places(names)
    with pytest.raises(BoxsieveError, match="lists 3 names, from 'Tierart' to 'Biene', but the model has 2"):
        names_by_class(names, 2)


def test_ids_are_told_from_names_that_are_numbers_or_repeat(tmp_path):
    (tmp_path / "signs.csv").write_text("30,1\n1,0\n50,2")
    (tmp_path / "names.txt").write_text("0 crane\n1 cat\n2 crane")

    assert read_class_names(tmp_path / "signs.csv") == ("1", "30", "50")
    assert read_class_names(tmp_path / "names.txt") == ("crane", "cat", "crane")


def test_cocos_categories_name_an_exported_head_by_their_ids(tmp_path):
    save_constant_graph(tmp_path / "pair.onnx", {"b": np.full((1, 50, 4), 20), "s": np.full((1, 50, 3), 0.5)})
    (tmp_path / "names.json").write_text('{"categories": [{"id": 2, "name": "bee"}, {"id": 1, "name": "ant"}]}')

    out = export(
        tmp_path / "pair.onnx",
        tmp_path / "models",
        *AS_YOLO,
        "--box-format",
        "xyxy",
        "--class-names",
        tmp_path / "names.json",
    )

    assert r"[\"0\", \"ant\", \"bee\"]" in (out / "pair" / "config.pbtxt").read_text()


def test_ids_with_gaps_fit_a_head_by_order_or_by_id(tmp_path):
    (tmp_path / "names.txt").write_text("1 ant\n2 bee\n4 cat")
    names = read_class_names(tmp_path / "names.txt")

    assert list(names_by_class(names, 3)) == ["ant", "bee", "cat"]
    assert list(names_by_class(names, 5)) == ["0", "ant", "bee", "3", "cat"]
    with pytest.raises(BoxsieveError, match="lists 3 names, from 'ant' to 'cat', but the model has 4"):
        names_by_class(names, 4)
