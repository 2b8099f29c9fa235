import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from travis.json_depth import JsonDepthError, check_json_depth

_TEXT = st.text('[]{}"\\a', max_size=6)
_VALUES = st.recursive(_TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner))


def measure_depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(
        map(measure_depth, value.values() if isinstance(value, dict) else value), default=0
    )


@given(st.lists(_VALUES, max_size=3))
def test_json_depth_ignores_brackets_in_strings(value):
    text = json.dumps(value)
    assert check_json_depth(text, measure_depth(value)) == text
    with pytest.raises(JsonDepthError):
        check_json_depth(text.encode(), measure_depth(value) - 1)
