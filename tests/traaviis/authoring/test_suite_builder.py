import pytest
import trio

from travis.traaviis.authoring import suite_builder
from travis.traaviis.from_repo import TaskRequest
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeOptions


async def test_a_slow_source_reports_what_it_waits_for(tmp_path, monkeypatch, autojump_clock):
    async def run_endless_tests(request, destination, options):
        options.report_progress("Running the tests on the subject.")
        await trio.sleep(request.test_seconds)
        raise Refusal(RefusalCode.TESTS_CANNOT_RUN, "The tests timed out.")

    monkeypatch.setattr(suite_builder, "init_from_repo", run_endless_tests)
    request, messages = TaskRequest(tmp_path, "pytest", "Fix it.", test_seconds=200), []
    sources = iter([suite_builder.TaskSource("slow", "1", request)])
    options = EpisodeOptions(report_progress=messages.append)
    with pytest.raises(Refusal):
        await suite_builder.build_suite(sources, request, tmp_path / "suite", options, 1, 1)
    assert messages[:-1] == [
        f"slow: still waiting after {seconds} s. Running the tests on the subject. "
        "(A test run times out after 200 s.)"
        for seconds in (15, 30, 60, 120, 180)
    ]
