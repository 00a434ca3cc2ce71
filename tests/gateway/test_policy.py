"""The policy function. No packet is sent."""

from ipaddress import ip_address

import pytest

from gateway.errors import InvalidPolicy, UnsupportedOption
from gateway.policy import Policy, Request, decide
from gateway.policy.names import parse_authority, parse_host
from gateway.policy.options import parse_options
from gateway.policy_file import parse_policy

PUBLIC = ip_address("11.22.33.44")
OTHER = ip_address("11.22.34.44")

CLOSED = """
0.0.0.0 0.1.2.3 127.0.0.1 127.255.0.9 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 169.254.0.22
169.254.169.254 169.254.170.2 168.63.129.16 100.100.100.200 192.0.0.192 198.18.0.1 203.0.113.1 224.0.0.1
240.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fc00::1 fd00:ec2::254 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1
::ffff:169.254.169.254 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1
"""


def verdict(request, policy="", own=(), **network):
    decision = decide(parse_policy(f"version = 1\n{policy}"), parse_options(network).rules, request, own)
    return f"{decision.action} by {decision.rule}"


def get(host, path="/", address=PUBLIC, port=443, method="GET"):
    return Request(host, address, port, method, path)


def stream(address, port=443):
    return Request(address=ip_address(address), port=port)


@pytest.mark.parametrize("address", CLOSED.split())
def test_closed_addresses_are_refused_whatever_the_sandbox_asks(address):
    for request in (stream(address), get("a.test", address=ip_address(address))):
        assert verdict(request, allowOut=[address, "a.test", "0.0.0.0/0"]) == "deny by allow_private"


@pytest.mark.parametrize("address", [PUBLIC, "172.32.0.1", "100.128.0.1", "2a00::1", f"64:ff9b::{PUBLIC}"])
def test_out_of_the_box_public_addresses_are_allowed(address):
    assert decide(Policy(), (), stream(address)).action == "allow"


def test_only_the_operator_opens_closed_addresses_and_the_worst_only_by_name():
    own = {PUBLIC, ip_address("10.0.0.5")}
    wide = 'allow_private = ["0.0.0.0/0", "::/0"]'
    assert verdict(stream("10.0.0.6"), wide, own) == "allow by public addresses"
    for address in (PUBLIC, "10.0.0.5", "169.254.169.254", "fd00:ec2::254", "127.0.0.1", "0.0.0.0", "::1"):
        assert verdict(stream(address), wide, own) == "deny by allow_private"
        assert verdict(stream(address), f'allow_private = ["{address}"]', own) == "allow by public addresses"
    assert verdict(stream(f"::ffff:{PUBLIC}"), own=own) == "deny by allow_private"
    assert verdict(stream("10.0.0.6"), wide, allowOut=["a.test"]) == "deny by not in allowOut"


@pytest.mark.parametrize(
    ("network", "request_", "expected"),
    [
        ({"allowOut": ["a.test"]}, get("a.test"), "allow by allowOut"),
        ({"allowOut": ["a.test"]}, get("b.a.test"), "deny by not in allowOut"),
        ({"allowOut": ["a.test"]}, stream(PUBLIC), "deny by not in allowOut"),
        ({"allowOut": ["a.test"]}, Request("a.test", PUBLIC, 443), "deny by not in allowOut"),
        ({"allowOut": ["*.a.test"]}, get("c.b.a.test"), "allow by allowOut"),
        ({"allowOut": ["*.a.test"]}, get("a.test"), "deny by not in allowOut"),
        ({"allowOut": ["*.a.test"]}, get("ba.test"), "deny by not in allowOut"),
        ({"allowOut": ["11.22.33.0/24"]}, stream(PUBLIC), "allow by allowOut"),
        ({"allowOut": ["11.22.33.0/24"]}, Request("a.test"), "deny by not in allowOut"),
        ({"allowOut": [str(PUBLIC)], "denyOut": ["11.0.0.0/8"]}, stream(PUBLIC), "allow by allowOut"),
        ({"allowOut": ["a.test"], "denyOut": ["11.22.33.0/24"]}, stream(OTHER), "allow by public addresses"),
        ({"denyOut": ["11.22.33.0/24"]}, get("a.test"), "deny by denyOut"),
        ({"denyOut": ["11.22.33.0/24"]}, stream(f"::ffff:{PUBLIC}"), "deny by denyOut"),
        ({"denyOut": ["0.0.0.0/0"]}, stream("2a00::1"), "deny by denyOut"),
        ({"allow_internet_access": False}, Request("a.test"), "deny by allow_internet_access"),
        ({"allow_internet_access": False, "allowOut": ["a.test"]}, get("a.test"), "allow by allowOut"),
        (
            {"allowOut": None, "egressProxy": None, "dnsServers": []},
            get("a.test"),
            "allow by public addresses",
        ),
    ],
)
def test_e2bs_options(network, request_, expected):
    assert verdict(request_, **network) == expected


