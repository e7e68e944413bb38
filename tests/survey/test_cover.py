"""Cover through ``predict`` and ``report``: points, areas, the label sheet, groups and GeoTIFF."""

from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers.benthic_scenes import (
    COLOURS,
    SIDE,
    TRUE_NAMES,
    ChannelSegmentor,
    draw_labels,
    read_cover,
    save_quadrats,
    write_random_points,
)
from helpers.stub_detector import CLASS_NAMES, ColourDetector, make_joint_detector
from helpers.synthetic_media import encode_video, read_csv_rows, save_image
from undersea import InputError, predict, report
from undersea.geometry import AnnotationArea
from undersea.media.duplicates import compute_signature, encode_hashes
from undersea.survey.training_data import read_training_data

UTM_KEYS = [1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32706]


@pytest.fixture
def run_survey(tmp_path):
    def run(detector=None, output="out", **options):
        detector = detector or ChannelSegmentor()
        predict(tmp_path / "in", tmp_path / output, detector=detector, progress=False, **options)
        return tmp_path / output

    return run


def write_text(path, *lines):
    path.write_text("\n".join(lines), "utf-8")
    return path


def compute_percent(labels, *indices):
    return 100 * np.isin(list(labels), indices).mean()


def test_points_correct_cover_and_add_classes(run_survey, tmp_path):
    labels = save_quadrats(tmp_path / "in", range(6))
    directory = run_survey()
    rows, page = read_csv_rows(directory / "cover.csv"), (directory / "report.html").read_text()
    assert {(row["checked"], row["corrected_cover"], row["point_count"]) for row in rows} == {
        ("no", "", "0")
    }
    assert ("unchecked" in page, "±" in page, "more objects" in page) == (True, False, False)

    path = write_random_points(tmp_path / "points.csv", labels, 60)
    assert report(directory, points=path).notes == ["Imported 360 points from points.csv."]
    low, high = (read_cover(directory, f"corrected_cover_{side}") for side in ("low", "high"))
    for index, name in enumerate(TRUE_NAMES):
        assert low[name] - 0.5 < compute_percent(labels.values(), index) < high[name] + 0.5
    assert read_cover(directory)["coral"] == pytest.approx(
        compute_percent(labels.values(), 2, 3), abs=1e-3
    )
    assert read_cover(directory)["coral"] > high["coral"]
    assert high["sand"] - low["sand"] < 2  # the points alone would give 10
    assert read_cover(directory, "cover_se")["sponge"] is None
    points = read_csv_rows(directory / "points.csv")
    assert {
        (row["label"], row["model_label"]) for row in points if row["label"] != row["model_label"]
    } == {("sponge", "coral")}

    table = (directory / "cover.csv").read_bytes()
    assert "already had 360" in report(directory, points=path).notes[0]
    other = run_survey(output="other")
    report(other, corrections=directory)
    assert (other / "cover.csv").read_bytes() == (directory / "cover.csv").read_bytes() == table


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("q0.png,500,1,sand", r"a/q0\.png is 80×80, and the point in row 3"),
        ("b/q0.png,x,1,sand", "not a pixel index"),
        ("q1.png,1,1,sand", r"matches both a/q1\.png and b/q1\.png"),
    ],
)
def test_invalid_points_change_nothing(row, message, run_survey, tmp_path):
    save_quadrats(tmp_path / "in/a", [0, 1])
    save_image(tmp_path / "in/b/q1.png", COLOURS[draw_labels(2)])
    path = write_text(tmp_path / "p.csv", "Name,Row,Column,Label", "a\\Q1.PNG,1,1,sand", row)
    with pytest.raises(InputError, match=message):
        report(directory := run_survey(), points=path)
    report(directory)
    assert not (directory / "points.csv").exists()


