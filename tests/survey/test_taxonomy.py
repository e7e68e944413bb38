"""The species list, and the files for CheckEM."""

import numpy as np
import pytest

from helpers.stub_detector import ColourDetector
from helpers.synthetic_media import read_csv_cells, save_image
from undersea import InputError, predict, report
from undersea.survey.taxonomy import SpeciesList, read_species_list

SNAPPER, WRASSE = ("Sparidae", "Chrysophrys", "auratus"), ("Labridae", "Coris", "julis")


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text):
        (tmp_path / "species.csv").write_text(text, "utf-8")
        return read_species_list(tmp_path / "species.csv")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "family,genus,species,common_name\nSparidae,Chrysophrys,auratus,Pink snapper",
        "FAMILY\tGENUS\tSPECIES\tCAAB CODE\tName\nSPARIDAE\tCHRYSOPHRYS\tAURATUS\t37\tPink snapper",
        "Fish\n\nCommon name;Species;Family\nBreams;;\nPink  snapper;Chrysophrys auratus;Sparidae",
        'Family,Scientific name,label\nSparidae,"Chrysophrys auratus (Forster, 1801)",Pink snapper',
        "family,genus,species,vernacular\nSparidae,Chrysophrys,C. auratus,Pink snapper",
        "family,genus,species,name\nSparidae.,\uff23hrysophrys,auratus.,Pink snapper",
    ],
)
def test_list_layouts_give_same_taxon(read_text, text):
    species_list = read_text(text)
    assert species_list.names == ["Chrysophrys auratus", "Pink snapper"]
    for name in ("pink Snapper", "Chrysophrys_auratus", "Sparidae Chrysophrys auratus"):
        assert species_list.find_taxon(name) == SNAPPER


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Pink snapper", None),
        ("Coris julis", None),
        ("Labridae juvenile male", None),
        ("Labridae", ("Labridae", "Unknown", "spp")),
        ("Gobiidae sp.", ("Gobiidae", "Unknown", "spp")),
        ("Labridae sp1", ("Labridae", "Unknown", "sp1")),
        ("Carangidae Unknown sp10", ("Carangidae", "Unknown", "sp10")),
        ("Labridae Coris julis", WRASSE),
    ],
)
def test_without_list_only_explicit_family_is_used(name, expected):
    assert SpeciesList().find_taxon(name) == expected


def test_genus_gets_family_but_shared_or_unlisted_name_does_not(read_text):
    species_list = read_text(
        "family,genus,species,name\nLabridae,Coris,julis,wrasse\nLabridae,NA,NA,wrasse\nNA,Aus,bus,"
    )
    assert species_list.find_taxon("Coris sp. 2") == ("Labridae", "Coris", "sp2")
    assert species_list.find_taxon("wrasse") is species_list.find_taxon("Coris juvenile") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("genus,species\nCoris,julis", "needs a header row"),
        ("family,species\nLabridae,julis", "row 2 has the species 'julis', but no genus"),
        ("family,genus,species\n,Coris,julis", "row 2 has no family"),
        ("family,genus,species\n", "lists no species"),
    ],
)
def test_invalid_list_raises(read_text, text, message):
    with pytest.raises(InputError, match=rf"species\.csv.*{message}"):
        read_text(text)


def test_checkem_files_have_campaign_name_and_listed_taxa(tmp_path):
    for index, counts in enumerate([(2, 1, 1), (1, 3, 0)]):
        image = np.zeros((64, 160, 3), np.uint8)
        for label, count in enumerate(counts):
            for column in range(count):
                image[20 * label : 20 * label + 8, 16 * column : 16 * column + 8, label] = 255
        save_image(tmp_path / f"drop/{index}.png", image)
    (sheet := tmp_path / "2024_BRUVs_Metadata.csv").write_text("opcode,path,site\n007,drop,C02")
    detector = ColourDetector(classes=["Pink snapper", "Chrysophrys auratus", "Coris julis"])
    result = predict(tmp_path / "drop", tmp_path / "out", detector=detector, deployments=sheet)
    assert not result.notes  # photos without a species list

    (species := tmp_path / "species.csv").write_text(f"family,genus,species\n{','.join(WRASSE)}")
    (note,) = report(tmp_path / "out", species_list=species).notes
    assert "drop Pink snapper, Chrysophrys auratus, for" in note
    species.write_text(
        f"family,genus,species,common name\n{','.join(SNAPPER)},Pink snapper\n{','.join(WRASSE)},"
    )
    assert report(tmp_path / "out", species_list=species).notes == []
    species.unlink()  # the survey keeps the list
    directory = report(tmp_path / "out").report.parent
    expected = [["007", *SNAPPER, "4"], ["007", *WRASSE, "1"]]  # 1 + 3 in one photo, not 2 + 3
    assert read_csv_cells(directory / "checkem/2024_BRUVs_Count.csv")[1:] == expected
    assert read_csv_cells(directory / "checkem_count.csv")[1:] == expected
    metadata = read_csv_cells(directory / "checkem/2024_BRUVs_Metadata.csv")
    assert metadata == [["sample", "site"], ["007", "C02"]]
