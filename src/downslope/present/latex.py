"""Escapes text for LaTeX, so that every Latin and Greek letter compiles with pdfLaTeX and no package."""

import re
import unicodedata

_COMMANDS = {character: f"\\{character}" for character in "&%$#_{}"}
_COMMANDS |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"}
_COMMANDS |= {"<": "$<$", ">": "$>$", "|": "$|$", '"': "''", "\u00b2": "$^2$", "\u00b5": r"$\mu$", "\u2212": "$-$"}
_COMMANDS |= {"\u2009": r"\,", "\u202f": r"\,", "\u2032": "$'$", "\u2206": r"$\Delta$"}
_MATH_SYMBOLS = {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∞": "infty", "√": "surd", "∑": "sum"}
_COMMANDS |= {character: f"$\\{name}$" for character, name in _MATH_SYMBOLS.items()}
# These are in LaTeX's T1 font encoding, but not in the default OT1.
_T1_SYMBOLS = ["DH", "dh", "TH", "th", "DJ", "dj", "NG", "ng", "guillemotleft", "guillemotright", "quotedblbase"]
_COMMANDS |= {character: rf"\UseTextSymbol{{T1}}{{\{name}}}" for character, name in zip("ÐðÞþĐđŊŋ«»„", _T1_SYMBOLS)}
_NATIVE_LETTERS = "ŁłŒœ\u0131"  # beyond Latin-1

_GREEK_SMALL = r"\alpha \beta \gamma \delta \epsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o \pi \rho"
_GREEK_SMALL += r" \varsigma \sigma \tau \upsilon \phi \chi \psi \omega"
_GREEK_CAPITAL = r"A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O \Pi P - \Sigma T \Upsilon \Phi X \Psi \Omega"
_GREEK = {chr(code): name for code, name in enumerate(_GREEK_SMALL.split(), 0x3B1)}
_GREEK |= {
    chr(code): name if name.startswith("\\") else rf"\mathrm{{{name}}}"
    for code, name in enumerate(_GREEK_CAPITAL.split(), 0x391)
    if name != "-"  # unassigned
}

# By combining character.
_MARKS_ABOVE = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0342"
_MATH_ACCENT_NAMES = ["grave", "acute", "hat", "tilde", "bar", "breve", "dot", "ddot", "mathring", "check", "tilde"]
_MATH_ACCENTS = dict(zip(_MARKS_ABOVE, _MATH_ACCENT_NAMES))
_TEXT_ACCENTS = dict(zip(_MARKS_ABOVE, "`'^~=u.\"rv~")) | {"\u030b": "H", "\u0323": "d", "\u0327": "c", "\u0331": "b"}
_TEXT_ACCENTS |= {"\u0326": "textcommabelow", "\u0328": r"UseTextAccent{T1}{\k}"}


def escape_latex(text: str) -> str:
    clusters = re.findall("(?s).[\u0300-\u036f]*", unicodedata.normalize("NFC", text))
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_cluster, clusters)))  # two would join into a dash


def _escape_cluster(cluster: str) -> str:
    """A character with its combining marks."""
    if cluster in _COMMANDS:
        return _COMMANDS[cluster]
    if len(cluster) == 1 and (cluster <= "\xff" or cluster in _NATIVE_LETTERS):
        return cluster
    tag = unicodedata.decomposition(cluster[0]).partition(" ")[0]
    if tag in ("<sub>", "<super>"):
        return rf"\text{tag[1:-1]}script{{{escape_latex(unicodedata.normalize('NFKC', cluster))}}}"
    if not (cluster[0].isascii() or re.match("LATIN|GREEK|COMBINING|MODIFIER", unicodedata.name(cluster[0], ""))):
        return cluster  # another script, which needs the document's own packages or fonts
    base, *marks = list(unicodedata.normalize("NFKD", cluster))
    if any(unicodedata.category(mark) != "Mn" for mark in marks):  # a ligature
        return escape_latex("".join([base, *marks]))
    accents = _MATH_ACCENTS if base in _GREEK else _TEXT_ACCENTS
    has_glyph = base in _GREEK or base in _COMMANDS or base <= "\xff" or base in _NATIVE_LETTERS
    escaped = _GREEK.get(base) or _COMMANDS.get(base, base) if has_glyph else f"U+{ord(base):04X}"
    for mark in filter(accents.__contains__, marks):
        escaped = f"\\{accents[mark]}{{{escaped}}}"
    escaped = f"${escaped}$" if base in _GREEK else escaped
    if has_glyph and all(mark in accents for mark in marks):
        return escaped
    # XeLaTeX and LuaLaTeX define \Umathchar. pdfLaTeX gets the letter without the marks that it lacks, or its code.
    return rf"{{\ifdefined\Umathchar {_COMMANDS.get(cluster[0], cluster[0])}{cluster[1:]}\else {escaped}\fi}}"
