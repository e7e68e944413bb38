#!/usr/bin/env python
"""Rewrite the measured columns of the tables of configs in the projects' READMEs."""

import argparse
from pathlib import Path

from undersea import load_config
from undersea.analysis.flops import build_uninitialized_model, count_cost
from undersea.analysis.scores import format_score, read_experiments
from undersea.errors import InputError, exit_on_user_error

READMES = sorted(Path(__file__).resolve().parents[1].glob("projects/*/README.md"))
_METRICS_BY_HEADER = {
    "Our mask AP": ["segm/AP"],
    "Our box / mask AP": ["bbox/AP", "segm/AP"],
    "Our mIoU": ["sem_seg/mIoU"],
}


def measure_config(name: str, runs_directory: Path | None) -> dict[str, str]:
    """Return the measured cells of a config's row, by header. Scores need a run of the config."""
    cost = count_cost(build_uninitialized_model(load_config(name)))
    cells = {
        "Parameters (M)": f"{cost.parameters.total() / 1e6:.1f}",
        "Input": "×".join(map(str, cost.size)),
        "GFLOPs": f"{cost.flops.total() / 1e9:.0f}",
    }
    if runs_directory and (directory := runs_directory / name).exists():
        experiment, *others = read_experiments([directory])
        if others:
            raise InputError(f"the runs in {directory} differ in more than their seeds")
        for header, metrics in _METRICS_BY_HEADER.items():
            scores = (format_score(experiment.runs, metric) for metric in metrics)
            cells[header] = " / ".join(filter(None, scores))
    return cells


def update_tables(markdown: str, runs_directory: Path | None = None) -> str:
    """Update the rows of each table whose first header is "Config"."""
    lines, headers = markdown.splitlines(), [""]
    for index, line in enumerate(lines):
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells[:1] in ([], ["Config"]):
            headers = cells or [""]
        elif headers[0] == "Config" and cells[0].startswith("`"):
            measured = measure_config(cells[0].strip("`"), runs_directory)
            cells = [measured.get(*pair) for pair in zip(headers, cells, strict=True)]
            lines[index] = "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=Path, metavar="DIR", help="read scores from DIR/CONFIG, or runs below it"
    )
    args = parser.parse_args()
    with exit_on_user_error():
        for path in READMES:
            path.write_text(update_tables(path.read_text("utf-8"), args.runs), "utf-8")
            print(f"Wrote {path}")
