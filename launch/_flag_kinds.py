"""The kinds of value that the launcher's flags take."""

import math
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adaptrain.launch._hosts import parse_host_list

if TYPE_CHECKING:
    Kind = click.ParamType[Any]
else:  # Older versions of click take no argument there.
    Kind = click.ParamType


class Parsed(Kind):
    """A value that a function reads, or refuses with a ValueError that quotes it."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def number(name: str, kind: type[float], low: float = 0, high: float = math.inf) -> Parsed:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high and kind(value) == value):
            noun = "whole number" if kind is int else "number"
            span = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
            raise ValueError(f"it is {text!r}, but must be a {noun} {span}.")
        return int(value) if value.is_integer() else value

    return Parsed(name, parse)


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}.") from None


def _check_hosts(text: str) -> str:
    parse_host_list(text)
    return text


def _expand_path(text: str) -> str:
    """No shell expands the ``~`` in a config file, or the one in ``--flag=~/path``."""
    if not text:
        raise ValueError("the path is empty.")
    return os.path.expanduser(text)


def _find_file(text: str) -> Path:
    path = Path(_expand_path(text))
    if path.is_dir() or not path.exists():
        raise ValueError(f"{text!r} {'is a directory' if path.is_dir() else 'does not exist'}.")
    return path.resolve()


class OpenedFile(click.File):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


COUNT = number("n", int)
RANKS = number("n", int, 1)
SECONDS = number("seconds", float)
PATH = Parsed("path", _expand_path)
WORDS = Parsed("text", _split_words)
HOSTS = Parsed("host:slots,...", _check_hosts)
EXISTING_FILE = Parsed("file", _find_file)
