"""The GitHub forge, through the real gh."""

import time

import graphql
import pytest

from support import write_files
from support.github import HOST, REPOSITORY, VIEWER, load_schema
from travis.errors import TravisError
from travis.workers.forge import github_operations
from travis.workers.forge.github import open_forge, parse_checks
from travis.workers.forge.interface import RateLimitError

OPERATIONS = {
    name: document
    for name, document in vars(github_operations).items()
    if name.isupper() and not name.startswith("_")
}


def test_every_operation_is_valid_for_published_schema():
    schema, rules = load_schema(), (*graphql.specified_rules, graphql.NoDeprecatedCustomRule)
    errors = {
        name: graphql.validate(schema, graphql.parse(document), rules)
        for name, document in OPERATIONS.items()
    }
    assert len(errors) == 9 and not any(errors.values()), errors
    misspelled_query = github_operations.GET_ISSUE.replace("isMinimized", "isHidden")
    assert graphql.validate(schema, graphql.parse(misspelled_query))


def test_snapshot_reads_every_page_of_every_connection(github):
    forge, head = open_forge(HOST, REPOSITORY), github.get_tip("main")
    forge.create_pull_request(REPOSITORY, "main", "main", "Title", "Body")
    github.page_size = 2
    for name, conclusion in [("lint", "FAILURE"), ("test", "FAILURE"), ("lint", "SUCCESS")]:
        github.add_check(head, name, conclusion)
    github.add_thread("maintainer", "resolved", is_resolved=True)
    github.add_thread(VIEWER, "draft", state="PENDING")
    comments = github.add_thread("maintainer", "one")
    comments += [github.make_comment("reader", "spam", isMinimized=True)]
    comments += [github.make_comment("reader", "two")]
    github.reviews += [
        github.make_comment("maintainer", body, state=state)
        for body, state in [("ok", "APPROVED"), ("", "CHANGES_REQUESTED")]
    ] + [github.make_comment("maintainer", "redo", state="CHANGES_REQUESTED")]
    snapshot = forge.fetch_pull_request(1)
    assert {check.name: check.state for check in snapshot.checks} == {
        "CI / lint": "passed",
        "CI / test": "failed",
    }
    bodies = [[comment.body for comment in item.comments] for item in snapshot.discussions]
    assert bodies == [[], ["one", "two"], ["redo"]]


def test_pull_request_from_strangers_fork_is_not_adopted(github):
    forge = open_forge(HOST, REPOSITORY)
    forge.create_pull_request("stranger/calc", "topic", "main", "Title", "Body")
    assert github.pull_requests[0]["headLabel"] == "stranger:topic"
    assert forge.find_pull_request(REPOSITORY, "topic") is None
    assert forge.find_pull_request("stranger/calc", "topic").number == 1


@pytest.mark.parametrize(
    ("node", "expected_state"),
    [
        ({"status": "COMPLETED", "conclusion": "TIMED_OUT"}, "failed"),
        ({"status": "COMPLETED", "conclusion": "SKIPPED"}, "passed"),
        ({"status": "COMPLETED", "conclusion": "CANCELLED"}, "cancelled"),
        ({"status": "COMPLETED", "conclusion": "ACTION_REQUIRED"}, "pending"),
        ({"status": "QUEUED", "conclusion": None}, "pending"),
        ({"__typename": "StatusContext", "state": "ERROR"}, "failed"),
        ({"__typename": "StatusContext", "state": "EXPECTED"}, "pending"),
    ],
)
def test_check_states(node, expected_state):
    empty_fields = dict.fromkeys(("title", "summary", "detailsUrl", "description"))
    defaults = {"__typename": "CheckRun", "name": "ci", "context": "ci", **empty_fields}
    assert [check.state for check in parse_checks([defaults | node])] == [expected_state]


def test_failed_responses_are_classified(github):
    def get_error(status, headers, body):
        github.responses.append((status, headers, body))
        with pytest.raises(TravisError) as error_info:
            open_forge(HOST, REPOSITORY).fetch_repository()
        return error_info.value

    exhausted = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 900}
    rate_limited = {"errors": [{"type": "RATE_LIMITED", "message": "API rate limit exceeded"}]}
    secondary = {"message": "You have exceeded a secondary rate limit."}
    assert 800 < get_error(200, exhausted, rate_limited).retry_seconds <= 900
    assert get_error(403, {"Retry-After": 120}, secondary).retry_seconds == 120
    assert get_error(429, {}, {"message": "Too many requests"}).retry_seconds == 60
    for response, expected_code in [
        ((502, {}, "<html>Bad gateway</html>"), "forge_unavailable"),
        ((200, {}, "<html>Sign in to the network</html>"), "forge_unavailable"),
        ((200, {}, {"errors": [{"message": "Something went wrong"}]}), "forge_unavailable"),
        ((403, {}, {"message": "Resource protected by SAML"}), "forge_refused"),
    ]:
        error = get_error(*response)
        assert (error.code, isinstance(error, RateLimitError)) == (expected_code, False)


def test_missing_gh_login_or_server_names_next_step(github, home, tmp_path):
    def get_message(env=None):
        with pytest.raises(TravisError) as error_info:
            open_forge(HOST, REPOSITORY, env).fetch_repository()
        assert error_info.value.code == "forge_unavailable"
        return str(error_info.value)

    assert "is not installed" in get_message({"PATH": str(tmp_path)})
    config_directory, login_command = home / ".config/gh", f"gh auth login --hostname {HOST}"
    hosts_text = (config_directory / "hosts.yml").read_text()
    for text in (hosts_text.replace("stand-in", "expired"), ""):
        write_files(config_directory, {"hosts.yml": text})
        assert login_command in get_message()
    config_text = f'version: "1"\nhttp_unix_socket: {home}/absent\n'
    write_files(config_directory, {"hosts.yml": hosts_text, "config.yml": config_text})
    assert f"gh cannot reach {HOST}" in get_message()
