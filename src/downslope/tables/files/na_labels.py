"""Whether `NA` in a text column is a missing value, or the code of North America or Namibia."""

import re
from collections.abc import Callable, Iterable, Mapping

import polars as pl

from downslope.tables.cleaning import PADDING, tidy
from downslope.tables.dialect import Dialect
from downslope.tables.names import folded
from downslope.tables.spellings import MISSING_MARKS
from downslope.text import printable

SAMPLE_CELLS = 50
MAX_LABELS = 500

_REGION_CODES = frozenset("EU EUW EUNE EMEA EMEIA MENA APAC APJ APJC LATAM OCE".split())  # noqa: SIM905
_CONTINENTS = frozenset("AFRICA ASIA ASIA-PACIFIC EUROPE OCEANIA".split())  # noqa: SIM905
# Markets that are listed beside a region code, and do not overlap North America.
_OTHER_MARKETS = frozenset("AF AN ANZ AS ASEAN AU BR CIS CN JP KR LAN LAS MEA OC RU SA SEA TR UK".split())  # noqa: SIM905
_REMAINDERS = frozenset(("OTHER", "ROW"))
# ISO 3166-1 alpha-2, with the continent code AN and the customary EL, UK and XK.
_COUNTRIES = frozenset(
    """
    AD AE AF AG AI AL AM AN AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT BV BW BY BZ
    CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH EL ER ES ET FI FJ FK FM FO
    FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE IL IM IN IO IQ IR IS IT JE JM
    JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY MA MC MD ME MF MG MH MK ML MM MN MO MP MQ
    MR MS MT MU MV MW MX MY MZ NC NE NF NG NI NL NO NP NR NU NZ OM PA PE PF PG PH PK PL PM PN PR PS PT PW PY QA RE RO
    RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG TH TJ TK TL TM TN TO TR TT TV
    TW TZ UA UG UK UM US UY UZ VA VC VE VG VI VN VU WF WS XK YE YT ZA ZM ZW
    """.split()  # noqa: SIM905
)
_NAMIBIA_NEIGHBOURS = frozenset(("AO", "BW", "ZA", "ZM", "ZW"))
_COUNTRY_SHARE = 0.9
_CODE = re.compile(r"[A-Z]{2,5}")


class NaLabels:
    """Classifies `NA` once for each column, from all its labels, so the result does not depend on batches."""

    def __init__(
        self,
        read_column: Callable[[str], Iterable[pl.Series]],
        add_quirk: Callable[[str], None],
        given: Dialect,
        remembered: Dialect,
        levels: Mapping[str, tuple[str, ...]],
    ) -> None:
        """`levels` are a model's. They count among a column's labels, unless the fit has already classified NA."""
        self._read_column, self._add_quirk, self._levels = read_column, add_quirk, levels
        labelled = [*remembered.na_labels, *given.na_labels, *(name for name in levels if "NA" in levels[name])]
        self._is_label = dict.fromkeys(remembered.na_missing, False) | dict.fromkeys(labelled, True)
        self._given = set(map(folded, given.na_labels))
        self.missing_columns: set[str] = set()  # in which NA was found and read as missing

    def preserve(self, name: str, cells: pl.Series) -> pl.Series:
        """Where NA is a label, return the cells as an Enum, whose declared categories are not read as missing."""
        if cells.dtype != pl.String:
            return cells
        if self._given and folded(name) in self._given:
            self._is_label[name] = True
        elif name not in self._is_label:
            self._inspect_batch(name, cells)
        return cells.cast(pl.Enum(cells.unique().drop_nulls())) if self._is_label.get(name) else cells

    def _inspect_batch(self, name: str, cells: pl.Series) -> None:
        sample = {cell.strip(PADDING) for cell in cells.head(SAMPLE_CELLS).to_list() if cell}.difference(MISSING_MARKS)
        if sample and not any(label[0].isalpha() for label in sample):  # numbers or dates
            self._is_label[name] = False
            return
        if not (_may_hold_codes(sample) or (cells == "NA").any()):  # the comparison is far faster than unique
            return
        if "NA" in (labels := tidy(cells.unique(), ())):
            may_be_code = _may_hold_codes(set(labels.drop_nulls().head(MAX_LABELS)).difference(MISSING_MARKS))
            self._is_label[name] = may_be_code and self._classify_column(name)
            if not self._is_label[name]:
                self.missing_columns.add(name)

    def _classify_column(self, name: str) -> bool:
        """Return whether NA is a label. This takes a pass."""
        labels = set(self._levels.get(name, ())).difference(MISSING_MARKS)
        for cells in self._read_column(name):
            labels.update(tidy(cells.unique(), MISSING_MARKS).drop_nulls())
            if len(labels) > MAX_LABELS:
                break
        if is_label := _lack_only_na(labels):
            self._add_quirk(f'NA in {printable(name)} as a label (if it is missing, give missing=["NA"])')
        elif labels and _may_hold_codes(labels):
            self._add_quirk(f"NA in {printable(name)} as missing (if it is a label, give na_labels=[{name!r}])")
        return is_label


def _may_hold_codes(labels: set[str]) -> bool:
    return not labels or any(_CODE.fullmatch(own) or own.upper() in _REGION_CODES | _CONTINENTS for own in labels)


def _lack_only_na(labels: set[str]) -> bool:
    """Whether the labels are region codes that leave out North America, or country codes around Namibia."""
    names = set(map(str.upper, labels))
    if regions := names & _REGION_CODES:
        remainders = _REMAINDERS if len(regions) > 1 else frozenset()  # EU and Other cover the world
        return names <= _REGION_CODES | _CONTINENTS | _OTHER_MARKETS | remainders
    return len(labels & _NAMIBIA_NEIGHBOURS) > 1 and len(labels & _COUNTRIES) >= _COUNTRY_SHARE * len(labels)
