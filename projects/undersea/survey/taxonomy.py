"""Look up the family, genus and species of a class in the user's species list."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..fileio.csv_tables import is_missing_value, read_user_table, split_heading
from .store import Store

UNKNOWN, ANY_SPECIES = "Unknown", "spp"  # CheckEM's values for a rank that is not identified

_PROPERTY = "species_list"
_RANK_HEADINGS = {
    "family": ("family", "familyname"),
    "genus": ("genus", "genusname"),
    "species": ("species", "specificepithet", "epithet", "speciesname"),
    "scientific": ("scientificname", "latinname", "binomial", "taxon"),
}
_NAME_WORDS = {"common", "commonname", "vernacular", "label", "synonym", "code"}
_UNIDENTIFIED = re.compile(r"spp?\.? ?(\d*)")  # sp, spp., sp1
_AUTHORITY = re.compile(r" (\(.*|[A-ZÀ-Þ].*\d{4}\)?)$")  # as in (Linnaeus, 1758)


class Taxon(NamedTuple):
    family: str
    genus: str = UNKNOWN
    species: str = ANY_SPECIES

    @property
    def scientific_name(self) -> str:
        return f"{self.family if self.genus == UNKNOWN else self.genus} {self.species}"


class SpeciesList:
    """Taxa with their other names. A name that the list gives to two taxa matches neither."""

    def __init__(self, entries: Iterable[tuple[Taxon, Sequence[str]]] = ()) -> None:
        self.entries = list(entries)

    @property
    def names(self) -> list[str]:
        """The scientific names and then the other names, for completion."""
        scientific = sorted({taxon.scientific_name for taxon, _ in self.entries})
        other = {name for _, names in self.entries for name in names if not name.isdecimal()}
        return scientific + sorted(other.difference(scientific))

    def find_taxon(self, name: str) -> Taxon | None:
        """Return the taxon of a class, if the list has it or its name starts with its family."""
        if matches := self._by_name.get(key := _make_key(name)):
            return next(iter(matches)) if len(matches) == 1 else None
        first, _, remainder = key.partition(" ")
        is_unidentified = not remainder or _UNIDENTIFIED.fullmatch(remainder)
        if len(families := self._families_by_genus.get(first, ())) == 1 and is_unidentified:
            return Taxon(min(families), first.capitalize(), _normalize_species(remainder))
        if not re.fullmatch("[a-z]+idae", first):  # the ending of every family of animals
            return None
        if is_unidentified:
            return Taxon(first.capitalize(), UNKNOWN, _normalize_species(remainder))
        genus, _, species = remainder.partition(" ")
        if species and name.replace("_", " ").split()[1].istitle():
            return Taxon(first.capitalize(), genus.capitalize(), _normalize_species(species))
        return None

    @cached_property
    def _by_name(self) -> dict[str, set[Taxon]]:
        by_name = defaultdict(set)
        for taxon, names in self.entries:
            for name in (taxon.scientific_name, " ".join(taxon), *names):
                by_name[_make_key(name)].add(taxon)
        return by_name

    @cached_property
    def _families_by_genus(self) -> dict[str, set[str]]:
        families = defaultdict(set)
        for taxon, _ in self.entries:
            if taxon.genus != UNKNOWN:
                families[taxon.genus.casefold()].add(taxon.family)
        return families


def read_species_list(path: Path) -> SpeciesList:
    """Read a table with the columns family, genus and species, and any columns of other names."""
    table = read_user_table(path, lambda cells: _has_ranks(_find_rank_columns(cells)))
    if table is None:
        raise InputError(
            f"{path} needs a header row with the columns family, genus and species, or family "
            "and scientific_name"
        )
    ranks = _find_rank_columns(table.header)
    name_indices = [
        index for index, heading in enumerate(table.header) if _is_name_heading(heading)
    ]
    entries = []
    for row_number, texts in table.rows:
        if texts == table.header:
            continue
        cells = {
            index: " ".join(unicodedata.normalize("NFKC", text).split())
            for index, text in enumerate(texts)
            if not is_missing_value(text)
        }
        if any(texts[ranks["family"] :][:1]):  # as opposed to an empty cell, NA is deliberate
            cells.setdefault(ranks["family"], UNKNOWN)
        try:
            if any(index >= len(table.header) for index in cells):
                raise ValueError("has more cells than the header")
            taxon = _parse_taxon(*(cells.get(ranks.get(rank, -1), "") for rank in _RANK_HEADINGS))
        except ValueError as error:
            raise InputError(f"{path}: row {row_number} {error}") from error
        if taxon is not None:
            entries.append((taxon, [cells[index] for index in name_indices if index in cells]))
    if not entries:
        raise InputError(f"{path} lists no species with a family")
    return SpeciesList(entries)


def save_species_list(store: Store, species_list: SpeciesList) -> None:
    store.set_property(_PROPERTY, [[*taxon, *names] for taxon, names in species_list.entries])


def load_species_list(store: Store) -> SpeciesList:
    """Return the list that the survey was last given. It is empty if there was none."""
    return SpeciesList((Taxon(*row[:3]), row[3:]) for row in store.get_property(_PROPERTY) or ())


def _find_rank_columns(header: Sequence[str]) -> dict[str, int]:
    indices = {"".join(split_heading(heading)): index for index, heading in enumerate(header)}
    return {
        rank: indices[key]
        for rank, keys in _RANK_HEADINGS.items()
        for key in reversed(keys)  # the first that matches is kept
        if key in indices
    }


def _has_ranks(columns: dict[str, int]) -> bool:
    return "family" in columns and ("species" in columns or "scientific" in columns)


def _is_name_heading(heading: str) -> bool:
    words = split_heading(heading)
    return words == ["name"] or not _NAME_WORDS.isdisjoint(words)


def _parse_taxon(family: str, genus: str, species: str, scientific_name: str) -> Taxon | None:
    """Combine a row's cells. Return ``None`` for a subheading or an unknown family."""
    family, genus = family.rstrip("."), genus.rstrip(".")
    if not family and genus and species:
        raise ValueError("has no family: fill it in on every row")
    if not any(map(str.isalpha, family)) or family.casefold() == UNKNOWN.casefold():
        return None
    if not (genus and species):
        species = scientific_name or species
    words = _AUTHORITY.sub("", species.replace("_", " ")).split()
    if words and words[0].casefold() == family.casefold():  # as in Labridae spp
        words = words[1:]
    elif words and not genus and not _UNIDENTIFIED.fullmatch(" ".join(words).casefold()):
        if len(words) == 1 and words[0].islower():
            raise ValueError(f"has the species {words[0]!r}, but no genus")
        genus, *words = words
    elif len(words) > 1 and words[0].casefold() in (genus.casefold(), f"{genus[:1].casefold()}."):
        words = words[1:]  # the column has the full name
    genus = genus.capitalize() or UNKNOWN
    return Taxon(family.capitalize(), genus, _normalize_species(" ".join(words)))


def _normalize_species(text: str) -> str:
    """Return an epithet in lower case. An unidentified one becomes spp, unless it has a number."""
    if match := _UNIDENTIFIED.fullmatch(text := text.casefold()):
        return f"sp{match[1]}" if match[1] else ANY_SPECIES
    return text.rstrip(".") or ANY_SPECIES


def _make_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())