BOUNDS = """
default = []
bounds = [
  {name = "no admin", action = "deny", hosts = ["a.test"], paths = ["/admin/*"]},
  {name = "writes", action = "ask", hosts = ["a.test"], methods = ["POST"]},
  {name = "sites", action = "allow", hosts = ["*.test"], ports = [443, "8000-8099"]},
]
"""


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (get("a.test"), "allow by allowOut"),
        (get("a.test", port=8099), "allow by allowOut"),
        (get("a.test", port=8100), "deny by bounds"),
        (get("a.test", method="post"), "ask by writes"),
        (get("a.test", "/administrator"), "allow by allowOut"),
        (get("b.test", "/@scope%2fname"), "allow by allowOut"),
        (get("a.example"), "deny by bounds"),
        (Request("a.test"), "ask by writes"),
        (Request("a.test", PUBLIC, 443), "deny by no admin"),
        (stream(PUBLIC), "deny by bounds"),
    ],
)
def test_bounds_cap_the_widest_grant(request_, expected):
    assert verdict(request_, BOUNDS, allowOut=["0.0.0.0/0"]) == expected
    assert verdict(request_, BOUNDS) == "deny by default"


@pytest.mark.parametrize(
    "path",
    [
        r"/admin",
        r"/admin/",
        r"/ADMIN/x",
        r"/%61dmin/x",
        r"//admin/x",
        r"/./admin/x",
        r"/x/../admin/x",
        r"/x/%2e%2E/admin/x",
        r"/x/..;/admin/x",
        r"/x/%252e%252e/admin/x",
        r"/x%2f..%2fadmin/x",
        r"/x\..\admin/x",
        r"/admin;a/x",
        r"/admin%00/x",
        r"/x/%c0%ae%c0%ae/admin/x",
        r"/x/..%20/admin/x",
        r"/%u0061dmin/x",
        r"/x/%ef%bc%8e%ef%bc%8e/admin/x",
    ],
)
def test_no_spelling_of_a_path_escapes_a_rule(path):
    assert verdict(get("a.test", path), BOUNDS, allowOut=["a.test"]) == "deny by no admin"
    rules = [{"name": "x", "action": "allow", "hosts": ["a.test"], "paths": ["/x/*"]}]
    assert verdict(get("a.test", path), egressRules=rules).startswith("deny")
    assert verdict(get("a.test", "/x/.well-known/a%20b"), egressRules=rules) == "allow by x"


@pytest.mark.parametrize(
    ("spellings", "form"),
    [
        (["Example.TEST", "example.test.", "\uff45xample\u3002test"], "example.test"),
        (["BÜCHER.test", "bu\u0308cher.test", "XN--BCHER-KVA.test"], "xn--bcher-kva.test"),
        (["faß.test"], "xn--fa-hia.test"),
        (["2130706433", "0x7f.1", "0177.0.0.01", "127.1.", "[::ffff:7f00:1]"], ip_address("127.0.0.1")),
    ],
)
def test_hosts_have_one_form(spellings, form):
    assert {parse_host(spelling) for spelling in spellings} == {form}
    assert {parse_authority(f"{spelling}:080") for spelling in spellings} == {(form, 80)}


@pytest.mark.parametrize(
    "text",
    [
        "",
        ".",
        "a..b",
        "a.test..",
        "a b",
        "a\0.b",
        "a@b",
        "a%2eb",
        "1.2.3.4.5",
        "a.1",
        "a:0",
        "a:1:2",
        "a" * 64,
    ],
)
def test_what_is_not_a_host(text):
    with pytest.raises(ValueError):
        parse_authority(text)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"allowOut": ["https://a.test/"]}, "no scheme, port or path"),
        ({"allowOut": ["a.*.test"]}, "only at the start"),
        ({"allowOut": ["*"]}, "0.0.0.0/0"),
        ({"allowOut": ["010.0.0.1"]}, "not an address"),
        ({"allowOut": ["a.test; drop"]}, "not a host name"),
        ({"allowOut": [["a.test"]]}, "expected text"),
        ({"allowOut": ["a.test"] * 1001}, "the limit is 1000"),
        ({"denyOut": ["10.0.0.1/8"]}, "write 10.0.0.1 or 10.0.0.0/8"),
        ({"egressProxy": {"address": "proxy.test"}}, "HOST:PORT"),
        ({"egressProxy": {"address": "a:1", "tls": {"enabled": True, "caCert": "x"}}}, "no PEM certificate"),
        ({"alowOut": []}, "did you mean allowOut"),
        ({"rules": {"a.test": [], "A.test.": []}}, "given twice"),
        ({"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}, "sets Host itself"),
        (
            {"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.secret.a}"}}}]}},
            "a placeholder reads",
        ),
        ({"egressRules": [{"action": "allow", "hosts": ["*.test"], "passthrough": True}]}, "exact hosts"),
    ],
)
def test_wrong_options_name_the_cause(network, message):
    with pytest.raises(InvalidPolicy, match=message):
        parse_options(network)


@pytest.mark.parametrize(
    "network",
    [
        {"dnsServers": ["192.0.2.1"]},
        {"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.identity.tokens.a}"}}}]}},
    ],
)
def test_no_option_is_accepted_and_ignored(network):
    with pytest.raises(UnsupportedOption, match="not supported"):
        parse_options(network)
