"""Conversions to and from other libraries' arrays. A library is imported only when its array is asked for."""
