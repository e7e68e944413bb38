"""Write the means of groups of deployments, their differences, and a chart of the means."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...fileio.atomic_write import write_text_atomically
from ...fileio.csv_tables import write_spreadsheet
from ..cover.groups import GroupKey, GroupMean, GroupSummary, Measure, compute_difference
from .cover_tables import round_values
from .templates import create_environment

MEASURE_TITLES = {
    Measure.MAXN: "MaxN",
    Measure.CORRECTED_COVER: "corrected cover",
    Measure.UNCHECKED_COVER: "unchecked cover",
}
_MAX_PANELS, _MAX_CHART_GROUPS = 12, 40  # for each measure. The tables are complete.


class _Panel(NamedTuple):
    title: str
    axis_end: float
    means: dict[GroupKey, GroupMean]


def iterate_group_outputs(summary: GroupSummary) -> Iterator[tuple[str, Callable[[Path], None]]]:
    """Yield the name and the writer of each output that applies to this survey."""
    if any(summary.means.values()):
        yield "groups.csv", partial(_write_means, summary)
        yield "groups.svg", partial(_write_chart, summary)
        if summary.list_comparisons():
            yield "group_differences.csv", partial(_write_differences, summary)


def select_main_measures(
    summary: GroupSummary,
) -> dict[Measure, dict[str, dict[GroupKey, GroupMean]]]:
    """Return the means to display: MaxN, corrected cover, and else unchecked cover."""
    checked = {key for means in summary.means[Measure.CORRECTED_COVER].values() for key in means}
    selected = {}
    for measure in MEASURE_TITLES:
        classes = {
            name: means
            for name, means in summary.means[measure].items()
            if any(mean.interval.value for mean in means.values())
        }
        if classes and (measure != Measure.UNCHECKED_COVER or len(checked) < len(summary.groups)):
            selected[measure] = classes
    return selected


def render_chart(summary: GroupSummary) -> str:
    """Return an SVG image with a panel for each of the most abundant classes."""
    sections = {}
    for measure, classes in select_main_measures(summary).items():
        ranked = sorted(
            classes, key=lambda name: -sum(m.interval.value for m in classes[name].values())
        )
        unit = "" if measure == Measure.MAXN else " (%)"
        sections[f"Mean {MEASURE_TITLES[measure]}{unit}"] = [
            _Panel(name, _compute_axis_end(classes[name]), classes[name])
            for name in ranked[:_MAX_PANELS]
        ]
    template = create_environment().get_template("groups.svg")
    return template.render(sections=sections, groups=summary.groups[:_MAX_CHART_GROUPS])


def _compute_axis_end(means: dict[GroupKey, GroupMean]) -> float:
    """Return the smallest round number above every interval."""
    largest = max(mean.interval.high or mean.interval.value for mean in means.values())
    unit = 10 ** math.floor(math.log10(largest))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= largest)


def _write_chart(summary: GroupSummary, path: Path) -> None:
    with write_text_atomically(path) as stream:
        stream.write(render_chart(summary))


def _write_means(summary: GroupSummary, path: Path) -> None:
    header = ["measure", "class", "mean", "low", "high", "standard_error", "deployments"]
    rows = (
        [
            *key,
            measure,
            name,
            *round_values([*mean.interval, mean.standard_error]),
            mean.deployment_count,
        ]
        for key in summary.groups
        for measure, classes in summary.means.items()
        for name, means in classes.items()
        if (mean := means.get(key))
    )
    columns = [f"sheet_{name}" if name.casefold() in header else name for name in summary.columns]
    write_spreadsheet(path, [*columns, *header], rows)


def _write_differences(summary: GroupSummary, path: Path) -> None:
    rows = (
        [
            *first,
            *second,
            measure,
            name,
            *round_values(compute_difference(means[first], means[second])),
        ]
        for first, second in summary.list_comparisons()
        for measure, classes in summary.means.items()
        for name, means in classes.items()
        if first in means and second in means
    )
    columns = [f"{prefix}_{name}" for prefix in ("from", "to") for name in summary.columns]
    write_spreadsheet(path, [*columns, "measure", "class", "difference", "low", "high"], rows)
