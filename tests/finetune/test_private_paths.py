"""A run's directory can be shared without revealing the user's directories."""

import pytest

from undersea.finetune.run_settings import RunSettings


@pytest.mark.slow
def test_run_omits_local_paths_but_restores_them(
    run_cli, data_directory, initial_weights, tmp_path
):
    run = tmp_path / "run"
    options = "--epochs", 1, "--size", 64, "--output", run
    run_cli("train", data_directory, "--from", initial_weights, *options)
    root = str(tmp_path.parent).encode()
    files = [path for path in run.rglob("*") if path.is_file()]
    assert [path.name for path in files if root in path.read_bytes()] == []
    assert RunSettings.load(run / "undersea.json").initial_weights == str(initial_weights)
