"""Compare groups of deployments, such as sites and years. Each deployment is one replicate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...fileio.csv_tables import is_missing_value, split_heading
from ...formatting import format_names
from ..results import Results
from ..statistics import MaxN, Timeline
from .sampling import compute_t_quantile
from .summary import Cover, Interval

_MAX_COMPARISONS = 5000  # pairs of groups
_DEFAULT_COLUMNS = "site", "year"

GroupKey = tuple[str, ...]  # the value of each grouping column


class Measure(StrEnum):
    MAXN = "maxn"
    CORRECTED_COVER = "corrected_cover"
    CORRECTED_SEABED_COVER = "corrected_seabed_cover"
    UNCHECKED_COVER = "unchecked_cover"
    UNCHECKED_SEABED_COVER = "unchecked_seabed_cover"


class GroupMean(NamedTuple):
    """The mean over a group's deployments. One deployment gives no ``standard_error``."""

    interval: Interval
    standard_error: float | None
    deployment_count: int


class GroupSummary:
    """The means of each measure and class in each group.

    Attributes:
        columns: of the sheet, that define the groups. Without any, the summary is empty.
        keys: the group of each deployment that has a value in all ``columns``.
        means: by measure, class and group.
    """

    def __init__(
        self,
        results: Results,
        timelines: Sequence[Timeline],
        maxima: Iterable[MaxN],
        covers: Iterable[Cover],
    ) -> None:
        self.columns = resolve_group_columns(results)
        self.keys: dict[Timeline, GroupKey] = {}
        spellings: dict[tuple[str, str], str] = {}
        for timeline in timelines if self.columns else ():
            values = timeline.deployment.values or {}
            cells = [(column, values.get(column, "")) for column in self.columns]
            if not any(is_missing_value(text) for _, text in cells):
                self.keys[timeline] = tuple(
                    spellings.setdefault((column, text.casefold()), text) for column, text in cells
                )
        self.groups = list(dict.fromkeys(self.keys.values()))
        self.ungrouped_names = [item.name for item in timelines if item not in self.keys]

        samples = defaultdict[tuple[Measure, str, GroupKey], list[Interval]](list)
        for timeline, measure, name, value in _iterate_values(results, maxima, covers):
            if value is not None and timeline in self.keys:
                samples[measure, name, self.keys[timeline]].append(value)
        self.means: dict[Measure, dict[str, dict[GroupKey, GroupMean]]] = {
            item: {} for item in Measure
        }
        for (measure, name, key), intervals in samples.items():
            limit = math.inf if measure == Measure.MAXN else 100
            self.means[measure].setdefault(name, {})[key] = compute_group_mean(intervals, limit)

    def generate_notes(self) -> Iterator[str]:
        columns = " or ".join(self.columns)
        if self.keys and self.ungrouped_names:
            yield f"No group has {format_names(self.ungrouped_names)}: the sheet has no {columns}."
        if self._count_comparisons() > _MAX_COMPARISONS:
            yield f"Differences are omitted for more than {_MAX_COMPARISONS:,} pairs of groups."

    def list_comparisons(self) -> list[tuple[GroupKey, GroupKey]]:
        """Return the pairs of groups that differ in exactly one column."""
        if self._count_comparisons() > _MAX_COMPARISONS:
            return []
        return [pair for keys in self._list_strata() for pair in combinations(keys, 2)]

    def _count_comparisons(self) -> int:
        return sum(math.comb(len(keys), 2) for keys in self._list_strata())

    def _list_strata(self) -> list[list[GroupKey]]:
        strata = defaultdict(list)
        for index, key in product(range(len(self.columns)), self.groups):
            strata[index, key[:index], key[index + 1 :]].append(key)
        return list(strata.values())


def resolve_group_columns(results: Results, group_by: Sequence[str] = ()) -> list[str]:
    """Return the sheet's headings for ``group_by``, or for the survey's, or for site and year."""
    headings = {_to_key(heading): heading for heading in results.sheet["columns"]}
    if not (requested := group_by or results.settings.group_by):
        return [headings[key] for key in _DEFAULT_COLUMNS if key in headings and "site" in headings]
    for name in requested:
        if _to_key(name) not in headings:
            available = ", ".join(headings.values())
            raise InputError(
                f"cannot group by {name}, because "
                + (
                    f"the sheet has only the columns {available}"
                    if available
                    else "no sheet has it"
                )
                + ". Change --group-by, or run `undersea predict` with --deployments SHEET"
            )
        for item in results.deployments:
            if any(headings[_to_key(name)] in values for values in item.file_values.values()):
                raise InputError(
                    f"cannot group by {name}, which differs between the photos of {item.name}. "
                    "Give them separate deployments in the sheet"
                )
    return list(dict.fromkeys(headings[_to_key(name)] for name in requested))


def compute_group_mean(values: Sequence[Interval], upper_limit: float) -> GroupMean:
    """Return the mean of replicates, with a t interval that is no narrower than their own error."""
    if (count := len(values)) == 1:
        return GroupMean(values[0], None, 1)
    means = np.array([item.value for item in values])
    mean, error = float(means.mean()), float(means.std(ddof=1) / count**0.5)
    margins = [
        (item.value - item.low, item.high - item.value)
        for item in values
        if item.low is not None and item.high is not None
    ]
    own_margins = np.linalg.norm(np.reshape(margins, (-1, 2)), axis=0) / count
    lower, upper = np.maximum(own_margins, compute_t_quantile(count - 1) * error).tolist()
    if not (np.ptp(means) or margins):  # equal values say nothing about the error
        return GroupMean(Interval(mean), 0.0, count)
    error = max(error, float(own_margins.mean()) / compute_t_quantile(math.inf))
    return GroupMean(
        Interval(mean, max(mean - lower, 0), min(mean + upper, upper_limit)), error, count
    )


def compute_difference(first: GroupMean, second: GroupMean) -> Interval:
    """Return ``second`` minus ``first``, with Welch's interval if both have replicates."""
    difference = second.interval.value - first.interval.value
    errors = first.standard_error, second.standard_error
    if errors[0] is None or errors[1] is None or not any(errors):
        return Interval(difference)
    a, b = errors[0] ** 2, errors[1] ** 2
    degrees = (a + b) ** 2 / (
        a**2 / (first.deployment_count - 1) + b**2 / (second.deployment_count - 1)
    )
    margin = compute_t_quantile(round(degrees, 2)) * math.sqrt(a + b)
    return Interval(difference, difference - margin, difference + margin)


def _iterate_values(
    results: Results, maxima: Iterable[MaxN], covers: Iterable[Cover]
) -> Iterator[tuple[Timeline, Measure, str, Interval | None]]:
    for maxn in maxima:
        yield maxn.timeline, Measure.MAXN, results.classes[maxn.label], Interval(maxn.value)
    for cover in covers:
        yield cover.timeline, Measure.CORRECTED_COVER, cover.name, cover.corrected
        yield cover.timeline, Measure.CORRECTED_SEABED_COVER, cover.name, cover.corrected_seabed
        for measure, estimate in (
            (Measure.UNCHECKED_COVER, cover.image_cover),
            (Measure.UNCHECKED_SEABED_COVER, cover.seabed_cover),
        ):
            if estimate and estimate.mean is not None:
                yield cover.timeline, measure, cover.name, Interval(estimate.mean)


def _to_key(heading: str) -> str:
    return "".join(split_heading(heading))
