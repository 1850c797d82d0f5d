import numpy as np
import pytest

from streamhash.errors import InputError
from streamhash.readers.class_vectors import open_class_vectors

LINES = ["the 9 9", "dining 1 0", "table 0 1", "cat 2 -1e-1", "Cat 4 4", "t-shirt 3 1", "top 1 1", "café 5 6"]
TABLE = {line.split()[0]: [float(value) for value in line.split()[1:]] for line in LINES}
EXPECTED = {
    "cat": [2, -0.1],
    "Cat": [4, 4],
    "CAT": [2, -0.1],
    "Dining Table": [0.5, 0.5],
    "dining_table": [0.5, 0.5],
    "dining-table": [0.5, 0.5],
    "T-shirt/top": [2, 1],
    "cafe\u0301": [5, 6],
}


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES[::-1][:3] + LINES[:5]) + "\r\n\r\n",
        "8 2\n" + " \n".join(LINES),
        "\n\n".join(LINES).replace(" ", "\t"),
        "\n".join([LINES[0], "cat name@example.org 7 7", *LINES]),
    ],
)
def test_glove_file_gives_each_class_its_vector(tmp_path, text):
    (tmp_path / "glove.txt").write_text(text, encoding="utf-8", newline="")
    found = open_class_vectors(tmp_path / "glove.txt", list(EXPECTED))
    np.testing.assert_allclose(found, list(EXPECTED.values()), rtol=1e-6)


def test_mapping_or_array_gives_each_class_its_vector(tmp_path):
    np.testing.assert_allclose(open_class_vectors(TABLE, list(EXPECTED)), list(EXPECTED.values()), rtol=1e-6)
    assert open_class_vectors({7: [1, 2], -3: [3, 4]}, [-3, 7]).tolist() == [[3, 4], [1, 2]]
    assert open_class_vectors(TABLE | {"dining_table": [8, 8]}, ["dining table"]).tolist() == [[8, 8]]
    np.save(tmp_path / "vectors.npy", np.eye(2))
    assert open_class_vectors(tmp_path / "vectors.npy", [0, 1]).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("vectors", "classes", "message"),
    [
        (TABLE, ["cat", "dining zebra"], "no vector for 'zebra', which the class 'dining zebra'"),
        ({3: [1, 1]}, [-3], "no vector for '-3'"),
        ({"a": [1, 2], "b": [1]}, ["a", "b"], "'b'.*not one row of 2"),
        ({"a": [1, np.nan]}, ["a"], "NaN"),
        (np.eye(3), ["a", "b"], "3 rows, but the labels have 2 classes"),
        (np.zeros((1, 3)), ["a"], "all zeros"),
        ("missing.txt", ["a"], "Could not read missing.txt"),
        ("glove.txt", [0, 1], "classes are numbers"),
    ],
)
def test_invalid_class_vectors_are_rejected(vectors, classes, message):
    with pytest.raises(InputError, match=message):
        open_class_vectors(vectors, classes)


@pytest.mark.parametrize("line", ["cat 1", "cat 1 2 3", "cat 1,5 2", "cat 1 nan"])
def test_invalid_glove_line_error_names_the_line(tmp_path, line):
    (tmp_path / "glove.txt").write_text(f"the 1 2\n{line}\n")
    with pytest.raises(InputError, match="line 2"):
        open_class_vectors(tmp_path / "glove.txt", ["cat"])
