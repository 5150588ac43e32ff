"""The three ways in which a sweep goes wrong."""

from .._scripts import Refusal

__all__ = ["Failure", "Misuse", "Refusal"]


class Failure(Exception):
    """One candidate got no score, and the sweep goes on. The first line says why, and any others give detail."""


class Misuse(Exception):
    """The sweep was asked for something unclear or impossible: exit status 2."""