def test_cpce_points_follow_their_photo_and_its_orientation(run_survey, tmp_path):
    for seed, transect in enumerate(["T1", "T2"]):
        (directory := tmp_path / "in" / transect).mkdir(parents=True)
        (exif := Image.Exif())[274] = 6
        Image.fromarray(COLOURS[draw_labels(seed)][:40, :, ::-1]).save(
            directory / "a.png", exif=exif
        )
        lines = ['"c.txt","D:\\T1\\a.jpg",1200,600,9,9', *["0,0"] * 4, "1", "975,75"]
        write_text(directory / "a.cpc", *lines, f'"1","{transect}","Notes",""')
    report(directory := run_survey(), points=tmp_path / "in")
    rows = read_csv_rows(directory / "points.csv")
    assert [[row[key] for key in ("file", "x", "y", "label")] for row in rows] == [
        [f"{transect}/a.png", "34", "65", transect] for transect in ("T1", "T2")
    ]


@pytest.mark.parametrize("source", ["option", "sheet", "model", "points"])
def test_only_the_annotation_area_counts(source, run_survey, tmp_path):
    labels = {"q.png": draw_labels(0)}
    framed = np.pad(inner := labels["q.png"][10:70, 10:70], 10, constant_values=1)
    save_image(tmp_path / "in/q.png", COLOURS[framed])
    area, options = [12.5, 12.5, 87.5, 87.5], {}
    if source == "option":
        options["annotation_area"] = "12.5, 12.5, 87.5, 87.5"
    elif source == "sheet":
        lines = "deployment,path,Annotation area", "T1,in,X: 12.5 - 87.5% / Y: 12.5 - 87.5%"
        options["deployments"] = write_text(tmp_path / "sheet.csv", *lines)
    directory = run_survey(ChannelSegmentor(annotation_area=area * (source == "model")), **options)
    if source == "points":
        report(directory, points=write_random_points(tmp_path / "p.csv", labels, 500, margin=10))
    assert read_cover(directory)["algae"] == pytest.approx(compute_percent(inner, 1), abs=1e-3)
    overlay = cv2.imread(str(directory / "overlays/q.png.jpg"))
    assert overlay[-8:].max() < 120 < overlay[20:60, 20:60].max()


@pytest.mark.parametrize("create_detector", [ColourDetector, make_joint_detector])
def test_animals_outside_the_area_are_neither_counted_nor_deleted(
    create_detector, run_survey, tmp_path
):
    image = np.zeros((100, 200, 3), np.uint8)
    image[10:30, 10:30, 0] = image[10:30, 150:170, 0] = image[50:, 75:125, 2] = 255
    save_image(tmp_path / "in/a.png", image)
    directory = run_survey(create_detector(), annotation_area=(0, 0, 50, 100))
    assert read_csv_rows(directory / "maxn.csv")[0]["maxn"] == "1"
    assert read_cover(directory)[CLASS_NAMES[2]] == pytest.approx(12.5)
    (copy := tmp_path / "copy.json").write_bytes((directory / "annotations.json").read_bytes())
    path = write_text(
        tmp_path / "p.csv", "Name,Row,Column,Label", "a.png,20,20,fish", "a.png,20,160,fish"
    )
    notes = report(directory, corrections=copy, points=path).notes
    assert "Cover is not corrected by 1 point: outside the annotation area." in notes
    assert [row["model_label"] for row in read_csv_rows(directory / "points.csv")] == ["fish"] * 2
    report(directory, annotation_area="")
    assert read_csv_rows(directory / "maxn.csv")[0]["maxn"] == "2"


def test_area_of_points_ignores_margins_due_to_chance():
    random = np.random.default_rng(0)
    for count in (1, 5, 50, 5000):
        assert all(
            AnnotationArea.from_points(random.random((count, 2))).is_whole_image for _ in range(30)
        )
    area = AnnotationArea.from_points(random.uniform((0.1, 0), (0.8, 0.9), (900, 2)))
    assert area == pytest.approx((10, 0, 80, 90), abs=0.5)


