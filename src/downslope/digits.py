"""Numbers as a summary shows them."""

import math

LEAST_P = 1e-15  # smaller ones say more about the tails' shape than about the data
SMALL_P = 1e-3  # three decimals would show it as 0.000
SMALL, TINY, MOST_DECIMALS = 1e-2, 1e-4, 7  # plain notation has too many leading zeros beyond these


def p_value(p: float) -> str:
    """Never 0.000."""
    if math.isnan(p):
        return ""
    return f"<{LEAST_P}" if p < LEAST_P else f"{p:.0e}" if p < SMALL_P else f"{p:.3f}"


def p_equals(p: float) -> str:
    return f"p < {LEAST_P}" if p < LEAST_P else f"p = {p_value(p)}"


def significant(value: float, digits: int = 4) -> str:
    """In plain notation where that is short."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    return fixed(value, decimals_for(value, digits))


def decimals_for(value: float, digits: int) -> int:
    """How many decimals show this many significant digits; negative if none are needed."""
    return digits - 1 - math.floor(math.log10(abs(value)))


def shared_decimals(own: int, finest: int) -> int:
    """Numbers of a like size share theirs, so that the points line up."""
    return finest if finest - own <= 2 else own


def fixed(value: float, decimals: int, widest: int = 11) -> str:
    """To that many decimals, or else in scientific notation, with as many of those digits as fit."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    plain = f"{value:.{max(decimals, 0)}f}"
    if len(plain) <= widest and (value == 0 or abs(value) >= TINY or decimals <= MOST_DECIMALS):
        return plain
    if value == 0:
        return "0"
    whole_digits = len(f"{value:.0f}")
    if abs(value) >= SMALL and whole_digits <= widest:
        return f"{value:.{max(widest - whole_digits - 1, 0)}f}"
    digits = decimals + math.floor(math.log10(abs(value)))
    return f"{value:.{min(max(digits, 1), widest - len(f'{value:.0e}') - 1)}e}"
