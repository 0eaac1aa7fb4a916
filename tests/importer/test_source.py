import pytest

from gpufleet.api.errors import InputError
from gpufleet.importer.source import Source
from tests.support import gpufleet


def test_whatever_is_not_taken_is_named():
    spec = {
        "Driver": {"Version": 570, "enabled": "True", "typo": False, "empty": "", "old": {"a": 1, "b": 2}},
        "queues": [{"name": "q", "extra": 0}],
    }
    source = Source({"kind": "X", "metadata": {"name": "x", "uid": "1"}, "spec": spec, "status": {"a": 1}}, "f")
    driver = source.section("spec.driver")
    assert (driver.take("version", str), driver.take("enabled", bool), driver.take("empty", str, "d")) == (
        "570",
        True,
        "d",
    )
    driver.drop("old", "retired")
    driver.take("old.a", int)
    assert [each.take("name", str) for each in source.sections("spec.queues")] == ["q"]
    assert source.remarks() == [
        "f: not carried over: spec.Driver.typo, spec.queues[0].extra: gpufleet has no such setting",
        "f: not carried over: spec.Driver.old.b: retired",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": {"b": "maybe"}}, "f: a.b: Expected bool"),
        ({"a": 3}, "f: a: expected `key: value` lines"),
        ({"a": {"b": True, "B": False}}, "f: a.b is given as b and as B"),
    ],
)
def test_wrong_or_ambiguous_values_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        Source(data, "f").take("a.b", bool)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "nothing to import"), ("kind: Pod", "Pod: not carried over"), ("colour: red", "say whose with --vendor")],
)
def test_the_command_refuses_what_no_vendor_wrote(text, message):
    done = gpufleet("import", "-", input=text)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
