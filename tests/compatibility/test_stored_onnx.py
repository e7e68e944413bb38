"""An ONNX file that commit 0f5b97a exported. This module must not import torch."""

from release_fixtures import assert_model_reproduces_survey, extract_fixture


def test_predict_with_onnx_file_matches_recorded_survey(tmp_path, monkeypatch):
    extract_fixture("model_0f5b97a", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # no compiled model is reused
    assert_model_reproduces_survey("model.onnx", "expected/onnx")
