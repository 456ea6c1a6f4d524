"""Figures and names as the reports show them."""


def figure(value: float | None) -> str:
    """Three significant digits, or all whole ones."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def percent(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return "<1%" if 0 < ratio < 0.005 else f"{figure(round(100 * ratio))}%"


def printable(text: str, width: int | None = None) -> str:
    """Spells out control characters, and cuts the middle from text that is over `width`."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    if width is None or len(text) <= width:
        return text
    tail = (width - 2) // 2
    return f"{text[: width - 2 - tail]}..{text[-tail:]}"
