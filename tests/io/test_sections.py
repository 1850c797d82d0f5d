from copy import copy

import numpy as np
import pytest
from support.storage import flip_bit, generate_codes

import streamhash as sh
from streamhash.io import disk, sections
from streamhash.io.sections import SectionFile, SectionWriter


@pytest.mark.parametrize("finishes", [False, True])
@pytest.mark.parametrize(
    ("kept_count", "discarded_count"), [(0, 5), (5, 300_000), (280_000, 5), (280_000, 600_000)]
)
def test_a_copy_of_a_writer_resumes_from_its_own_state(tmp_path, kept_count, discarded_count, finishes):
    rows = generate_codes(600_000)
    expected = SectionWriter(tmp_path / "expected")
    expected.append("rows", rows)
    expected.finish({}, sync=False)
    original = SectionWriter(tmp_path / "resumed")
    original.append("rows", rows[:kept_count])

    resumed = copy(original)
    original.append("rows", ~rows[:discarded_count])
    original.append("other", rows[0])
    if finishes:
        original.finish({}, sync=False)
    resumed.append("rows", rows[kept_count:])
    resumed.finish({}, sync=False)

    assert resumed.path.read_bytes() == expected.path.read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_reset_verification_finds_corruption_after_the_first_read(tmp_path, version):
    writer = SectionWriter(tmp_path / "file", version)
    writer.append("rows", generate_codes(20_000))
    file = writer.finish({}, sync=False)
    file.read_array("rows")

    flip_bit(file.path, file.get_offset("rows") + 8 * 15_000)

    view = file.reset_verification()
    view.take_rows("rows", np.array([0, 5000]))
    with pytest.raises(sh.DamageError, match="fails its checksum"):
        view.take_rows("rows", np.array([15_000]))


def test_a_newer_container_is_refused_as_newer(tmp_path, monkeypatch):
    monkeypatch.setitem(sections._CHECKSUM_SHIFTS, 3, 12)
    file = SectionWriter(tmp_path / "file", version=3).finish({}, sync=False)
    with pytest.raises(sh.InputError, match=r"version 3.*Upgrade"):
        file.verify_all_pages()


def test_a_row_beyond_four_gibibytes_is_verified(tmp_path, monkeypatch):
    """The zeros before it are neither hashed nor written, so the file is sparse."""
    zeros = np.zeros((1 << 14, 1024), np.uint8)
    last_row = generate_codes(1, code_size=1024)
    writer = SectionWriter(tmp_path / "large")
    writer.append("rows", zeros)
    with monkeypatch.context() as patches:
        patches.setattr(disk, "write_file", lambda *_: None)
        patches.setattr(sections, "_hash_pages", lambda data, shift: bytes(8 * len(data) >> shift))
        for _ in range(256):
            writer.append("rows", zeros)
    writer.append("rows", last_row)
    file = writer.finish({}, sync=False)
    row_indices = np.array([257 * len(zeros)], np.uint32)

    np.testing.assert_array_equal(file.take_rows("rows", row_indices), last_row)
    flip_bit(file.path, file.get_offset("rows") + 1024 * int(row_indices[0]))
    with pytest.raises(sh.DamageError):
        SectionFile(file.path).take_rows("rows", row_indices)
