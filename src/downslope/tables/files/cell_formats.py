"""Number formats of an .xlsx sheet. The workbook reader gives dates and times of day the same type."""

import io
import math
import posixpath
import re
import zipfile
from xml.etree import ElementTree

_BUILT_IN_TIME_FORMATS = {18, 19, 20, 21, 32, 33, 45, 46, 47}
_FIRST_DATE_FORMAT = 14
_LITERAL_TEXT = r'"[^"]*"|\\.|\[[^\]]*\]|AM/PM'


def has_date_format(content: bytes, title: str, row_number: int, serial: float) -> bool | None:
    """Whether the cell that holds `serial` in this row shows a calendar date. None if that cannot be determined."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as book:
            styles = ElementTree.fromstring(book.read("xl/styles.xml"))
            format_ids = [int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf")]
            codes = {
                int(entry.attrib["numFmtId"]): entry.attrib["formatCode"]
                for entry in styles.iterfind("{*}numFmts/{*}numFmt")
            }
            for cell in _read_row(book, title, row_number):
                if cell.get("t", "n") == "n" and math.isclose(float(cell.findtext("{*}v") or 0), serial, abs_tol=1e-7):
                    format_id = format_ids[int(cell.get("s", 0))]
                    if format_id in codes:
                        symbols = set(re.sub(_LITERAL_TEXT, "", codes[format_id], flags=re.IGNORECASE).lower())
                        if symbols & set("ydmhs"):  # beside h or s, m is minutes and d counts elapsed days
                            return "y" in symbols or not symbols & set("hs") or _has_month(codes[format_id])
                    elif _FIRST_DATE_FORMAT <= format_id <= 36 or format_id in _BUILT_IN_TIME_FORMATS:
                        return format_id not in _BUILT_IN_TIME_FORMATS
    except zipfile.BadZipFile, ElementTree.ParseError, LookupError, ValueError:  # .xls, .xlsb or .ods
        pass
    return None


def _has_month(code: str) -> bool:
    return bool(re.search(r"(?i)mmm|d\W+m|m\W+d", code))


def _read_row(book: zipfile.ZipFile, title: str, row_number: int) -> list[ElementTree.Element]:
    sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[title]
    relationship_id = next(value for name, value in attributes.items() if name.endswith("}id"))
    relationships = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = {entry.get("Id"): entry.attrib["Target"] for entry in relationships}[relationship_id]
    with book.open(posixpath.join("/xl", target).lstrip("/")) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}row"):
                if element.get("r") == str(row_number):
                    return list(element)
                element.clear()
    return []
