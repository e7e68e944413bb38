"""Merge the review of another survey of the same footage."""

from pathlib import Path

from ...errors import InputError
from ...formatting import format_count
from ..results import Results
from ..store import Store, open_store_read_only


def merge_review(store: Store, directory: Path) -> list[str]:
    """Add the changes of the survey in ``directory``, without committing. Return notes."""
    before, known_ids = Results(store), {row.id for row in store.get_changes(False)}
    with open_store_read_only(directory) as other:
        rows = [row for row in other.get_changes() if row.id not in known_ids]
        digests, rates, other_files = (
            other.get_pixel_digests(),
            other.get_frame_rates(),
            other.get_files(),
        )
    if not rows:
        return [f"{directory} has no review that this survey lacks, so nothing was changed."]
    own_digests = store.get_pixel_digests()
    own_contents = {own_digests.get(file.content_key, file.content_key) for file in before.files}
    own_contents |= {file.content_key for file in before.files}
    other_contents = {file.content_key for file in other_files} | {*digests.values()}
    if own_contents.isdisjoint(other_contents):
        raise InputError(
            f"the survey in {directory} has none of the footage of {store.directory}. Add its "
            "footage with `undersea predict` first"
        )
    store.add_changes(rows)
    store.add_pixel_digests(digests)
    store.add_frame_rates(rates)

    layer = Results(store).annotations
    authors = ", ".join(sorted({row.author for row in rows}))
    notes = [f"Merged {format_count(len(rows), 'change')} by {authors} from {directory}."]
    changes = [layer.changes[row.id] for row in rows if row.target is None]
    keys = {item.frame for change in changes for item in change.annotations if item.frame}
    states = [[layer.states[file].get(i) for file, i in layer.find_frames(key)] for key in keys]
    if reopened_count := sum(any(state and state.is_reopened for state in row) for row in states):
        notes.append(
            f"The reviews disagree on {format_count(reopened_count, 'confirmed image')}. "
            "`undersea review` lists them as reopened."
        )
    if absent_count := sum(not row for row in states):
        notes.append(
            f"The review of {format_count(absent_count, 'image')} applies only once their footage "
            "is added to this survey."
        )
    return notes
