"""Calibration: the measured miss rate of each termination factor, and its form in the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamhash.search.ivf import SampleDistribution
from streamhash.store.snapshot import Snapshot

# Identifies the termination rule and its constants. Curves of another version are ignored and measured again.
ALGORITHM_VERSION = 4
_TAIL_EXPONENT = 0.55  # beyond a curve, the factor grows as miss_rate ** -this


class MissRateCurve(NamedTuple):
    """The fraction of the k nearest rows that are in unvisited leaves, for ascending factors."""

    k: int
    factors: list[float]
    miss_rates: list[float]

    def find_factor(self, max_miss_rate: float) -> float:
        """Return the lowest factor whose miss rate is at most `max_miss_rate`."""
        # Reversed, and made strictly increasing for the interpolation.
        miss_rates = np.maximum.accumulate(self.miss_rates[::-1]) + 1e-9 * np.arange(1, len(self.factors) + 1)
        if max_miss_rate < miss_rates[0]:
            return self.factors[-1] * float(miss_rates[0] / max_miss_rate) ** _TAIL_EXPONENT
        log_factors = np.log(self.factors[::-1])
        return float(np.exp(np.interp(np.log(max_miss_rate), np.log(miss_rates), log_factors)))


def interpolate_factor(curves: Sequence[MissRateCurve], k: int, max_miss_rate: float) -> float:
    """Return the factor for `k`, from curves in ascending order of k."""
    factors = [curve.find_factor(max_miss_rate) for curve in curves]
    if k > curves[-1].k:
        return max(factors)
    return float(np.interp(np.log(k), np.log([curve.k for curve in curves]), factors))


@dataclass(frozen=True)
class Calibration:
    row_count: int  # of the snapshot that was measured
    rows_added: int  # and the number that had ever been added to it
    segment_count: int
    curves: list[MissRateCurve]
    sample_name: str | None = None  # of the file of sample queries, if there was one
    sample: SampleDistribution | None = None
    sample_curves: list[MissRateCurve] | None = None

    def compute_churn(self, snapshot: Snapshot) -> float:
        """Return the rows added or deleted since the measurement, whichever is more, per row."""
        added_count = snapshot.rows_added - self.rows_added
        deleted_count = added_count + self.row_count - len(snapshot)
        return max(added_count, deleted_count) / max(1, min(len(snapshot), self.row_count))


def _encode_curves(curves: Sequence[MissRateCurve]) -> list[dict[str, object]]:
    return [{"k": curve.k, "factors": curve.factors, "miss_rates": curve.miss_rates} for curve in curves]


def _decode_curves(records: Sequence[dict[str, Any]]) -> list[MissRateCurve]:
    return [MissRateCurve(record["k"], record["factors"], record["miss_rates"]) for record in records]


def encode_calibration(calibration: Calibration) -> dict[str, object]:
    record: dict[str, object] = {
        "algorithm": ALGORITHM_VERSION,
        "rows": calibration.row_count,
        "rows_added": calibration.rows_added,
        "segments": calibration.segment_count,
        "curves": _encode_curves(calibration.curves),
    }
    if calibration.sample is not None and calibration.sample_curves is not None:
        record["sample"] = {
            "file": calibration.sample_name,
            "mean": [float(f"{value:.6g}") for value in calibration.sample.mean],
            "squared_radius": calibration.sample.squared_radius,
            "curves": _encode_curves(calibration.sample_curves),
        }
    return record


def decode_calibration(record: dict[str, Any]) -> Calibration | None:
    """Return None for an index without a calibration of the current algorithm."""
    if record.get("algorithm") != ALGORITHM_VERSION:
        return None
    common_fields = record["rows"], record["rows_added"], record["segments"], _decode_curves(record["curves"])
    if (sample := record.get("sample")) is None:
        return Calibration(*common_fields)
    distribution = SampleDistribution(np.array(sample["mean"], np.float32), sample["squared_radius"])
    return Calibration(*common_fields, sample["file"], distribution, _decode_curves(sample["curves"]))
