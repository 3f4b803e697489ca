"""The policy itself. Nothing here opens a connection."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkback import ForkbackError, Permissions
from forkback.trace import hosts
from forkback.trace.permissions import Access, widened
from tests.support.properties import untimed

CLOSED = """0.0.0.0 127.0.0.1 127.9.9.9 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
224.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%lo fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:a00:1
64:ff9b::a9fe:a9fe 2002:7f00:1::"""


def allows(rules, host, port, address):
    return hosts.allows(rules, host, port, address, public=hosts.is_public(address))


def test_only_public_addresses_are_open_by_default():
    assert [each for each in CLOSED.split() if allows(["public"], "x.example", 80, each)] == []
    for address in ("198.51.100.7", "172.32.0.1", "2001:db8::1", "::ffff:198.51.100.7"):
        assert allows(["public"], "x.example", 80, address)


@pytest.mark.parametrize(
    ("rule", "host", "port", "address", "allowed"),
    [
        ("db.example", "DB.example.", 5432, "10.0.0.5", True),
        ("db.example", "mydb.example", 80, "198.51.100.7", False),
        ("*.example", "a.b.example", 80, "198.51.100.7", True),
        ("*.example", "anexample", 80, "198.51.100.7", False),
        ("localhost:80", "localhost", 81, "127.0.0.1", False),
        ("10.0.0.0/8", "10.2.3.4", 22, "10.2.3.4", True),
        ("[::1]:80", "::1", 80, "::1", True),
        ("public/db.example", "db.example", 80, "10.0.0.5", False),
    ],
)
def test_a_named_host(rule, host, port, address, allowed):
    assert allows([rule], host, port, address) == allowed


def test_an_unlisted_name_is_not_even_looked_up():
    assert not hosts.may_look_up(["a.example", "10.0.0.0/8"], "secret.b.example", 80)


def test_narrowing_to_a_name_opens_no_private_address():
    rules = Permissions().narrowed(Permissions(network=["db.example"])).hosts
    assert allows(rules, "db.example", 80, "198.51.100.7")
    assert not allows(rules, "db.example", 80, "10.0.0.5")
    assert not allows(rules, "other.example", 80, "198.51.100.7")


@pytest.mark.parametrize(
    ("present", "wanted", "named"),
    [
        ({}, {"network": ["localhost:80"]}, "localhost:80"),
        ({}, {"network": ["10.0.0.0/7"]}, "10.0.0.0/7"),
        ({}, {"read_only": [os.path.realpath(os.path.expanduser("~/.ssh"))]}, "ssh is hidden"),
        ({}, {"env": ["TOKEN"]}, "TOKEN"),
        ({"network": "none"}, {"network": "public"}, "public"),
        ({"read_only": ["/a"]}, {"read_write": ["/a/b"]}, "/a/b is read-only"),
        ({"memory": "1G"}, {"memory": "2G"}, "memory"),
    ],
)
def test_widening_is_refused_by_name(present, wanted, named):
    with pytest.raises(ForkbackError, match=f"only be narrowed.*{named}"):
        Permissions(**present).narrowed(Permissions(**wanted))


@pytest.mark.parametrize(
    "bad",
    [
        {"network": "https://example.com/x"},
        {"network": ["none", "a.example"]},
        {"network": "a.example:0"},
        {"network": False},
        {"hidden": [""]},
        {"env": ["A=secret"]},
        {"memory": "lots"},
        {"disk": 0},
        {"processes": "2G"},
    ],
)
def test_nonsense_is_refused(bad):
    with pytest.raises(ForkbackError) as refusal:
        Permissions(**bad)
    assert "secret" not in str(refusal.value)


PATHS = ["/", "/a", "/a/b", "/a/b/c", "/a-b", os.path.expanduser("~/.ssh/config")]
SOME_PATHS = st.lists(st.sampled_from(PATHS), max_size=2)
HOSTS = ["public", "a.example", "*.example", "a.example:80", "10.0.0.0/8", "10.0.0.5:80"]
ANY = st.builds(
    Permissions,
    **dict.fromkeys(Access.__members__, SOME_PATHS),
    network=st.none() | st.lists(st.sampled_from(HOSTS), max_size=3),
)


@untimed
@given(ANY, ANY)
def test_within_gives_exactly_the_lesser_of_both(first, second):
    met = first.within(second)
    for path in PATHS:
        assert met.access(path) == min(first.access(path), second.access(path))
    for host in ("a.example", "b.example", "10.0.0.5"):
        for target in ((host, port, to) for port in (80, 81) for to in ("10.0.0.5", "192.0.2.1")):
            if allows(met.hosts, *target):
                assert allows(first.hosts, *target) and allows(second.hosts, *target)


def test_widening_adds_what_is_named_and_nothing_else():
    held = Permissions(
        read_only=["/w", "/r"], hidden=["/w/key"], network=["public/a.example"], memory=5, disk=5
    )
    wanted = Permissions(
        read_write=["/w"], read_only=["/open"], network=["a.example"], memory=9, disk=1, processes=1
    )
    assert widened(held, wanted) == Permissions(
        read_only=["/r"], hidden=["/w/key"], network=["a.example"], memory=9, disk=5
    )
    assert widened(held, wanted).within(held).hosts == held.hosts
    assert widened(Permissions(), Permissions(network=["db"])).hosts == ("public", "db")
    home = os.path.realpath(os.path.expanduser("~"))
    shown = widened(Permissions(hidden=[home]), Permissions(read_only=[home]))
    assert (shown.access(home), shown.access(f"{home}/.ssh")) == (Access.read_only, Access.hidden)
