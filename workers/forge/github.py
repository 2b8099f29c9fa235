"""The `Forge` for GitHub and GitHub Enterprise Server."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.pull_requests import CheckState
from travis.mailbox.records import JsonObject
from travis.workers.forge import github_operations as operations
from travis.workers.forge.gh_client import GhClient
from travis.workers.forge.interface import (
    Check,
    Comment,
    Discussion,
    Forge,
    Issue,
    PullRequestLink,
    PullRequestSnapshot,
    RepositoryInfo,
)

_WRITE_PERMISSIONS = ("ADMIN", "MAINTAIN", "WRITE")
# For an issue's comment. None of these implies write access, so the permission is still looked up.
_INSIDER_ASSOCIATIONS = ("OWNER", "MEMBER", "COLLABORATOR", "CONTRIBUTOR")
# Any other value is pending. That includes ACTION_REQUIRED, which only a person can resolve.
_CHECK_STATES: dict[str, CheckState] = {
    **dict.fromkeys(("SUCCESS", "NEUTRAL", "SKIPPED"), "passed"),
    **dict.fromkeys(("FAILURE", "ERROR", "TIMED_OUT", "STARTUP_FAILURE"), "failed"),
    "CANCELLED": "cancelled",
}
# A review has no replies, so it is answered in the pull request's conversation.
_CONVERSATION_PREFIX = "conversation:"


def open_forge(host: str, repository: str, env: Mapping[str, str] | None = None) -> Forge:
    """Return the forge for `repository`, which is OWNER/NAME. This sends no request."""
    return GitHub(GhClient(host, env), repository)


class GitHub:
    def __init__(self, client: GhClient, repository: str) -> None:
        self._client, self._repository = client, repository
        owner, name = repository.split("/")
        self._repository_variables = {"owner": owner, "name": name}
        self._write_access_by_login: dict[str, bool] = {}

    def fetch_repository(self) -> RepositoryInfo:
        node = self._query_repository(operations.GET_REPOSITORY)
        # The permission is null for a GitHub App, whose push is then the only test.
        has_permission = node["viewerPermission"] in (*_WRITE_PERMISSIONS, None)
        return RepositoryInfo(
            default_branch=(node["defaultBranchRef"] or {}).get("name"),
            can_push=has_permission and not node["isArchived"],
        )

    def fetch_issue(self, number: int) -> Issue:
        def fetch_page(cursor: str | None) -> Any:
            variables = {"number": number, "cursor": cursor}
            return self._query_repository(operations.GET_ISSUE, **variables)["issue"]

        node = fetch_page(None)
        comments = _collect_nodes(node["comments"], lambda cursor: fetch_page(cursor)["comments"])
        return Issue(
            number=node["number"],
            url=node["url"],
            title=node["title"],
            body=node["body"],
            is_open=node["state"] == "OPEN",
            comments=_parse_visible_comments(comments),
        )

    def has_write_access(self, comment: Comment) -> bool:
        if comment.author is None:
            return False
        if comment.is_by_viewer or comment.can_author_push is not None:
            return bool(comment.is_by_viewer or comment.can_author_push)
        if comment.author not in self._write_access_by_login:
            path = f"collaborators/{quote(comment.author, safe='')}/permission"
            body = self._fetch_optional_resource(path) or "{}"
            permission = str(msgspec.json.decode(body).get("permission")).upper()
            self._write_access_by_login[comment.author] = permission in _WRITE_PERMISSIONS
        return self._write_access_by_login[comment.author]

    def find_pull_request(self, head_repository: str, branch: str) -> PullRequestLink | None:
        def fetch_page(cursor: str | None) -> Any:
            variables = {"branch": branch, "cursor": cursor}
            repository = self._query_repository(operations.FIND_PULL_REQUESTS, **variables)
            return repository["pullRequests"]

        # Anyone can open a pull request from a fork's branch of the same name.
        for node in reversed(_collect_nodes(fetch_page(None), fetch_page)):
            if node["headRepository"] == {"id": self._fetch_repository_id(head_repository)}:
                return PullRequestLink(node["number"], node["url"])
        return None

    def create_pull_request(
        self, head_repository: str, branch: str, base_branch: str, title: str, body: str
    ) -> PullRequestLink:
        fields = {
            "repositoryId": self._fetch_repository_id(self._repository),
            "baseRefName": base_branch,
            "headRefName": branch,
            "title": title,
            "body": body,
        }
        if head_repository != self._repository:
            fields["headRefName"] = f"{head_repository.partition('/')[0]}:{branch}"
            fields["headRepositoryId"] = self._fetch_repository_id(head_repository)
        data = self._client.execute_operation(operations.CREATE_PULL_REQUEST, input=fields)
        return msgspec.convert(data["createPullRequest"]["pullRequest"], PullRequestLink)

    def fetch_pull_request(self, number: int) -> PullRequestSnapshot:
        can_read_checks = True

        def fetch_page(**cursors: str) -> Any:
            nonlocal can_read_checks
            # A fine-grained token may not read check runs, but gets the rest of the response.
            data, can_read_checks = self._client.execute_with_optional_field(
                operations.GET_PULL_REQUEST,
                "statusCheckRollup",
                {**self._repository_variables, "number": number, **cursors},
            )
            return data["repository"]["pullRequest"]

        node = fetch_page()
        head_commit = node["headRefOid"]
        checks = _collect_nodes(
            _get_check_page(node, head_commit),
            lambda cursor: _get_check_page(fetch_page(checks=cursor), head_commit),
        )
        threads = _collect_nodes(
            node["reviewThreads"], lambda cursor: fetch_page(threads=cursor)["reviewThreads"]
        )
        reviews = _collect_nodes(
            node["latestOpinionatedReviews"],
            lambda cursor: fetch_page(reviews=cursor)["latestOpinionatedReviews"],
        )
        review_comments = _parse_visible_comments(
            [review for review in reviews if review["state"] == "CHANGES_REQUESTED"]
        )
        return PullRequestSnapshot(
            id=node["id"],
            state=node["state"].lower(),
            body=node["body"],
            base_branch=node["baseRefName"],
            head_commit=head_commit,
            merge_commit=(node["mergeCommit"] or {}).get("oid"),
            has_conflict={"CONFLICTING": True, "MERGEABLE": False}.get(node["mergeable"]),
            checks=parse_checks(checks),
            can_read_checks=can_read_checks,
            discussions=[
                *(self._parse_thread(thread) for thread in threads if not thread["isResolved"]),
                *(
                    Discussion(id=_CONVERSATION_PREFIX + node["id"], comments=[comment])
                    for comment in review_comments
                    if comment.body.strip()
                ),
            ],
        )

    def update_body(self, pull_request_id: str, body: str) -> None:
        self._client.execute_operation(operations.UPDATE_BODY, id=pull_request_id, body=body)

    def fetch_job_log(self, job_id: str) -> str | None:
        return self._fetch_optional_resource(f"actions/jobs/{job_id}/logs")

    def list_replies(self, discussion_id: str) -> list[Comment]:
        first_page = self._fetch_reply_page(discussion_id, None)
        return list(map(_parse_comment, self._collect_replies(discussion_id, first_page)))

    def post_reply(self, discussion_id: str, body: str) -> None:
        node_id = discussion_id.removeprefix(_CONVERSATION_PREFIX)
        is_thread = node_id == discussion_id
        document = operations.REPLY_TO_THREAD if is_thread else operations.ADD_COMMENT
        self._client.execute_operation(document, id=node_id, body=body)

    def _query_repository(self, document: str, **variables: object) -> Any:
        data = self._client.execute_operation(document, **self._repository_variables, **variables)
        return data["repository"]

    def _fetch_repository_id(self, repository: str) -> str:
        node = GitHub(self._client, repository)._query_repository(operations.GET_REPOSITORY)
        return str(node["id"])

    def _fetch_optional_resource(self, path: str) -> str | None:
        """Return the repository's REST resource at `path`, or None if it is absent or forbidden."""
        try:
            return self._client.fetch_resource(f"repos/{self._repository}/{path}")
        except TravisError as error:
            if error.code != ErrorCode.FORGE_REFUSED:
                raise
            return None

    def _fetch_reply_page(self, discussion_id: str, cursor: str | None) -> Any:
        node_id = discussion_id.removeprefix(_CONVERSATION_PREFIX)
        data = self._client.execute_operation(operations.LIST_REPLIES, id=node_id, cursor=cursor)
        return data["node"]["comments" if node_id == discussion_id else "conversation"]

    def _collect_replies(self, discussion_id: str, first_page: JsonObject) -> list[JsonObject]:
        return _collect_nodes(
            first_page, lambda cursor: self._fetch_reply_page(discussion_id, cursor)
        )

    def _parse_thread(self, thread: JsonObject) -> Discussion:
        comments = self._collect_replies(thread["id"], thread["comments"])
        return Discussion(
            id=thread["id"],
            comments=_parse_visible_comments(comments),
            path=thread["path"],
            line=thread["line"] or thread["originalLine"],
            diff_hunk=comments[0]["diffHunk"] if comments else "",
        )


