"""``horovodrun``'s YAML file, whose keys are flags, on their own or in Horovod's sections.

The file is read as far as YAML's nodes, which know their lines and keep their text. The flags'
own types then read that text, so a value means the same here as on the command line.
"""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import click
import yaml

from adaptrain.launch._flag import Flag
from adaptrain.launch._flags import FLAGS
from adaptrain.launch._text import UNDECODABLE, decode_lines

# What each section's name stands for at the start of a flag's.
_SECTIONS = {
    "params": "",
    "autotune": "autotune_",
    "timeline": "timeline_",
    "stall_check": "stall_check_",
    "library_options": "",
    "logging": "log_",
}
_CONTROLLERS = ("gloo", "mpi", "jsrun")
_FORMER_KEYS = {"ccl_bgt_affinity": "thread_affinity", "mlsl_bgt_affinity": "thread_affinity"}
_COMMA_SEPARATED = ("hosts", "network_interfaces")
# Flags that answer one question. Any of them on the command line outranks all of them here.
_RIVALS = (("hosts", "hostfile", "host_discovery_script"), _CONTROLLERS)
_NULL = "tag:yaml.org,2002:null"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


def _normalise(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_").lower()


# Each spelling's flag, and whether that spelling turns the flag off.
_KEYS = {
    _normalise(spelling): (flag, spelling in flag.secondary_opts)
    for flag in FLAGS
    for spelling in (*flag.opts, *flag.secondary_opts)
    if len(spelling) > 2 and flag.name != "config_file"
}


class _Refusal(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class _Entry:
    key: str
    flag: Flag
    negated: bool
    node: yaml.Node
    line: int

    def value(self) -> object:
        context = click.get_current_context(silent=True)
        try:
            if self.flag.nargs > 1:
                items = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
                return tuple(self.flag.type(self._text(item), None, context) for item in items)
            value = self.flag.type(self._joined_text(), None, context)
        except click.BadParameter as error:
            raise _Refusal(self.line, f"{self.key}: {error.message}") from None
        if self.flag.multiple:
            return (value,)
        return not value if self.negated else value

    def _joined_text(self) -> str:
        if isinstance(self.node, yaml.SequenceNode) and self.flag.name in _COMMA_SEPARATED:
            return ",".join(map(self._text, self.node.value))
        return self._text(self.node)

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise _Refusal(_line(node), f"{self.key} takes plain values, not {_describe(node)}.")
        text = str(node.value).strip() if node.style in ("|", ">") else str(node.value)
        is_plain = not node.style
        if UNDECODABLE in text:
            complaint = "is not valid UTF-8. Save the file as UTF-8."
        elif re.search(r"[\x00-\x08\ud800-\udfff]", text):
            complaint = f"has an unusable character: {text!r}. Put backslashes in single quotes."
        elif is_plain and text.startswith(tuple(_CURLY_QUOTES)):
            complaint = f"is in curly quotes: {text}. Use straight ones."
        elif is_plain and node.end_mark.line > node.start_mark.line and self._is_one_word():
            complaint = f"runs on into the next line: {text!r}. Check that line, or add quotes."
        else:
            # Paths and variables get the file's own bytes, whatever the locale.
            return os.fsdecode(text.encode())
        raise _Refusal(_line(node), f"{self.key} {complaint}")

    def _is_one_word(self) -> bool:
        return self.flag.name not in (*_COMMA_SEPARATED, "mpi_args", "binding_args")


def add_config(given: Mapping[str, Any], file: BinaryIO) -> dict[str, Any]:
    """What the command line has ``given``, and what the file adds to that."""
    decided = {*given, *(name for names in _RIVALS if given.keys() & names for name in names)}
    try:
        entries = _read_entries(file.read())
        added = {name: entry.value() for name, entry in entries.items() if name not in decided}
    except _Refusal as refusal:
        raise ValueError(f"{file.name}: {refusal}") from None
    return {**added, **given}


def _read_entries(content: bytes) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for document in _compose(content):
        for entry in _walk(document, section=None):
            if (first := entries.setdefault(str(entry.flag.name), entry)) is not entry:
                cause = f"{entry.key} was already set on line {first.line}. Remove one of the two."
                raise _Refusal(entry.line, cause)
    return entries


def _compose(content: bytes) -> list[yaml.Node]:
    lines = decode_lines(content)
    text = "\n".join(map(_plain_spaces, lines))
    try:
        return list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _Refusal(line, f"YAML forbids the character U+{error.character:04X}.") from None
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        line = min(marks[-1], len(lines))
        start = f", {error.context} from line {marks[0]}" if marks[0] < marks[-1] else ""
        tabbed = [number for number, one in enumerate(lines[:line], 1) if re.match(r" *\t+\w", one)]
        advice = (
            f"Line {tabbed[-1]} is indented with a tab: use spaces throughout."
            if tabbed
            else "Check the indentation, the quotes, and that a space follows each key's colon."
        )
        cause = f"{lines[line - 1].strip()!r} is not valid YAML here: {error.problem}{start}."
        raise _Refusal(line, f"{cause} {advice}") from None


def _plain_spaces(line: str) -> str:
    """PyYAML takes no tab around a value, and text from a web page has no-break spaces."""
    if line.lstrip().startswith("#"):
        return ""
    around_values = r"^\s*(-\s+|[\w-]+\s*:\s+)?|\s+(#|$)"
    return re.sub(around_values, lambda found: found[0].expandtabs(), re.sub(r"[^\S\t]", " ", line))


def _walk(node: yaml.Node, section: str | None) -> Iterator[_Entry]:
    if node.tag == _NULL:
        return
    if not isinstance(node, yaml.MappingNode):
        raise _Refusal(
            _line(node), f"expected 'key: value', with the space, but found {_describe(node)}."
        )
    for key_node, value in node.value:
        line = _line(key_node)
        if not isinstance(key_node, yaml.ScalarNode):
            raise _Refusal(line, f"a key must be a name, not {_describe(key_node)}.")
        key = _normalise(key_node.value)
        is_switch = key in _KEYS and isinstance(value, yaml.ScalarNode)  # As in `autotune: true`.
        if section is None and key in _SECTIONS and not is_switch:
            yield from _walk(value, key)
        elif key == "controller":
            if value.tag != _NULL:
                yield _controller(value, line)
        else:
            flag, negated = _look_up(key, section, line)
            if value.tag != _NULL:
                yield _Entry(f"{section}.{key}" if section else key, flag, negated, value, line)


def _controller(node: yaml.Node, line: int) -> _Entry:
    name = node.value.lower() if isinstance(node, yaml.ScalarNode) else ""
    name = {"js": "jsrun"}.get(name, name)
    if name not in _CONTROLLERS:
        raise _Refusal(line, f"controller is {_describe(node)}, but must be gloo, mpi or js.")
    return _Entry(
        "controller",
        *_KEYS[name],
        yaml.ScalarNode("", "true", node.start_mark, node.start_mark),
        line,
    )


def _look_up(key: str, section: str | None, line: int) -> tuple[Flag, bool]:
    prefix = _SECTIONS[section] if section else ""
    known = {name.removeprefix(prefix): name for name in _KEYS if name.startswith(prefix)}
    if (switch := prefix.removesuffix("_")) in _KEYS:
        known["enabled"] = switch
    name = known.get(key) or _FORMER_KEYS.get(key, key)
    if name in _KEYS:
        return _KEYS[name]
    choices = [*known] if section else [*known, *_SECTIONS, "controller"]
    if guesses := difflib.get_close_matches(key, choices, 1, 0.8):
        advice = f"Did you mean {guesses[0]!r}?"
    elif prefix:
        advice = f"It has {', '.join(sorted(known))}."
    else:
        advice = "Check its spelling and its indentation."
    raise _Refusal(line, f"{section or 'the file'} cannot have the key {key!r}. {advice}")


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return repr(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a group of keys"


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
