"""Models side by side, as text, Markdown, LaTeX and HTML. Users' names are escaped for each."""

import html
import re
from dataclasses import dataclass
from typing import NamedTuple

from downslope.present.latex import escape_latex
from downslope.present.listings import HTML_CLASSES, cell_length, padded

STARS = (0.05, 0.01, 0.001)


class Cell(NamedTuple):
    text: str
    stars: int = 0


@dataclass(frozen=True, repr=False)
class ModelTable:
    """Made by `ds.table`. Print it, or take it in one of three markups."""

    _head: list[list[Cell]]
    _body: list[list[Cell]]
    _foot: list[list[Cell]]
    _note: str

    @property
    def _parts(self) -> list[list[list[Cell]]]:
        return [part for part in (self._head, self._body, self._foot) if part]

    def __repr__(self) -> str:
        # Stars and closing brackets hang out to the right, so that the digits line up.
        def shown(cell: Cell) -> str:
            return cell.text + ("*" * cell.stars).ljust(len(STARS) - (cell.text[:1] + cell.text[-1:] == "()"))

        parts = [[[label.text, *map(shown, cells)] for label, *cells in part] for part in self._parts]
        widths = [max(map(cell_length, column)) for column in zip(*(row for part in parts for row in part))]
        rule, lines = "-" * (sum(widths) + 2 * len(widths) - 2), []
        for part in parts:
            cells = [
                [padded(text, width, right=k > 0) for k, (text, width) in enumerate(zip(row, widths))] for row in part
            ]
            lines += ["  ".join(row).rstrip() for row in cells] + [rule]
        return "\n".join([*lines, self._note]).rstrip()

    def to_markdown(self) -> str:
        """A pipe table."""
        rows = [[_in_markdown(cell.text + "*" * cell.stars) for cell in row] for part in self._parts for row in part]
        rows.insert(1, [":--", *["--:"] * (len(rows[0]) - 1)])
        return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", _in_markdown(self._note)]).rstrip() + "\n"

    def to_latex(self) -> str:
        """A tabular, which needs no package. Letters beyond Latin and Greek need XeLaTeX or LuaLaTeX and a font."""
        count = len(self._head[0])
        lines = [f"\\begin{{tabular}}{{l{'c' * (count - 1)}}}", r"\hline"]
        for part in self._parts:
            lines += [" & ".join(map(_latex_cell, row)) + r" \\" for row in part] + [r"\hline"]
        if self._note:
            lines.append(f"\\multicolumn{{{count}}}{{l}}{{\\footnotesize {escape_latex(self._note)}}} \\\\")
        return "\n".join([*lines, r"\end{tabular}", ""])

    def to_html(self) -> str:
        def row_of(cells: list[Cell], tag: str) -> str:
            texts = [
                html.escape(cell.text) + (f"<sup>{'*' * cell.stars}</sup>" if cell.stars else "") for cell in cells
            ]
            sides = ["left", *["center"] * len(cells)]
            inner = "".join(
                f'<{tag} style="text-align:{side};padding:0 .6em">{text}</{tag}>' for text, side in zip(texts, sides)
            )
            return f"<tr>{inner}</tr>"

        lines = [f'<table class="{HTML_CLASSES}" style="border-collapse:collapse">']
        if self._note:
            lines.append(f'<caption style="caption-side:bottom;font-size:smaller">{html.escape(self._note)}</caption>')
        for part in self._parts:
            section, tag = ("thead", "th") if part is self._head else ("tbody", "td")
            lines += [
                f'<{section} style="border-bottom:1px solid">',
                *(row_of(row, tag) for row in part),
                f"</{section}>",
            ]
        return "\n".join([*lines, "</table>", ""])

    def _repr_html_(self) -> str:
        return self.to_html()


def _in_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(text, quote=False))


def _latex_cell(cell: Cell) -> str:
    text = re.sub(r"^-(?=[0-9])", "$-$", escape_latex(cell.text))
    text = "{}" + text if text.startswith(("[", "*")) else text  # after a row's end, these would be its options
    return text + (f"$^{{{'*' * cell.stars}}}$" if cell.stars else "")