@pytest.mark.parametrize("text", ["10,10,90", "90,0,10,100", "0,0,101,50", "0.1,0.1,0.9,0.9"])
def test_invalid_area_is_rejected(text):
    with pytest.raises(InputError, match="edges in percent"):
        AnnotationArea.parse(text)


def test_label_sheet_groups_and_excludes_classes(run_survey, tmp_path):
    labels = save_quadrats(tmp_path / "in", [0])
    directory = run_survey()
    assert set(read_cover(directory, "seabed_cover").values()) == {None}  # it is not guessed
    lines = [
        "Labels",
        "Short Code;Functional Group;Role",
        "CORAL;animals;Seabed",
        "sponge;animals;",
    ]
    sheet = write_text(tmp_path / "labels.csv", *lines, ";;", "algae;;excluded", "sand;NA;other")
    report(
        directory, label_sheet=sheet, points=write_random_points(tmp_path / "p.csv", labels, 300)
    )
    share = 100 * compute_percent(labels.values(), 2, 3) / compute_percent(labels.values(), 0, 2, 3)
    for column in ("cover", "corrected_cover"):
        expected = {"sand": 100 - share, "animals": share}
        assert read_cover(directory, column) == pytest.approx(expected, abs=1e-3)
    for column in ("seabed_cover", "corrected_seabed_cover"):
        assert read_cover(directory, column) == {"sand": None, "animals": 100}
    for line, message in (("sand;;bottom", "row 5 has the role 'bottom'"), ("Coral;;", "again")):
        with pytest.raises(InputError, match=message):
            report(directory, label_sheet=write_text(sheet, *lines, line))


def test_points_train_a_model_and_then_do_not_correct_it(run_survey, tmp_path):
    labels = save_quadrats(tmp_path / "in", range(4))
    report(directory := run_survey(), points=write_random_points(tmp_path / "p.csv", labels, 20))
    data = read_training_data(directory, requires_review=True)
    for record in data.splits["train"]:
        truth = labels[record["image_id"]]
        assert [data.classes[label] for *_, label in record["points"]] == [
            TRUE_NAMES[truth[y, x]] for y, x, _ in record["points"]
        ]
    assert [len(record["points"]) for record in data.records] == [20] * 4

    hashes = encode_hashes(compute_signature(COLOURS[labels[f"q{seed}.png"]]) for seed in (0, 1))
    run_survey(ChannelSegmentor(digest="d" * 12, point_image_hashes=hashes), replace_model=True)
    assert read_cover(directory, "point_count")["sand"] == 40
    statuses = {
        row["file"]: row["status"] == "used" for row in read_csv_rows(directory / "points.csv")
    }
    assert list(statuses.values()) == [False, False, True, True]


def test_video_has_no_standard_error_and_trains_on_its_points(run_survey, tmp_path):
    frames = [np.roll(COLOURS[draw_labels(0)], index, 1)[:, :48] for index in range(8)]
    encode_video(tmp_path / "in/a.mp4", frames, rate=2)
    path = write_text(tmp_path / "p.csv", "Name,Row,Column,Label", "a.mp4/000003.jpg,5,5,sand")
    report(directory := run_survey(), points=path)
    assert set(read_cover(directory, "cover_se").values()) == {None}
    data = read_training_data(directory)  # which owns the extracted frames
    (record,) = data.records
    image = cv2.imread(record["file_name"])
    assert np.argmin([cv2.absdiff(image, frame).mean() for frame in frames]) == 3


