import numpy as np
import pytest
import zarr

import streamhash as sh
from streamhash.readers.codes import open_codes


@pytest.mark.parametrize("bit_count", [1, 10, 64, 4096])
def test_every_form_of_the_same_bits_gives_the_same_codes(bit_count):
    bits = np.random.default_rng(bit_count).random((9, bit_count)) < 0.5
    codes = np.packbits(bits, axis=1)
    padded = ~np.packbits(~bits, axis=1)
    offset = (codes.astype(int) - 128).astype(np.int8)
    for form in (
        codes,
        padded,
        offset,
        codes.tolist(),
        np.asfortranarray(codes),
        bits,
        np.where(bits, 1.0, -1.0),
    ):
        opened = open_codes(form, bit_count)
        assert opened.dtype == np.uint8 and opened.flags.c_contiguous and np.array_equal(opened, codes)
    assert np.array_equal(
        open_codes(np.packbits(bits, axis=1, bitorder="little"), bit_count, "little"), codes
    )
    assert np.array_equal(open_codes(np.where(bits, 1, -1).astype(np.int8)), codes)
    assert np.array_equal(open_codes(codes[4], bit_count), codes[4:5])
    assert np.array_equal(padded, ~np.packbits(~bits, axis=1))


def test_codes_of_several_blocks_are_packed_and_read_only(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (200_000, 2), np.uint8)
    np.save(tmp_path / "a.npy", codes)
    zarr.create_array(tmp_path / "a.zarr", data=codes, chunks=(70_000, 2))
    for path in (tmp_path / "a.npy", tmp_path / "a.zarr"):
        for bits, mask in ((16, 255), (12, 240)):
            opened = open_codes(path, bits)
            assert not opened.flags.writeable and np.array_equal(opened, codes & np.uint8([255, mask]))


@pytest.mark.parametrize(
    ("codes", "options", "message"),
    [
        (np.zeros((2, 7), np.uint8), {"bits": 64}, "7 bytes per row, but codes of 64 bits have 8"),
        (np.zeros((2, 513), np.uint8), {}, "limit is 4,096"),
        (np.full((2, 8), 0.5), {}, "row 0: float64 0.5"),
        ([[1, 2], [3, 256]], {}, "row 1: int64 256"),
        ([[1]], {"bit_order": "middle"}, "bit_order"),
        ([[1]], {"bits": 0}, "bits must be"),
    ],
)
def test_invalid_codes_are_rejected(codes, options, message):
    with pytest.raises(sh.InputError, match=message):
        open_codes(codes, **options)
