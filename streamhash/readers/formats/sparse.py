"""SciPy sparse matrices, densified one block at a time."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from xxhash import xxh3_64_hexdigest

from streamhash.core.source import RowArray
from streamhash.readers.location import Location


@dataclass
class SparseArray:
    """The three arrays of a CSR matrix, which may remain in their file."""

    shape: tuple[int, ...]
    data: RowArray
    indices: RowArray
    offsets: RowArray

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.sparray) -> SparseArray:
        if matrix.format == "csc":
            matrix.check_format()  # the conversion would write out of bounds for a corrupt index
        csr = scipy.sparse.csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
        return cls(csr.shape, csr.data, csr.indices, csr.indptr)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        offsets = self.offsets[start : stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        arrays = (self.data[entries], self.indices[entries], offsets - offsets[0])
        block = scipy.sparse.csr_array(arrays, shape=(stop - start, self.shape[1]), copy=True)
        block.check_format()
        return block.toarray()

    def get_change_token(self) -> object:
        return [xxh3_64_hexdigest(array[:].tobytes()) for array in (self.data, self.indices, self.offsets)]


def open_sparse_npz(path: str, arrays: dict[str, RowArray]) -> SparseArray:
    """Open the output of `scipy.sparse.save_npz`. Only CSR can be read by rows; other formats are loaded."""
    with np.load(path) as archive:
        sparse_format, shape = archive["format"].astype(str).item(), tuple(archive["shape"].tolist())
    if sparse_format == "csr":
        return SparseArray(shape, arrays["data"], arrays["indices"], arrays["indptr"])
    return SparseArray.from_scipy(scipy.sparse.load_npz(path))


def open_matrix_market(location: Location) -> dict[str, RowArray]:
    from scipy.io import mmread

    matrix = mmread(location.path, spmatrix=False)
    return {"": matrix if isinstance(matrix, np.ndarray) else SparseArray.from_scipy(matrix)}
