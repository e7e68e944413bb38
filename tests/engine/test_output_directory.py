import subprocess
import sys

import pytest

from undersea.engine.output_directory import RunDirectory

LOCK_PROGRAM = "import os, sys; os.lockf(os.open(sys.argv[1], os.O_WRONLY), os.F_TLOCK, 0)"


def is_locked(directory):
    """Return whether another process fails to lock ``directory``."""
    command = [sys.executable, "-c", LOCK_PROGRAM, directory / ".lock"]
    return subprocess.run(command, capture_output=True).returncode != 0


def test_nested_lock_is_held_until_outer_context_exits(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with RunDirectory(tmp_path).lock():
        with RunDirectory(tmp_path / "link").lock():
            assert is_locked(tmp_path)
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


def test_lock_is_released_on_error_and_can_be_acquired_again(tmp_path):
    directory = RunDirectory(tmp_path)
    with pytest.raises(KeyError), directory.lock():
        raise KeyError
    assert not is_locked(tmp_path)
    with directory.lock():
        assert is_locked(tmp_path)
