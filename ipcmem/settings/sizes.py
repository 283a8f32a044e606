"""Byte counts as people write and read them."""

import operator
import re
from fractions import Fraction

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "KMGT"
_NUMBER = r"\d+(?:_\d+)*(?:\.\d*)?|\.\d+"
_PREFIX = r"[KMGT]I?|KILO|KIBI|MEGA|MEBI|GIGA|GIBI|TERA|TEBI"
_SIZE = re.compile(rf"({_NUMBER}) ?({_PREFIX})?(?:B|BYTES?)?", re.ASCII)


def parse_size(value: object, what: str = "size", least: int = 1) -> int:
    """A number of bytes. K, M, G and T count in 1024s, with or without "iB" or "B", and spelt out too."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(" ".join(value.upper().split()))
        if match is None:
            raise ValueError(f'{what} {value!r} is not a size: write it like "8GiB", "1.5 MiB" or 4096')
        number = Fraction(match[1].replace("_", ""))
        if not match[2] and number.denominator != 1:
            raise ValueError(f'{what} {value!r} is not a whole number of bytes: add a unit, like "GiB"')
        size = int(number * 1024 ** (_PREFIXES.index(match[2][0]) + 1 if match[2] else 0))
    elif isinstance(value, float) and value.is_integer():
        size = int(value)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        size = operator.index(value)
    else:
        raise TypeError(f'{what} must be a whole number of bytes or a string like "8GiB", not {value!r}')
    if not least <= size < 1 << 62:
        raise ValueError(f"{what} {value!r} must be at least {format_size(least)} and less than 2**62")
    return size


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{size} B"
    return f"{size / 1024**power:.2f}".rstrip("0").rstrip(".") + f" {_PREFIXES[power - 1]}iB"
