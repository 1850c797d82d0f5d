"""The result of `evaluate`: JSON values that can be read as attributes, printed and plotted."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING, Any

from streamhash.evaluation.plots import create_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RANKING_TITLES = {"search": "index.search", "codes": "codes alone", "hamming": "plain Hamming"}


class Record(dict[str, Any]):
    """A dictionary of JSON values whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no field {name!r}. The fields are {', '.join(self)}.") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Scores(Record):
    """The scores of one ranking: means over the queries, and over every order of tied rows."""

    map: float  # over the entire ranking
    map_at: dict[int, float]  # of the first N rows, by N
    precision_at: dict[int, float]
    curve: dict[str, list[float]]  # "precision" and "recall" at each "depth"


class Report(Record):
    """The quality of an index on a set of queries. A field that could not be measured is None."""

    rows: int
    queries: int
    bits: int
    k: int
    recall: float | None  # the fraction of the exact k nearest neighbors that `index.search` returned
    code_recall: float | None  # the same with `rescore=False`
    search: Scores | None  # of the order of `index.search`
    codes: Scores | None  # of its order with `rescore=False`
    hamming: Scores | None  # of the order of `index.search_codes`
    map: float | None  # `search.map`
    unmatched_queries: int | None  # those with no relevant row, which the scores exclude
    bit_balance: list[float]  # the fraction of rows that set each bit
    distinct_codes: int | None
    views: dict[str, Report]  # if the queries were a mapping, a report per view
    warnings: list[str]

    def _iter_reports(self) -> Iterator[tuple[str, Report]]:
        if len(self.views) != 1:
            yield "all views" if self.views else "queries", self
        yield from self.views.items()

    def _list_scores(self) -> list[tuple[str, Scores]]:
        return [(title, self[name]) for name, title in RANKING_TITLES.items() if self[name]]

    def __repr__(self) -> str:
        lines = [f"{self.queries:,} queries against {self.rows:,} rows"]
        if self.bit_balance:
            lines[0] += f" of {self.bits} bits"
            lines.append(
                f"{self.distinct_codes:,} distinct codes; bits are set in "
                f"{min(self.bit_balance):.0%} to {max(self.bit_balance):.0%} of rows"
            )
        for name, report in self._iter_reports():
            if report.recall is None:
                lines.append(f"{name}: recall needs features as queries, and vectors in the index")
            else:
                suffix = "" if report.code_recall is None else f" ({report.code_recall:.3f} by codes alone)"
                lines.append(f"{name}: recall@{self.k} {report.recall:.3f}{suffix}")
            for title, scores in report._list_scores():
                values = [f"mAP {scores.map:.3f}", f"mAP@{self.k} {scores.map_at[self.k]:.3f}"]
                values += [f"P@{depth} {value:.3f}" for depth, value in scores.precision_at.items()]
                lines.append(f"  {title:<15}" + "  ".join(values))
        if self.unmatched_queries:
            lines.append(f"{self.unmatched_queries:,} queries have no relevant row, and mAP excludes them")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Return a Matplotlib figure of the curves and the bit balance, and save it if `path` is given."""
        curves = [
            (f"{name}, {title}" if self.views else title, scores.curve)
            for name, report in self._iter_reports()
            for title, scores in report._list_scores()
        ]
        figure = create_figure(3 if curves else 1)
        *curve_axes, balance_axes = figure.axes
        for axes, x_field in zip(curve_axes, ("recall", "depth"), strict=False):
            for (title, curve), line_style in zip(curves, cycle(("-", "--", ":"))):  # curves may coincide
                axes.plot(curve[x_field], curve["precision"], line_style, label=title)
            axes.set(ylabel="precision", ylim=(0, 1.02))
            axes.grid(alpha=0.3)
        if curves:
            curve_axes[0].set(title="Precision and recall", xlabel="recall", xlim=(0, 1))
            curve_axes[1].set(title="Top-N precision", xlabel="rows returned", xscale="log")
            for text in curve_axes[0].legend(fontsize="small").get_texts():
                text.set_parse_math(False)  # view names come from the user
        balance_axes.stairs(self.bit_balance, fill=True)
        balance_axes.set(
            title="Bit balance", xlabel="bit", ylabel="fraction of rows that set it", ylim=(0, 1)
        )
        if path is not None:
            save_figure(figure, path)
        return figure
