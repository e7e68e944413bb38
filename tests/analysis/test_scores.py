"""Tables of the scores of several runs."""

import json

import pytest

from undersea.cli import main


def write_run(directory, scores, learning_rate=None, seed=0):
    directory.mkdir(parents=True)
    (directory / "scores.json").write_text(json.dumps(scores))
    if learning_rate:
        (directory / "config.yaml").write_text(
            f"dataloader:\n  evaluator: {{output_dir: {directory}}}\n"
            "model: !!python/name:no.such.Class ''\n"
            f"optimizer: {{lr: {learning_rate}}}\n"
            f"train: {{output_dir: {directory}, seed: {seed}}}\n"
        )


def read_rows(capsys, *arguments):
    main(["analyze", "scores", *map(str, arguments)])
    header, _, *rows = capsys.readouterr().out.splitlines()
    return [[cell.strip() for cell in row[1:-1].split(" | ")] for row in (header, *rows)]


def test_only_runs_with_same_config_are_averaged(tmp_path, capsys):
    for seed, (ap, learning_rate) in enumerate([(20, 0.1), (22, 0.1), (27, 0.1), (5, 0.2)]):
        scores = {"segm": {"AP": ap, "AP50": None if seed == 1 else 40.0}}
        write_run(tmp_path / f"r50_seed{seed}", scores, learning_rate, seed)
    assert read_rows(capsys, tmp_path, tmp_path / "r50_seed0") == [
        ["Experiment", "Runs", "segm/AP", "segm/AP50"],
        ["r50", "3", "23.0 ± 3.6", "40.0 ± 0.0 (n = 2)"],
        ["r50_seed3", "1", "5.0", "40.0"],
    ]


def test_runs_with_different_classes_are_not_averaged(tmp_path, capsys):
    for name, package, block in [
        ("a_0", "12ab", "Gated"),
        ("a_1", "f00d", "Gated"),
        ("b", "12ab", "Plain"),
    ]:
        write_run(tmp_path / name, {"segm": {"AP": 1}})
        (tmp_path / name / "config.yaml").write_text(
            f"model:\n  block: !!python/name:detectron2._cfg_loader{package}.base.py.{block} ''\n"
            f"train: {{output_dir: {name}}}\n"
        )
    assert [row[:2] for row in read_rows(capsys, tmp_path)[1:]] == [["a", "2"], ["b", "1"]]


def test_runs_without_config_are_grouped_by_seed_suffix(tmp_path, capsys):
    for name, ap in [("a|b/seed1", 1), ("a|b/seed2", 3), ("k_5", 7), ("k_7", 9)]:
        write_run(tmp_path / name, {"val": {"bbox": {"AP": ap, "AP-fish": 2 * ap}}})
    assert read_rows(capsys, tmp_path, "--metrics", "AP-fish") == [
        ["Experiment", "Runs", "val/bbox/AP-fish"],
        [r"a\|b", "2", "4.0 ± 2.8"],
        ["k_5", "1", "14.0"],
        ["k_7", "1", "18.0"],
    ]


def test_latex_escapes_names(tmp_path, capsys):
    for seed in (0, 1):
        write_run(tmp_path / f"50%_&_seed{seed}", {"sem_seg": {"mIoU": 70 + seed}})
    main(["analyze", "scores", str(tmp_path), "--format", "latex"])
    text = " ".join(capsys.readouterr().out.split())
    assert r"sem\_seg/mIoU \\ \midrule 50\%" in text
    assert r"& 2 & 70.5 $\pm$ 0.7 \\" in text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "contains no scores.json"),
        ('{"segm": ', [], "scores.json is not valid JSON"),
        ("[]", [], "scores.json has no score"),
        ('{"segm": {"AP": 1}}', ["--metrics", "mAP"], "no run has mAP; --metrics can be segm/AP"),
    ],
)
def test_invalid_input_is_named(content, options, message, tmp_path):
    if content:
        (tmp_path / "scores.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        main(["analyze", "scores", str(tmp_path), *options])
