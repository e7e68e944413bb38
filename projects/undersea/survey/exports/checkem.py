"""Write MaxN in the generic format of CheckEM, which checks annotations for GlobalArchive."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ...fileio.csv_tables import is_missing_value, split_heading, write_spreadsheet
from ...fileio.paths import make_portable_path
from ...labels.class_names import DIVER_AND_ROBOT_CLASSES, normalize_class_name
from ..deployments import Deployment
from ..results import Results
from ..statistics import Timeline
from ..taxonomy import UNKNOWN, Taxon, load_species_list

_COUNT_HEADER = "sample", "family", "genus", "species", "count"
_CAMPAIGN_HEADINGS = "campaign", "campaignid"
_DEFAULT_CAMPAIGN = "survey"


class CheckemExport:
    """The tables for CheckEM.

    Its app loads only ``<campaign>_Count.csv``, and keeps only the samples that are in
    ``<campaign>_Metadata.csv``. Its R functions read every such file of a directory.
    """

    def __init__(self, results: Results, timelines: Sequence[Timeline]) -> None:
        self._results, self._timelines = results, timelines
        self._species_list = load_species_list(results.store)
        self._labels_by_taxon: dict[Taxon, list[int]] = defaultdict(list)
        for label, name in results.counted_classes.items():
            if (key := normalize_class_name(name)) not in DIVER_AND_ROBOT_CLASSES:
                fallback = Taxon(UNKNOWN) if key == "fish" else Taxon(UNKNOWN, species=name)
                self._labels_by_taxon[self._species_list.find_taxon(name) or fallback].append(label)

    def iterate_tables(self) -> Iterator[tuple[str, Callable[[Path], object]]]:
        """Yield the name and the writer of each table."""
        yield "checkem_count.csv", partial(self._write_counts, self._timelines)
        by_campaign = defaultdict(list)
        for timeline in self._timelines:
            by_campaign[_get_campaign(self._results, timeline.deployment)].append(timeline)
        columns = [
            name
            for name in self._results.sheet["columns"]
            if _make_key(name) not in ("sample", *_CAMPAIGN_HEADINGS)
        ]
        for campaign, members in by_campaign.items():
            yield f"checkem/{campaign}_Count.csv", partial(self._write_counts, members)
            if columns:
                yield f"checkem/{campaign}_Metadata.csv", partial(_write_metadata, members, columns)

    def find_unclassified_names(self) -> list[str]:
        """Return the classes that were seen but have no family."""
        # Without a species list or a sheet of videos, the survey is not meant for CheckEM.
        deployments = (item for item in self._results.deployments if item.values is not None)
        if not (self._species_list.entries or any(item.videos for item in deployments)):
            return []
        return [
            self._results.classes[label]
            for taxon, labels in self._labels_by_taxon.items()
            if taxon.family == UNKNOWN
            for label in labels
            if any(timeline.counts[:, label].any() for timeline in self._timelines)
        ]

    def _write_counts(self, timelines: Sequence[Timeline], path: Path) -> None:
        # Two names of one taxon are added in each frame. CheckEM would add their separate maxima.
        rows = (
            [timeline.name, *taxon, int(timeline.counts[:, labels].sum(1).max())]
            for timeline in timelines
            for taxon, labels in self._labels_by_taxon.items()
        )
        write_spreadsheet(path, _COUNT_HEADER, rows)


def _get_campaign(results: Results, deployment: Deployment) -> str:
    """Return the value of a column ``campaignid``, or else the name of the sheet."""
    name = re.sub("(?i)_?metadata$", "", results.sheet.get("name", "")) or _DEFAULT_CAMPAIGN
    for heading, value in (deployment.values or {}).items():
        if _make_key(heading) in _CAMPAIGN_HEADINGS and not is_missing_value(value):
            name = value
    return make_portable_path(name.replace("/", "-")[:50].lstrip("."))


def _write_metadata(timelines: Sequence[Timeline], columns: Sequence[str], path: Path) -> None:
    rows = (
        [timeline.name, *map(timeline.deployment.values.get, columns)]
        for timeline in timelines
        if timeline.deployment.values is not None
    )
    write_spreadsheet(path, ["sample", *columns], rows)


def _make_key(heading: str) -> str:
    return "".join(split_heading(heading))
