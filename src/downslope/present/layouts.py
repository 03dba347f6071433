"""The summary as text in 80 columns, and as HTML."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from downslope.present.listings import HTML_CLASSES, cell_length
from downslope.present.summary import HEADINGS, Facts, Row, Section, remarks, sections

WIDTH = 80
LABEL_ROOM = 24  # what the labels keep before the numbers may spread out
_ESTIMATES = (0, 1, 4, 5)  # the cells in the coefficient's own unit


def as_text(facts: Facts, more_notes: Sequence[str] = ()) -> str:
    blocks = []
    for section in sections(facts):
        about = [line for text in section.about for line in _wrapped(text)]
        blocks.append([*_left_and_right(section.title, section.source, WIDTH), *about])
        blocks.append(list(_table_lines(section)))
        blocks.append([line for parts in section.measures for line in _flowed(parts)])
    blocks.append(note_lines(remarks(facts, more_notes)))
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks if block)


def note_lines(notes: Iterable[str]) -> list[str]:
    return [line for note in notes for line in _wrapped(f"! {note}")]


def _wrapped(text: str) -> list[str]:
    width = WIDTH if cell_length(text) <= len(text) else WIDTH // 2  # some characters are two cells wide
    return (
        [text]
        if cell_length(text) <= WIDTH
        else textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=False)
    )


def _left_and_right(left: str, right: str, width: int) -> list[str]:
    """On one line if they fit."""
    gap = width - cell_length(left) - cell_length(right)
    if gap >= 2:
        return [left + " " * gap + right]
    return [*_wrapped(left), *(" " * (width - cell_length(line)) + line for line in _wrapped(right) if line)]


def _flowed(parts: list[str]) -> list[str]:
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + 3 + len(part) <= WIDTH:
            lines[-1] += f"   {part}"
        else:
            lines.append(part)
    return lines


def _table_lines(section: Section) -> Iterator[str]:
    label_width = max((cell_length(_label(row)) for row in section.rows if row.cells), default=0)
    heading, *numbers = _number_lines(section, min(label_width, LABEL_ROOM))
    width = min(WIDTH, max(label_width, 20) + 2 + len(heading))
    yield heading.rjust(width)
    for row in section.rows:
        if row.cells:
            yield from _left_and_right(_label(row), numbers.pop(0), width)
        else:
            needed = cell_length(_label(row)) + 2 + len(row.remark)
            yield from _left_and_right(_label(row), row.remark, min(WIDTH, max(width, needed)))


def _label(row: Row) -> str:
    return f"  {row.label}" if row.indented else row.label


def _number_lines(section: Section, label_width: int) -> list[str]:
    """The headings, then each row's numbers, all of one length."""
    numbered = [row.cells for row in section.rows if row.cells]
    headings = [*HEADINGS[:4], " " * 5, " " * 5] if section.has_inference else HEADINGS[:1]
    columns = [[cells[k] for cells in numbered] for k in range(len(headings))]
    widths = [max(map(len, [heading, *column])) for heading, column in zip(headings, columns)]
    for k in _ESTIMATES[: len(columns)]:  # line the points up too, as far as there is room
        aligned = _on_the_point(columns[k])
        more = max([widths[k], *map(len, aligned)]) - widths[k]
        if label_width + sum(widths) + 2 * len(widths) + more <= WIDTH:
            columns[k], widths[k] = aligned, widths[k] + more
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in [headings, *zip(*columns)]]
    if section.has_inference:  # one heading spans the last two columns
        lines[0] = lines[0][: -len(HEADINGS[4])] + HEADINGS[4]
    return lines


def _on_the_point(cells: list[str]) -> list[str]:
    tails = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    return [cell + " " * (max(tails) - tail) for cell, tail in zip(cells, tails)]


def as_html(facts: Facts) -> str:
    parts = []
    for section in sections(facts):
        about = "".join(f"<br>{html.escape(line)}" for line in section.about)
        measures = "<br>".join("&emsp; ".join(map(html.escape, line)) for line in section.measures)
        parts.append(f"<p>{_tag('strong', section.title)} {_tag('em', section.source)}{about}</p>")
        parts.append(f'<div style="overflow-x:auto">{_html_table(section)}</div><p>{measures}</p>')
    if notes := remarks(facts, ()):
        parts.append(f"<ul>{''.join(_tag('li', note) for note in notes)}</ul>")
    return f'<div class="{HTML_CLASSES}">{"".join(parts)}</div>'


def _html_table(section: Section) -> str:
    count = 6 if section.has_inference else 1
    headings = [_tag("th", heading, ' colspan="2"' if k == 4 else "") for k, heading in enumerate(HEADINGS[:count])]
    body = []
    for row in section.rows:
        indent = ";padding-left:2em" if row.indented else ""
        label = _tag("td", row.label, f' style="text-align:left{indent}"')
        cells = (
            [_tag("td", cell) for cell in row.cells[:count]]
            if row.cells
            else [_tag("td", row.remark, f' colspan="{count}"')]
        )
        body.append(f"<tr>{label}{''.join(cells)}</tr>")
    return f"<table><thead><tr><th></th>{''.join(headings)}</tr></thead><tbody>{''.join(body)}</tbody></table>"


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"
