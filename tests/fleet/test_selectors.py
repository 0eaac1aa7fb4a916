"""Device selectors, as Kubernetes' DRA environment evaluates them."""

import re
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.fleet.why import cel, string_selectors
from gpufleet.fleet.why.selectors import Selection, facts_of
from gpufleet.kube.types.dra import Attribute, Device
from tests.properties import seeded

OWN, MEMORY = "device.attributes['a']", "device.capacity['a'].memory"


def device(uuid="GPU-1"):
    attributes = {
        "type": {"string": "gpu"},
        "uuid": {"string": uuid},
        "productName": {"string": "NVIDIA H100"},
        "index": {"int": 3},
        "integrated": {"bool": False},
        "driverVersion": {"version": "580.95.5"},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
        "links": {"ints": [1, 2]},
    }
    fields = {"name": "gpu-0", "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}}
    return facts_of("a", msgspec.convert(fields, Device))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"{MEMORY}.compareTo(quantity('40Gi')) >= 0", True),
        (f"{MEMORY}.isGreaterThan(quantity('81920Mi'))", False),
        (f"{MEMORY}.isLessThan(quantity('86G')) && {MEMORY} == quantity('81920Mi')", True),
        (f"{MEMORY}.sub(quantity('79Gi')).add(1).asInteger() == 1073741825", True),
        (f"{MEMORY}.asApproximateFloat() < 8e10", False),
        (f"{OWN}.driverVersion.isGreaterThan(semver('580.100.0'))", False),
        (f"{OWN}.driverVersion.compareTo(semver('580.95.5-rc.1')) == 1", True),
        (f"{OWN}.driverVersion == semver('580.95.5+build') && {OWN}.driverVersion.minor() == 95", True),
        ("semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))", True),
        (f"cel.bind(gpu, {OWN}, gpu.index < 4 && !gpu.integrated)", True),
        (f"cel.bind(gpu, {OWN}, cel.bind(n, gpu.index, n > 3 || gpu.type == 'mig'))", False),
        (f"{OWN}.productName.lowerAscii().matches('^.*h100.*$')", True),
        ("device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')", True),
        (f"device.driver == 'a' &&\n {OWN}.type != 'integrated' // not a processor's", True),
        (f"{OWN}['type'] == 'x && y' || device.driver == 'b'", False),
        (f"{OWN}.?type.orValue('') == 'gpu' && {OWN}.?absent.orValue('') == ''", True),
        (f"{OWN}.?absent.hasValue() || 'absent' in {OWN} || has({OWN}.absent)", False),
        (f"has({OWN}.uuid) && '.?x'.size() == 3", True),
        ("'type' in device.attributes['unknown']", False),
        (f"{OWN}.exists(name, name.endsWith('Name')) && size({OWN}) == 7", True),
        ("(device.driver == 'b') == (device.driver == 'c')", True),
        # What cannot be evaluated rules nothing out, unless the rest decides.
        (f"{OWN}.memroy == 'x'", None),
        (f"1 in {OWN}.links", None),
        (f"{OWN}.type.isGreaterThan('a')", None),
        ("isURL(device.driver)", None),
        ("isURL(device.driver) && device.driver == 'b'", False),
        ("isURL(device.driver) ? true : false", None),
        (f"{OWN}[?'type'].hasValue()", None),
        pytest.param("(" * 5000 + "device.driver == 'b'" + ")" * 5000, None, id="deep"),
        pytest.param("[0,1,2,3,4,5,6,7,8,9].all(n, " * 6 + "true" + ")" * 6, None, id="costly"),
    ],
)
def test_a_published_device(expression, expected):
    assert Selection((expression,)).matches(device(), complete=True) is expected


@pytest.mark.parametrize(
    "test", [f"has({OWN}.type)", f"'type' in {OWN}", f"{OWN}.?type.hasValue()", f"size({OWN}) > 1", f"{OWN}.type == ''"]
)
def test_a_fact_that_is_not_known_is_not_taken_to_be_absent(test):
    assert Selection((test,)).matches({"driver": "a", "attributes/a/size": "1", "attributes/a/a": ""}) is None