def _collect_nodes(
    page: JsonObject | None, fetch_next_page: Callable[[str], JsonObject | None]
) -> list[JsonObject]:
    """Return the nodes of the connection whose first page is `page`."""
    nodes: list[JsonObject] = []
    while page:
        nodes += filter(None, page["nodes"])
        page_info = page["pageInfo"]
        page = fetch_next_page(page_info["endCursor"]) if page_info["hasNextPage"] else None
    return nodes


def _get_check_page(pull_request: JsonObject, head_commit: str) -> JsonObject | None:
    """Return a page of checks, or None if there is none for `head_commit`."""
    for node in pull_request["commits"]["nodes"]:
        if node["commit"]["oid"] == head_commit:
            return (node["commit"]["statusCheckRollup"] or {}).get("contexts")
    return None


def parse_checks(nodes: list[JsonObject]) -> list[Check]:
    """Return the latest run of each check among the `nodes` of a status check rollup."""

    def get_start_time(node: JsonObject) -> str:
        return str(node.get("startedAt") or node.get("createdAt") or "9")  # queued sorts last

    latest_checks = {}
    for node in sorted(nodes, key=get_start_time):
        workflow_run = node.get("checkSuite", {}).get("workflowRun") or {}
        check = _parse_check(node, workflow_run)
        latest_checks[check.name, workflow_run.get("event")] = check
    return list(latest_checks.values())


