"""Ridge regression from sums over blocks of rows, and its leave-one-out form for model selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg
from scipy.sparse import csr_array

# The rounding error of float32 products, relative to the mean diagonal of a Gram matrix.
_RELATIVE_ERROR = 2e-5


@dataclass
class GramSums:
    """The sufficient statistics of ridge regression. For precision, features should be roughly centered."""

    row_count: int
    gram: np.ndarray  # X'X (feature_count, feature_count)
    cross_product: np.ndarray  # X'Y (feature_count, target_count)
    feature_sum: np.ndarray
    target_sum: np.ndarray

    @classmethod
    def from_rows(cls, features: np.ndarray, target_groups: Sequence[np.ndarray | csr_array]) -> Self:
        """The columns of Y are those of `target_groups`, each of which is dense or sparse."""
        return cls(
            row_count=len(features),
            gram=features.T @ features,
            cross_product=np.vstack([group.T @ features for group in target_groups]).T.astype(np.float64),
            feature_sum=(np.ones(len(features), np.float32) @ features).astype(np.float64),
            target_sum=np.concatenate([group.sum(axis=0, dtype=np.float64) for group in target_groups]),
        )

    def __iadd__(self, other: Self) -> Self:
        self.row_count += other.row_count
        self.gram += other.gram
        self.cross_product += other.cross_product
        self.feature_sum += other.feature_sum
        self.target_sum += other.target_sum
        return self

    def solve_ridge(self, ridge: float, penalty: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the P and b that minimize |Y - X P - b|^2 + ridge tr(P' penalty P). None is the identity."""
        mean = self.feature_sum / self.row_count
        system = np.outer(self.feature_sum, -mean)
        system += self.gram
        min_ridge = _RELATIVE_ERROR * np.trace(self.gram) / len(mean) + 1e-12
        if penalty is None:
            system.flat[:: len(mean) + 1] += max(ridge, min_ridge)
        else:
            system += np.float32(ridge) * penalty
            system.flat[:: len(mean) + 1] += min_ridge + _RELATIVE_ERROR * ridge * np.trace(penalty) / len(
                mean
            )
        centered_cross_product = self.cross_product - np.outer(mean, self.target_sum)
        weights = linalg.lu_solve(linalg.lu_factor(system.T, overwrite_a=True), centered_cross_product)
        return weights, self.target_sum / self.row_count - mean @ weights


def predict_leave_one_out(kernel_matrix: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray | None:
    """Predict each row by kernel ridge regression on the others. None if the system is not positive definite.

    With H the inverse of kernel_matrix + ridge I, the residual of the held-out row i is (H Y)_i / H_ii.
    """
    system = kernel_matrix + np.float32(1)  # a constant feature acts as the intercept
    system.flat[:: len(system) + 1] += ridge
    factor, error_code = linalg.lapack.spotrf(system.T, lower=True, overwrite_a=True)
    if error_code:
        return None
    inverse_factor = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)[0]
    inverse_diagonal = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
    return targets - inverse_factor.T @ (inverse_factor @ targets) / inverse_diagonal[:, None]
