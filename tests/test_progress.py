"""Progress bars on a terminal and in a log."""

import io

import pytest

from undersea.progress import ProgressBar


class Terminal(io.StringIO):
    def isatty(self):
        return True


def run_bar(stream, total):
    with ProgressBar(total=total, file=stream, mininterval=0, miniters=1) as bar:
        for _ in range(200):
            bar.update()
    return [line for line in stream.getvalue().splitlines() if line]


def test_bar_logs_line_per_quarter():
    percentages = [line.partition("%")[0].strip() for line in run_bar(io.StringIO(), 200)]
    assert percentages == ["0", "25", "50", "75", "100"]


@pytest.mark.parametrize("total", [None, 0, 20])
def test_bar_logs_no_extra_lines_if_total_is_wrong_or_unknown(total):
    lines = run_bar(io.StringIO(), total)
    assert len(lines) <= 5
    assert lines[-1].startswith("200it")


def test_bar_writes_all_updates_to_terminal():
    assert len(run_bar(Terminal(), 200)) > 200
