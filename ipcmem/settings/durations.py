"""Lengths of time as people write them."""

import re

_LONGEST = 100
_UNITS = {
    0.001: "ms msec millisecond",
    1: "s sec second",
    60: "m min minute",
    3600: "h hr hour",
    86400: "d day",
    604800: "w week",
}
_SECONDS = {word: seconds for seconds, words in _UNITS.items() for word in words.split()}
_SECONDS |= {word + "s": seconds for word, seconds in _SECONDS.items() if len(word) > 1}
_TERM = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([a-z]+) ?", re.ASCII)


def parse_duration(text: str, what: str, needs_unit: bool = False) -> float:
    """In seconds, from the likes of "90 s", "10min", "1.5h" and "1h 30m". A bare number counts seconds."""
    tidy = " ".join(text.lower().split()) if len(text) <= _LONGEST else ""
    try:
        seconds = float(tidy)
        is_valid = seconds == 0 or (seconds > 0 and not needs_unit)
    except ValueError:
        terms = _TERM.findall(tidy)
        is_valid = bool(terms) and not _TERM.sub("", tidy) and all(unit in _SECONDS for _, unit in terms)
        seconds = sum(float(number) * _SECONDS.get(unit, 0) for number, unit in terms)
    if not is_valid:
        kind = "an age" if needs_unit else "a duration"
        raise ValueError(f"{what} {text[:_LONGEST]!r} is not {kind}: write it like 90s, 10min, 1.5h or 1d")
    return seconds