def _parse_check(node: JsonObject, workflow_run: JsonObject) -> Check:
    if node["__typename"] == "StatusContext":
        state = _CHECK_STATES.get(node["state"], "pending")
        return Check(name=node["context"], state=state, summary=node["description"] or "")
    job_match = re.search(r"/actions/runs/\d+/job/([0-9]+)", node["detailsUrl"] or "")
    return Check(
        name=f"{workflow_run['workflow']['name']} / {node['name']}"
        if workflow_run
        else node["name"],
        state=_CHECK_STATES.get(node["conclusion"], "pending")
        if node["status"] == "COMPLETED"
        else "pending",
        summary="\n".join(filter(None, (node["title"], node["summary"]))),
        job_id=job_match[1] if job_match and workflow_run else None,
    )


def _parse_visible_comments(nodes: list[JsonObject]) -> list[Comment]:
    """Omit the comments that a moderator has hidden, and the user's unsubmitted drafts."""
    return [
        _parse_comment(node)
        for node in nodes
        if not node["isMinimized"] and node.get("state") != "PENDING"
    ]


def _parse_comment(node: JsonObject) -> Comment:
    author = node["author"]
    return Comment(
        id=node["id"],
        url=node["url"],
        body=node["body"],
        author=author["login"] if author and author["__typename"] != "Bot" else None,
        is_by_viewer=node["viewerDidAuthor"],
        can_author_push=_parse_push_access(node),
    )


def _parse_push_access(comment: JsonObject) -> bool | None:
    """Return whether the author of `comment` can push, or None if that needs a request."""
    # A private member's association can be NONE, and the request needs push access of our own.
    review = comment.get("pullRequestReview") or comment
    if "authorCanPushToRepository" in review:
        return bool(review["authorCanPushToRepository"])
    return None if comment["authorAssociation"] in _INSIDER_ASSOCIATIONS else False
