"""Showing text that comes from files or their names."""


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
