import numpy as np
import pandas as pd
import pytest

import streamhash as sh
from streamhash.readers.codes import open_code_source, open_codes

HASHES = np.array([0x0123456789012345, 2**64 - 1, 5, 2**63 + 1], np.uint64)
CODES = HASHES.astype(">u8").view(np.uint8).reshape(4, 8)
SPELLINGS = {
    "unsigned": HASHES,
    "signed": HASHES.view(np.int64),
    "hexadecimal": [f"{value:016x}" for value in HASHES.tolist()],
    "unpadded": [hex(value) for value in HASHES.tolist()],
    "binary": [f"{value:064b}" for value in HASHES.tolist()],
}


@pytest.mark.parametrize("bits", [None, 64])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_hash_column_gives_big_endian_bytes(tmp_path, spelling, bits):
    frame = pd.DataFrame({"id": list("abcd"), "phash": SPELLINGS[spelling], "width": 640})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    frame["phash"].to_csv(tmp_path / "a.txt", index=False, header=False)
    np.save(tmp_path / "a.npy", np.array(SPELLINGS[spelling]))
    for codes in (frame, frame["phash"], *tmp_path.iterdir()):
        assert np.array_equal(open_codes(codes, bits), CODES), codes
    assert open_code_source(tmp_path / "a.csv").ids[:].tolist() == list("abcd")


def test_python_hashes_and_machine_words_are_codes():
    for codes in (HASHES.tolist(), SPELLINGS["hexadecimal"], list(map(bytes, CODES)), HASHES[:, None]):
        assert np.array_equal(open_codes(codes, 64), CODES)
    assert np.array_equal(open_codes(HASHES.reshape(2, 2)), CODES.reshape(2, 16))
    assert np.array_equal(open_codes(5, 64), CODES[2:3])


def test_csv_of_bytes_is_codes(tmp_path):
    np.savetxt(tmp_path / "a.csv", CODES, "%d", ",")
    assert np.array_equal(open_codes(tmp_path / "a.csv"), CODES)


def test_zero_among_signs_is_an_unset_bit():
    assert open_codes(np.array([[1.0, -1, 0, 1, -1, -1, -1, 1]])).tolist() == [[0b10010001]]


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (pd.DataFrame({"hash": ["00ff00ff00ff00ff", "xyz"]}), "row 1: 'xyz' is not a code"),
        (pd.DataFrame({"hash": [1e19, 2e18]}), "floating point loses bits"),
        (pd.DataFrame({"phash": HASHES, "dhash": HASHES}), "several candidates"),
        (np.eye(8), "bits or bytes"),
    ],
)
def test_invalid_hashes_are_rejected(codes, message):
    with pytest.raises(sh.InputError, match=message):
        open_codes(codes)