@pytest.mark.parametrize(
    ("expression", "drivers"),
    [
        (f"device.driver == 'a' && {OWN}.type == 'x && y'", {"a"}),
        (f"device.driver == 'a' && (x || {OWN}.k == 'v')", {"a"}),
        (f"device.driver in ['a', 'c'] && {OWN}.type == 'gpu' || device.driver == 'b'", {"a", "b", "c"}),
        ("device.driver == 'a' && x || y", set()),
        ("device.driver != 'a'", set()),
        ("device.driver == 'a' || device.driver.endsWith('b')", set()),
        ("x ? y : z && device.driver == 'a'", set()),
        ("x // && device.driver == 'a'", set()),
        ("!(x && device.driver == 'a' && y)", set()),
    ],
)
def test_only_the_values_that_a_selector_surely_requires_are_named(expression, drivers):
    assert Selection((expression,)).values_of("driver") == drivers


def test_devices_that_are_alike_are_evaluated_once(monkeypatch):
    calls, evaluate = [], cel.evaluate
    monkeypatch.setattr(cel, "evaluate", lambda *given, **named: calls.append(given) or evaluate(*given, **named))
    selection = Selection((f"{MEMORY}.isGreaterThan(quantity('40Gi'))",))
    assert all(selection.matches(device(f"GPU-{index}"), complete=True) for index in range(100))
    assert len(calls) == 1


def test_the_library_is_loaded_only_for_a_selector_that_does_more_than_compare_strings():
    script = """
import sys
import gpufleet.explain.why.explain, gpufleet.explain.doctor.checkup
from gpufleet.fleet.why.selectors import Selection
assert Selection(("device.driver == 'a'",)).value_of("driver") == "a"
assert "celpy" not in sys.modules
assert Selection(("device.driver.size() == 1",)).matches({"driver": "a"})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


_FIELDS = ["device.driver", f"{OWN}.type", f"{OWN}.?type.orValue('')", 'device.attributes["b"].?k.orValue("a")']
_TESTS = [f"{field} {sign} {text}" for field in _FIELDS for sign in ("==", "!=") for text in ("'a'", '"gpu"', "''")]
_TESTS += [f"'type' in {OWN}", '"k" in device.attributes["b"]']
STRING_SELECTORS = st.recursive(
    st.sampled_from(_TESTS),
    lambda inner: st.builds(str.format, st.sampled_from(["{} && {}", "{} ||\n {}", "({})", "!({})"]), inner, inner),
    max_leaves=5,
)
_TEXTS = st.sampled_from(["a", "gpu", "", object()])
_ATTRIBUTES = _TEXTS | st.sampled_from([Attribute(string="gpu"), Attribute(string="")])
FACTS = st.fixed_dictionaries(
    {}, optional={"driver": _TEXTS, "attributes/a/type": _ATTRIBUTES, "attributes/b/k": _ATTRIBUTES}
)


@seeded(200)
@given(STRING_SELECTORS, FACTS, st.booleans())
def test_the_shortcut_for_strings_agrees_with_the_library(expression, facts, complete):
    simple = string_selectors.parse(expression)
    # For the library, the name in `.?name` is rewritten as a string, which nothing is compared with.
    names = set(re.findall(r"\.\?(\w+)", expression))
    assert simple.can_judge(facts) and simple.strings | names == cel.strings_in(expression)
    assert simple.evaluate(facts, complete) is cel.evaluate(expression, facts, complete=complete)


@pytest.mark.parametrize(
    "shape",
    ["", "{0} &&", "({0}", "{0})", "{0} {0}", "()", "!{0}", "|| {0}", "{0} + 'b'", "({0}) == ({0})", "{0} // x"],
)
def test_the_shortcut_leaves_anything_else_to_the_library(shape):
    assert string_selectors.parse(shape.format("device.driver == 'a'")) is None


def test_the_shortcut_leaves_a_fact_that_is_no_string_to_the_library():
    assert Selection((f"{OWN}.index == '3'",)).matches(device(), complete=True) is None
