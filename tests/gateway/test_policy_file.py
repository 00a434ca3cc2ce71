import re
from pathlib import Path

import pytest

from gateway.errors import InvalidPolicy
from gateway.policy import Request, decide
from gateway.policy_file import read_policy

EXAMPLE = Path(__file__).parents[2] / "docs/deny-by-default.toml"
TEXT = EXAMPLE.read_text()
RULE = 'version = 1\n\n[[default]]\naction = "deny"\nhosts = ["a.test"]\n\n[[default]]\n'


def read(tmp_path, data):
    (tmp_path / "policy.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_policy(tmp_path / "policy.toml")


def test_the_example_denies_by_default():
    policy = read_policy(EXAMPLE)
    assert decide(policy, (), Request("packages.example.com", None, 443, "GET")).action == "allow"
    assert decide(policy, (), Request("packages.example.com", None, 443, "PUT")).action == "deny"
    assert decide(policy, (), Request("git.example.com")).action == "deny"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("example.com", "Example.COM.").replace('"allow"', '"Allow"').replace("GET", "get"),
        TEXT.replace("[[bounds]]", "[[Bounds]]", 1)
        .replace("hosts =", "Hosts =")
        .replace("git-token", "GIT-token"),
        TEXT.replace("[443]", '"443"'),
    ],
    ids=range(7),
)
def test_other_spellings_read_the_same(tmp_path, data):
    assert read(tmp_path, data) == read_policy(EXAMPLE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "must start with `version = 1`"),
        ("version = 2", "version 2 is unknown"),
        ("version = 1\ndefault = [oops]", "line 2, column 12"),
        (b"version = 1\n# caf\xe9", "line 2 is not UTF-8"),
        ("version = 1\n[[bound]]", "unknown key 'bound'; did you mean bounds?"),
        ("version = 1\n[default]", "line 2: default: expected a list of rules"),
        (RULE + 'action = "allow"', "line 7: default rule 2: a rule needs hosts or cidrs"),
        (RULE + 'action = "allow"\nhost = "b.test"', "line 7: default rule 2: unknown key 'host'"),
        (
            RULE + 'action = "allow"\nhosts = "b.test"\nports = [0]',
            "default rule 2, ports: '0' is not a port",
        ),
        (RULE + 'action = "allow"\nhosts = "b.test"\npaths = []', "paths: the list is empty"),
        (RULE + 'action = "allow"\nhosts = "b.test"\npaths = ["/a/../b"]', "is not a plain path"),
        ("version = 1\n[limits]\nconnections = 0", "line 2: limits, connections: expected a whole number"),
        ('version = 1\n[upstream]\nca_file = "policy.toml"', "holds no PEM certificate"),
        ("version = 1\na = " + "[" * 5000, "nested too deeply"),
        (TEXT.encode("utf-16-le"), "as UTF-16 and UTF-32 do"),
        (RULE + "action = \u201callow\u201d", "U+201C LEFT DOUBLE QUOTATION MARK"),
        ("version\u00a0= 1", "U+00A0 NO-BREAK SPACE"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=range(18),
)
def test_a_wrong_file_is_refused_with_the_place_and_the_cause(tmp_path, data, message):
    with pytest.raises(InvalidPolicy, match=f"policy.toml: .*{re.escape(message)}"):
        read(tmp_path, data)
