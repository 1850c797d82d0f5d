import unicodedata

import pytest

import streamhash as sh
from streamhash.readers.features import open_source
from streamhash.readers.ids import open_ids
from streamhash.readers.labels import open_labels

IDS = ["007", "a1", "b2"]
VARIANTS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "blank rows": lambda text: text.replace("\n", "\n\n") + ",,\n  \n",
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "title": lambda text: "Labels of the archive,\n\n" + text,
    "export details": lambda text: "Exported,2024\nSource,camera\n\n" + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.split()),
    "header case": lambda text: text.replace("id,", "ID ,").replace("label", "Label"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.fixture(params=VARIANTS)
def save_variant(request, tmp_path):
    def save_variant(text):
        (tmp_path / "a.CSV").write_bytes(VARIANTS[request.param](text).encode())
        return tmp_path / "a.CSV"

    return save_variant


def write_file(directory, text, name="a.txt"):
    (directory / name).write_text(text, "utf-8")
    return str(directory / name)


def test_label_column_is_read_from_every_variant(save_variant):
    path = save_variant("id,label\nb2,café\n007,dog\na1,café\n")
    assert open_ids(path)[:].tolist() == ["b2", "007", "a1"]
    assert open_labels(path, 3, IDS).to_lists() == [["dog"], ["café"], ["café"]]


def test_single_column_is_read_from_every_variant(save_variant):
    assert open_ids(save_variant("id\n007\na1\nb2\n"))[:].tolist() == IDS
    assert open_labels(save_variant("label\ncat\ndog\ncat\n"), 3).to_lists() == [["cat"], ["dog"], ["cat"]]


def test_label_matrix_is_read_from_every_variant(save_variant):
    labels = open_labels(save_variant("name,tag,café,owl\nb2,1,-1,0\n007,1,1,-1\na1,-1,0,-1\n"), 3, IDS)
    assert (labels.classes, labels.to_lists()) == (("café", "owl", "tag"), [["café", "tag"], [], ["tag"]])


@pytest.mark.parametrize("header", ["id,x,y\n", ""])
def test_features_are_read_from_every_variant(save_variant, header):
    ids = ["a,", "b,"] if header else ["", ""]
    source = open_source(save_variant(f"{header}{ids[0]}1.5,-2\n{ids[1]}3,4e1\n"))
    assert source.read(0, source.row_count).tolist() == [[1.5, -2], [3, 40]]
    assert source.ids[:].tolist() == ["a", "b"] if header else source.ids is None


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("red bus\ncat\nred bus\n", [["red bus"], ["cat"], ["red bus"]]),
        ("class 1\nclass 2\nclass 1\n", [["class 1"], ["class 2"], ["class 1"]]),
        ("cat\ndog, cat\nowl\n", [["cat"], ["cat", "dog"], ["owl"]]),
        ("cat\n\ndog\n\n", [["cat"], [], ["dog"]]),
        ("cat\n\ndog\nowl\n", [["cat"], ["dog"], ["owl"]]),
        ("3 7\n2\n3 4\n", [[3, 7], [2], [3, 4]]),
        ("1.000e+00\nNaN\n1.2E+01\n", [[1], [], [12]]),
        ("0 1\n1 1\n0 0\n", [[1], [0, 1], []]),
        ("cat,dog\n0,1\n1,1\n0,0\n", [["dog"], ["cat", "dog"], []]),
        ("b2 1 0\na1 0 1\n007 1 1\n", [[0, 1], [1], [0]]),
        ("x\tb2\t4\ny\ta1\t4\nz\t007\t5\n", [[5], [4], [4]]),
        ("b2,0,1\n007,1,1\na1,0,0\n", [[0, 1], [], [1]]),
        ("b2\tn/a\na1\t4\n007\t5\n", [[5], [4], []]),
        ("photo,label,note\nb2,a|b,fine\na1,,\n007,\"['b', 'c']\",\n", [["b", "c"], [], ["a", "b"]]),
        ("id,labels\nb2,a;b\na1,a;c\n007,a,c\n", [["a", "c"], ["a", "c"], ["a", "b"]]),
        (",label\n0,a\n1,b\n2,a\n", [["a"], ["b"], ["a"]]),
    ],
)
def test_label_file_layout_is_detected(tmp_path, text, rows):
    assert open_labels(write_file(tmp_path, text), 3, IDS).to_lists() == rows


def test_column_is_selected_by_name_or_number(tmp_path):
    path = write_file(tmp_path, "shot,color,animal\nb2,red,cat\na1,red,dog\n007,blue,cat\n", "a.csv")
    assert open_labels(f"{path}:Animal", 3, IDS).to_lists() == [["cat"], ["dog"], ["cat"]]
    assert open_ids(f"{path}:shot")[:].tolist() == IDS[::-1]
    path = write_file(tmp_path, "a\tx\t1\nb\ty\t1\n")
    assert open_ids(f"{path}:2")[:].tolist() == ["x", "y"]
    with pytest.raises(sh.InputError, match="a number from 1 to 3"):
        open_ids(f"{path}:4")


@pytest.mark.parametrize(
    "text", [",0,1\n0,1.5,2.0\n1,3.0,4.0\n", "0,1\n1.5,2.0\n3.0,4.0\n", "x,note,y\n1.5,ok,2\n3,,4\n"]
)
def test_row_numbers_and_notes_are_not_features(tmp_path, text):
    source = open_source(write_file(tmp_path, text, "a.csv"))
    assert source.read(0, source.row_count).tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n/a,2\n3,4\n5,6\n", "line 1: column '1' has an empty"),
        ("0,n/a\n3,4\n5,6\n", "line 1: column '2' has an empty"),
        ("1,2\n3\n", "line 2: column '2' has an empty"),
        ("1,2\n3,4,5\n", "line 2: 3 cells"),
        ("1,234;2\n3,456;4\n", "decimal point"),
        ("id,x\na,1\nb,1\nTotal,2\n", "line 4 is a row of totals"),
        ("", "no rows"),
    ],
)
def test_invalid_feature_table_error_names_the_line(tmp_path, text, message):
    with pytest.raises(sh.InputError, match=message):
        open_source(write_file(tmp_path, text, "a.csv")).read(0, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,cat,dog\n007,1,0\na1,2,0\nb2,0,1\n", "line 3, column cat: '2'"),
        ("id,color,animal\n007,red,cat\n", "several candidates for the labels"),
        ('id,label\n007,"cat\na1,dog\n', "quotation mark"),
        ("id,label\n007,\n", "labels is empty"),
        ("animal\ncat\ndog\ncat\n", "name the column 'label'"),
    ],
)
def test_invalid_label_table_is_rejected(tmp_path, text, message):
    with pytest.raises(sh.InputError, match=message):
        open_labels(write_file(tmp_path, text, "a.csv"), 3, IDS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_other_than_utf8_is_rejected(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("id\ncafé\n", encoding)
    with pytest.raises(sh.InputError, match="not UTF-8"):
        open_ids(tmp_path / "a.csv")


def test_similar_class_spellings_cause_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'Cat' and 'cat' are two classes"):
        open_labels(write_file(tmp_path, "cat\nCat\n"), 2)