def test_groups_compare_any_columns_of_the_sheet(run_survey, tmp_path):
    lines, counts = ["deployment,path,Site,year"], [1, 3, 4, 6, 2, 2, 0, 1]
    for index, count in enumerate(counts):
        image = np.zeros((40, 200, 3), np.uint8)
        for fish in range(count):
            image[5:15, 20 * fish :][:, :10, 0] = 255
        save_image(tmp_path / f"in/{index}.png", image)
        site = ["<North>", "<NORTH>"][index % 2] if index < 4 else "South"
        lines.append(f"d{index},in/{index}.png,{site},{2024 + index // 2 % 2}")
    options = {"deployments": write_text(tmp_path / "sheet.csv", *lines)}
    with pytest.raises(InputError, match=r"cannot group by depth, .* only the columns Site, year"):
        run_survey(ColourDetector(), group_by="depth", **options)
    directory = run_survey(ColourDetector(), **options)

    def read_fish_rows(name, *columns):
        rows = read_csv_rows(directory / name)
        rows = [row for row in rows if (row["measure"], row["class"]) == ("maxn", "fish")]
        return [" ".join(row[column] for column in columns) for row in rows]

    expected = ["<North> 2024 2.0", "<North> 2025 5.0", "South 2024 2.0", "South 2025 0.5"]
    assert read_fish_rows("groups.csv", "Site", "year", "mean") == expected
    assert read_fish_rows("group_differences.csv", "difference") == ["0.0", "-4.5", "3.0", "-1.5"]
    assert "<North>, 2025" in ElementTree.parse(directory / "groups.svg").getroot().itertext()
    assert "<North>" not in (directory / "report.html").read_text()
    report(directory, group_by=["site"])
    assert read_fish_rows("groups.csv", "Site", "deployments") == ["<North> 4", "South 4"]


def test_scale_gives_areas_and_patches(run_survey, tmp_path):
    labels = np.zeros((SIDE, SIDE), np.uint8)
    labels[10:20, 10:40] = labels[70:, :4] = 2
    save_image(tmp_path / "in/q.png", COLOURS[labels])
    sheet = write_text(tmp_path / "sheet.csv", "deployment,path,Image width (cm)", "T1,in,40")
    directory = run_survey(deployments=sheet)
    assert read_cover(directory, "area_cm2") == {"sand": 1515, "algae": 0, "coral": 85}
    rows = [row for row in read_csv_rows(directory / "patches.csv") if row["class"] == "coral"]
    columns = "area_cm2", "width_cm", "height_cm", "x", "y", "touches_edge"
    assert [" ".join(map(row.get, columns)) for row in rows] == [
        "75.0 15.0 5.0 25.0 15.0 no",
        "10.0 2.0 5.0 2.0 75.0 yes",
    ]
    with pytest.raises(InputError, match=r"invalid Image width \(cm\) for T1"):
        run_survey(deployments=write_text(sheet, "deployment,path,Image width (cm)", "T1,in,0"))


def test_geotiff_is_tiled_at_the_training_scale_and_keeps_its_position(run_survey, tmp_path):
    labels = np.tile(draw_labels(0), (2, 3)).clip(0, 2)
    image, tiepoint = COLOURS[labels], (0, 0, 0, 200_000, 8_060_000, 0)
    image[:50, :100], labels[:50, :100] = 0, 255
    tags = [(33550, "d", 3, (0.01, 0.01, 0)), (33922, "d", 6, tiepoint)]
    tags += [(34735, "H", len(UTM_KEYS), UTM_KEYS), (42113, "s", 0, "0")]
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/reef.tif", image[..., ::-1], extratags=tags)
    detector = ChannelSegmentor(source_short_side=SIDE, annotation_area=[10, 10, 90, 90])
    directory = run_survey(detector)
    assert set(detector.input_shapes) == {(SIDE, SIDE)}
    assert read_cover(directory)["sand"] == pytest.approx(
        compute_percent(labels[labels < 255], 0), abs=1e-3
    )
    assert read_cover(directory, "area_cm2")["sand"] == pytest.approx((labels == 0).sum())
    with tifffile.TiffFile(directory / "class_maps/reef.tif") as file:
        assert np.array_equal(file.asarray(), labels)
        assert file.geotiff_metadata["ModelTiepoint"] == list(tiepoint)
        assert file.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32706
        assert file.pages[0].nodata == 255
    patch = read_csv_rows(directory / "patches.csv")[0]
    assert float(patch["map_y"]) == pytest.approx(8_060_000 - float(patch["y"]) / 100, abs=1e-3)
