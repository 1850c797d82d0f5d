import numpy as np
import pytest
from support.training import generate_clusters, unpack_codes

import streamhash as sh

VECTORS, _ = generate_clusters(500)


@pytest.fixture(scope="module")
def model():
    return sh.fit_ksph(VECTORS, 20)


@pytest.mark.parametrize("codes_only", [False, True])
def test_explain_bits_lists_live_rows_by_activation(model, tmp_path, codes_only):
    ids = np.array([f"item-{row}" for row in range(len(VECTORS))])
    index = sh.build(tmp_path / "index", VECTORS[:400], ids[:400], model=model, codes_only=codes_only)
    with index.writer() as writer:
        writer.add(VECTORS[400:], ids=ids[400:])
        writer.delete(ids[::3])
    is_set = unpack_codes(model.encode(VECTORS), model.bits).astype(bool)
    activations = model.compute_code_activations(is_set) if codes_only else model.coefficients(VECTORS)
    is_set[::3] = False

    for bits, k in ((None, 5), (7, 10**6)):
        for items in sh.explain_bits(index, bits, k):
            row_indices = [int(item_id.removeprefix("item-")) for item_id in items.ids]
            expected = np.sort(activations[is_set[:, items.bit], items.bit])[::-1]
            assert items.count == len(expected)
            assert is_set[row_indices, items.bit].all()
            np.testing.assert_allclose(items.activations, expected[:k], atol=2e-3)
            np.testing.assert_allclose(items.activations, activations[row_indices, items.bit], atol=2e-3)


def test_explain_bits_accepts_histograms_with_zeros(tmp_path):
    histograms = np.maximum(VECTORS, 0)
    index = sh.build(tmp_path / "index", histograms, model=sh.fit_ksph(histograms, 8, kernel="chi2"))
    assert [len(items.ids) for items in sh.explain_bits(index)] == [10] * 8


def test_explain_bits_of_an_empty_index_counts_zero(model, tmp_path):
    assert [items.count for items in sh.explain_bits(sh.create(tmp_path / "index", model))] == [0] * 20


def test_explain_bits_rejects_other_methods_and_unknown_bits(model, tmp_path):
    with pytest.raises(sh.InputError, match="ksph"):
        sh.explain_bits(sh.build(tmp_path / "itq", VECTORS))
    with pytest.raises(sh.InputError, match="0 to 19"):
        sh.explain_bits(sh.create(tmp_path / "ksph", model), 20)
