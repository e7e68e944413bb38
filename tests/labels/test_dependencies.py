"""Labels are read and checked without the optional dependencies."""

import subprocess
import sys

from helpers.label_writers import make_scenes, write_coco

TRAIN_MODULES = ["detectron2", "huggingface_hub", "matplotlib", "scipy", "timm", "torch"]


def run_without_modules(modules, code, *arguments):
    prelude = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    command = [sys.executable, "-c", f"{prelude}; {code}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_check_runs_without_train_extra(tmp_path):
    path = write_coco(tmp_path / "data/a.json", tmp_path / "data", make_scenes(0))
    code = "from undersea.cli import main; main()"
    output = run_without_modules(TRAIN_MODULES, code, "check", path, "--output", tmp_path / "out")
    assert "No problems found" in output
    assert (tmp_path / "out/labels.jpg").exists()


def test_read_labels_runs_without_pyav(tmp_path):
    write_coco(tmp_path / "a.json", tmp_path, make_scenes(0))
    code = "from undersea.labels import read_labels; print(len(read_labels(sys.argv[1]).records))"
    assert run_without_modules(["av", *TRAIN_MODULES], code, tmp_path).strip() == "4"
