import pytest

from adaptrain.launch._hosts import (
    Host,
    parse_discovered_hosts,
    parse_host_file,
    parse_host_list,
    place_ranks,
)

HOSTS = [Host("a", 2), Host("b", 2), Host("c", 1)]
TEXT = "a slots=2\nb:2\nc\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode() + b"\x1a",
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.strip().encode(),
        "# Größe\n\n  a\tslots = 2 # fast\n\t\nb : 2\nc#slow\n".encode("latin-1"),
        "a\u00a0slots=2\n\ufeffb:2\nc".encode(),
        b"a SLOTS=2 max_slots=8\nb max-slots=2\nc\n",
        b"a\na\nb\nc\nb\n",
    ],
)
def test_host_files_are_read_as_people_write_them(content):
    assert parse_host_file(content) == HOSTS
    assert parse_discovered_hosts(content, 1) == HOSTS


@pytest.mark.parametrize("text", ["a:2,b:2,c", "a:2,b:2,c:1,", " a:2, b:2 ,,c", "a,a,b:2,c"])
def test_host_lists_are_read_as_people_write_them(text):
    assert parse_host_list(text) == HOSTS


def test_addresses_and_logins_are_hosts():
    assert parse_host_list("10.0.0.1:2,me@gpu-1.example:3,[fd00::1]:4,fd00::2") == [
        Host("10.0.0.1", 2),
        Host("me@gpu-1.example", 3),
        Host("fd00::1", 4),
        Host("fd00::2", 1),
    ]


@pytest.mark.parametrize(
    "line",
    ["b:two", "b:0", "b:-1", "b:", ":2", "b slots=", "b slot=2", "b c", "b:2:3", "-v", "b;c"],
)
def test_a_bad_line_is_named_by_number(line):
    with pytest.raises(ValueError, match=f"line 4: '{line}'"):
        parse_host_file(f"# hosts\r\n\r\na:2\r\n{line}\r\nc\r\n".encode())


def test_a_file_of_comments_is_refused():
    with pytest.raises(ValueError, match="names no host"):
        parse_host_file(b"# a:2\n")


def test_a_discovery_script_may_list_nothing_and_leave_out_slots():
    assert parse_discovered_hosts(b"", 4) == []
    assert parse_discovered_hosts(b"a\nb:1\nc:0\n::1", 4) == [
        Host("a", 4),
        Host("b", 1),
        Host("::1", 4),
    ]


def test_an_endless_line_is_not_quoted_whole():
    with pytest.raises(ValueError, match=r"^line 1: 'a{40}'\.\.\. is too long for a host\.$"):
        parse_discovered_hosts(b"a" * 100_000, 1)


def test_hosts_are_filled_in_order_and_spare_ones_left_out():
    placements = place_ranks([Host("localhost", 2), Host("me@b", 2), Host("me@c", 1)], 3)

    assert [(one.host, list(one.ranks), one.is_local) for one in placements] == [
        ("localhost", [0, 1], True),
        ("me@b", [2], False),
    ]
