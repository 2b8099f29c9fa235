import pytest

from travis.traaviis.verification.evidence.comparison import list_missing_tests
from travis.traaviis.verification.runners import results


def make_cases(outcomes_by_id):
    return results.index_test_cases(
        results.TestCase(file=file, name=name, outcome=outcome, runner="pytest")
        for id, outcome in outcomes_by_id.items()
        for file, _, name in [id.partition("::")]
    )


@pytest.mark.parametrize(
    ("base", "head", "missing_ids"),
    [
        ({"a::t": "failed"}, {"a::t": "passed"}, []),
        ({"a::t": "failed"}, {"a::t": "skipped", "b::t": "passed"}, ["a::t"]),
        ({"a::t": "passed"}, {"b::Group::t": "passed"}, []),
        ({"a::t": "passed", "b::t": "passed"}, {"b::t": "passed"}, ["a::t"]),
        ({"a::t[1]": "passed"}, {"a::t[2]": "passed"}, []),
        ({"a::t[1]": "failed"}, {"a::t[2]": "passed"}, ["a::t[1]"]),
        ({"a::t": "skipped"}, {}, []),
        ({"a": "failed"}, {"a::t": "passed"}, []),
        ({"a": "failed"}, {"b::t": "passed"}, ["a"]),
        ({"a": "failed"}, {"a::t": "passed", "a::u": "skipped"}, ["a::u"]),
    ],
)
def test_missing_tests(base, head, missing_ids):
    missing_tests = list_missing_tests(make_cases(base), make_cases(head), lambda _: b"import a")
    assert [test_case.id for test_case in missing_tests] == missing_ids
