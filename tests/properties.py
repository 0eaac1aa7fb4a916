"""What the property tests share. `GPUFLEET_SEED` and `GPUFLEET_EFFORT` (a multiplier) search further."""

import copy
import os

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

SEED = int(os.environ.get("GPUFLEET_SEED", 1))
EFFORT = int(os.environ.get("GPUFLEET_EFFORT", 1))

_AWKWARD = ["", " ", "0", "-1", "true", "1e999", "9" * 5000, "²", "\0", "a\nb", "a/b:c@d", "%", "{{ x }}", "${x}", "İ"]
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([0, -1, 1, 2**31, 2**64, 0.5, 1e300]),
    st.sampled_from(_AWKWARD),
    st.text(max_size=12),
)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "key", "", "a.b"]), inner),
    max_leaves=4,
)


def seeded(examples):
    chosen = settings(max_examples=examples * EFFORT, deadline=None, database=None, suppress_health_check=HealthCheck)
    return lambda test: seed(SEED)(chosen(test))


def paths(value, above=()):
    """Of every value below `value`."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*above, key)
        yield from paths(item, (*above, key))


def at(document, path):
    for key in path:
        document = document[key]
    return document


@st.composite
def damaged(draw, document):
    """A copy with up to three values replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        if choices := list(paths(document)):
            *above, key = draw(st.sampled_from(choices))
            if draw(st.integers(0, 4)):
                at(document, above)[key] = draw(JSON)
            else:
                del at(document, above)[key]
    return document


@st.composite
def spliced(draw, data):
    """Bytes with a stretch cut out, and perhaps others in its place."""
    start = draw(st.integers(0, len(data)))
    end = draw(st.integers(start, min(len(data), start + 40)))
    return data[:start] + draw(st.binary(max_size=6) | st.sampled_from(_AWKWARD).map(str.encode)) + data[end:]
