"""A stand-in for GitHub: an API server for the real `gh`, and a bare repository for git.

The server executes each GraphQL request against GitHub's published schema, so it rejects an
unknown field or argument as GitHub does. gh sends all of its traffic to the server's Unix socket,
and git's `insteadOf` maps the remote's URL to the bare repository.
"""

import json
import os
import re
import shutil
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import graphql
import pytest

from support import CONDA_BIN_DIRECTORY, TOOLS_DIRECTORY, commit_files, run_git, write_files
from travis.workers.forge import gh_client

HOST, REPOSITORY, VIEWER = "forge.test", "acme/calc", "dana"
REMOTE_URL = f"https://{HOST}/{REPOSITORY}.git"
TOKEN = "stand-in-token-0123456789"
_SCHEMA_PATH = TOOLS_DIRECTORY / "node_modules/@octokit/graphql-schema/schema.json"
_PERMISSIONS = {VIEWER: "admin", "maintainer": "write", "reader": "read"}


@cache
def load_schema():
    if not _SCHEMA_PATH.exists():
        pytest.skip("GitHub's schema is absent; run scripts/setup-test-tools")
    document = json.loads(_SCHEMA_PATH.read_text())
    return graphql.build_client_schema(document.get("data", document), assume_valid=True)


class ApiError(Exception):
    """A GraphQL error. `args` are GitHub's `type` and the message."""


class StandInGitHub:
    """The state of one repository. Tests change it through the methods and attributes."""

    def __init__(self, directory):
        self.directory, self.bare = directory, directory / "remote.git"
        self.lock = threading.RLock()
        self.page_size = 100
        self.permission = "WRITE"
        self.can_read_checks = True  # False for a fine-grained token
        self.issues, self.pull_requests, self.threads, self.reviews = {}, [], [], []
        self.conversation = []
        self.checks, self.logs = {}, {}  # by commit, and by job id
        self.requests = []  # the name of each GraphQL operation, or the path of a REST request
        self.responses = []  # (status, headers, body) to send instead of the next responses
        self.after_request = lambda name: None  # called before the response is sent
        self._node_count = 0

    # What people and CI do

    def make_comment(self, author, body, **fields):
        self._node_count += 1
        review = {"authorCanPushToRepository": _PERMISSIONS.get(author) in ("admin", "write")}
        return {
            **review,
            "pullRequestReview": review,
            "id": f"comment{self._node_count}",
            "url": f"https://{HOST}/{REPOSITORY}/pull/1#discussion_r{self._node_count}",
            "body": body,
            "author": {"login": author, "__typename": "Bot" if "bot" in author else "User"},
            "authorAssociation": "MEMBER" if author in _PERMISSIONS else "NONE",
            "viewerDidAuthor": author == VIEWER,
            "isMinimized": False,
            "state": "SUBMITTED",
            "diffHunk": "@@ -1,2 +1,2 @@\n def add(a, b):",
        } | fields

    def add_issue(self, number, title, body, comments=(), state="OPEN"):
        self.issues[number] = {
            "number": number,
            "url": f"https://{HOST}/{REPOSITORY}/issues/{number}",
            "title": title,
            "body": body,
            "state": state,
            "comments": self._make_connection([self.make_comment(*args) for args in comments]),
        }

    def add_thread(self, author, body, is_resolved=False, **comment_fields):
        """Start a review thread, and return the list of its comments."""
        with self.lock:
            comments = [self.make_comment(author, body, **comment_fields)]
            self.threads.append(
                {
                    "__typename": "PullRequestReviewThread",
                    "id": f"thread{len(self.threads)}",
                    "isResolved": is_resolved,
                    "path": "calc.py",
                    "line": 2,
                    "comments": self._make_connection(comments),
                    "comment_list": comments,
                }
            )
            return comments

    def add_check(self, commit, name, conclusion, log=None):
        """Add a job of the workflow `CI`. A `conclusion` of None leaves it running."""
        with self.lock:
            self._node_count += 1
            job_id = str(90_000_000_000 + self._node_count)
            self.logs[job_id] = log
            self.checks.setdefault(commit, []).append(
                {
                    "__typename": "CheckRun",
                    "name": name,
                    "status": "COMPLETED" if conclusion else "IN_PROGRESS",
                    "conclusion": conclusion,
                    "startedAt": f"2027-01-01T00:00:00.{self._node_count:06}Z",
                    "detailsUrl": f"https://{HOST}/{REPOSITORY}/actions/runs/1/job/{job_id}",
                    "checkSuite": {
                        "workflowRun": {"event": "pull_request", "workflow": {"name": "CI"}}
                    },
                }
            )

    def get_tip(self, branch):
        ref = f"refs/heads/{branch}"
        return run_git(self.bare, "for-each-ref", "--format=%(objectname)", ref) or None

    def list_pushes(self, branch):
        """Return the commit of each update of `branch`, oldest first."""
        log_path = self.bare / "logs/refs/heads" / branch
        lines = log_path.read_text().splitlines() if log_path.exists() else []
        return [line.split()[1] for line in lines]

    def push_files(self, branch, files):
        """Commit `files` on `branch` as another person, and return the commit."""
        with self._clone(branch) as clone:
            commit = commit_files(clone, files, "Someone else's change")
            run_git(clone, "push", "--quiet")
        return commit

    def squash_and_merge(self, pull_request):
        with self.lock, self._clone("main") as clone:
            head = self.get_tip(pull_request["headRefName"])
            run_git(clone, "merge", "--quiet", "--squash", head)
            commit = commit_files(clone, {}, pull_request["title"])
            run_git(clone, "push", "--quiet", "origin", "main", f":{pull_request['headRefName']}")
            pull_request.update(state="MERGED", mergeCommit={"oid": commit}, headRefOid=head)
        return commit

    @contextmanager
    def _clone(self, branch):
        with tempfile.TemporaryDirectory(dir=self.directory) as clone:
            run_git(clone, "clone", "--quiet", "--branch", branch, str(self.bare), ".")
            yield Path(clone)

    # The API

    def handle_request(self, path, body):
        """Return (status, headers, body)."""
        if path != "/api/graphql":
            self.requests.append(path)
            return self.responses.pop(0) if self.responses else self._get_resource(path)
        request = json.loads(body)
        self.requests.append(request["query"].split("(")[0].split()[-1])
        if self.responses:
            return self.responses.pop(0)
        root = {
            "repository": self._resolve_repository,
            "node": self._resolve_node,
            "createPullRequest": self._create_pull_request,
            "updatePullRequest": self._update_pull_request,
            "addPullRequestReviewThreadReply": self._reply_to_thread,
            "addComment": self._add_comment,
        }
        # tests/workers/forge/test_github.py validates each document once.
        result = graphql.execute_sync(
            load_schema(), _parse(request["query"]), root, variable_values=request["variables"]
        )
        errors = [
            dict(zip(("type", "message"), error.original_error.args, strict=True), path=error.path)
            if isinstance(error.original_error, ApiError)
            else error.formatted
            for error in result.errors or ()
        ]
        return 200, {}, {"data": result.data} | ({"errors": errors} if errors else {})

    def _get_resource(self, path):
        resource = path.removeprefix(f"/api/v3/repos/{REPOSITORY}/")
        if match := re.fullmatch(r"collaborators/(.+)/permission", resource):
            if self.permission == "READ":
                return (
                    403,
                    {},
                    {"message": "Must have push access to view collaborator permission."},
                )
            return 200, {}, {"permission": _PERMISSIONS.get(match[1], "none")}
        if (match := re.fullmatch(r"actions/jobs/(\d+)/logs", resource)) and self.logs[match[1]]:
            return 302, {"Location": f"https://logs.test/{match[1]}"}, ""
        if log := self.logs.get(path.removeprefix("/")):
            return 200, {}, log
        return 404, {}, {"message": "Not Found"}

    def _make_connection(self, nodes):
        def resolve_page(info, first, after=None, **default_arguments):
            start = int(after or 0)
            end = start + min(first, self.page_size)
            page_info = {"hasNextPage": end < len(nodes), "endCursor": str(end)}
            return {"nodes": nodes[start:end], "pageInfo": page_info}

        return resolve_page

    def _resolve_repository(self, info, owner, name, **defaults):
        def list_pull_requests(info, headRefName, **page_arguments):
            matches = [pr for pr in self.pull_requests if pr["headRefName"] == headRefName]
            return self._make_connection(matches)(info, **page_arguments)

        def get_issue(info, number):
            if number not in self.issues:
                message = f"Could not resolve to an Issue with the number of {number}."
                raise ApiError("NOT_FOUND", message)
            return self.issues[number]

        return {
            "id": f"{owner}/{name}",
            "viewerPermission": "ADMIN" if owner == VIEWER else self.permission,
            "isArchived": False,
            "defaultBranchRef": {"name": "main"},
            "issue": get_issue,
            "pullRequests": list_pull_requests,
            "pullRequest": lambda info, number: self._resolve_pull_request(number),
        }

    def _resolve_pull_request(self, number):
        pull_request = self.pull_requests[number - 1]
        head = pull_request.get("headRefOid") or self.get_tip(pull_request["headRefName"])
        merge_argv = ["git", "merge-tree", "--write-tree", pull_request["baseRefName"], head]
        has_conflict = subprocess.run(merge_argv, cwd=self.bare, capture_output=True).returncode
        checks = self.checks.get(head)
        if not self.can_read_checks:
            checks = [ApiError("FORBIDDEN", "Resource not accessible by personal access token")]
        rollup = checks and {"contexts": self._make_connection(checks)}
        return {
            "headRefOid": head,
            "mergeable": "CONFLICTING" if has_conflict else "MERGEABLE",
            "commits": {"nodes": [{"commit": {"oid": head, "statusCheckRollup": rollup}}]},
            "reviewThreads": self._make_connection(self.threads),
            "latestOpinionatedReviews": self._make_connection(self.reviews),
        } | pull_request

    def _resolve_node(self, info, id):
        for node in (*self.threads, *self.pull_requests):
            if node["id"] == id:
                return node
        raise ApiError("NOT_FOUND", f"Could not resolve to a node with the global id of '{id}'")

    def _create_pull_request(self, info, input):
        head_repository = input.get("headRepositoryId", input["repositoryId"])
        branch, number = input["headRefName"].rpartition(":")[2], len(self.pull_requests) + 1
        if head_repository == REPOSITORY and not self.get_tip(branch):
            raise ApiError("UNPROCESSABLE", "Head ref must be a branch")
        # GitHub would refuse a duplicate. This accepts it, so that a test sees the repetition.
        pull_request = input | {
            "__typename": "PullRequest",
            "id": f"pull{number}",
            "number": number,
            "url": f"https://{HOST}/{REPOSITORY}/pull/{number}",
            "state": "OPEN",
            "headRefName": branch,
            "headLabel": input["headRefName"],
            "headRepository": {"id": head_repository},
            "comments": self._make_connection(self.conversation),
        }
        self.pull_requests.append(pull_request)
        return {"pullRequest": pull_request}

    def _update_pull_request(self, info, input):
        pull_request = self._resolve_node(info, input["pullRequestId"])
        pull_request["body"] = input["body"]
        return {"pullRequest": pull_request}

    def _reply_to_thread(self, info, input):
        comment = self.make_comment(VIEWER, input["body"])
        self._resolve_node(info, input["pullRequestReviewThreadId"])["comment_list"].append(comment)
        return {"comment": comment}

    def _add_comment(self, info, input):
        self.conversation.append(self.make_comment(VIEWER, input["body"]))
        return {"subject": self._resolve_node(info, input["subjectId"])}


_parse = cache(graphql.parse)


class _RequestHandler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError, json.JSONDecodeError):  # gh may be killed at any moment
            super().handle()

    def do_GET(self):
        self._respond(b"")

    def do_POST(self):
        if length := self.headers["content-length"]:
            self._respond(self.rfile.read(int(length)))
            return
        chunks = []
        while chunk_size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self.rfile.read(chunk_size + 2)[:-2])
        self.rfile.readline()
        self._respond(b"".join(chunks))

    def _respond(self, request_body):
        github = self.server.github
        if self.headers["host"] == HOST and self.headers["authorization"] != f"token {TOKEN}":
            status, headers, body = 401, {}, {"message": "Bad credentials"}
        else:
            with github.lock:
                status, headers, body = github.handle_request(self.path, request_body)
                request_name = github.requests[-1]
            github.after_request(request_name)
        is_text = isinstance(body, str)
        data = (body if is_text else json.dumps(body)).encode()
        self.send_response(status)
        content_type = "text/plain" if is_text else "application/json; charset=utf-8"
        for name, value in {"Content-Type": content_type, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


def bypass_gh(github, monkeypatch):
    """Send this process's requests straight to `github`, which saves starting gh for each."""

    def run_gh(argv, env, timeout_seconds, stdin):
        path = "/api/graphql" if argv[-1] == "graphql" else f"/api/v3/{argv[-1]}"
        status, headers, body = github.handle_request(path, stdin)
        github.after_request(github.requests[-1])
        header_text = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        output = f"HTTP/1.1 {status} \n{header_text}\r\n{json.dumps(body)}"
        return subprocess.CompletedProcess(argv, int(status >= 300), output, "")

    monkeypatch.setattr(gh_client, "run_network_command", run_gh)


@contextmanager
def serve_github(repo, monkeypatch):
    """Give `repo` a remote `origin` on a stand-in GitHub, log gh in to it, and yield it."""
    load_schema()
    if not shutil.which("gh", path=CONDA_BIN_DIRECTORY):
        pytest.skip("gh is absent; run scripts/setup-test-tools")
    monkeypatch.setenv("PATH", f"{CONDA_BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GH_TELEMETRY", "false")
    github = StandInGitHub(repo.parent)
    run_git(repo, "init", "--quiet", "--bare", "--initial-branch=main", str(github.bare))
    run_git(github.bare, "config", "core.logAllRefUpdates", "always")
    run_git(repo, "remote", "add", "origin", REMOTE_URL)
    run_git(repo, "config", f"url.{github.bare}.insteadOf", REMOTE_URL)
    run_git(repo, "push", "--quiet", "--set-upstream", "origin", "main")
    # Under /tmp, because the path of a socket is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as socket_directory:
        socket_path = f"{socket_directory}/github.sock"
        user_entry = {"user": VIEWER, "oauth_token": TOKEN, "users": {VIEWER: {}}}
        config_files = {
            "config.yml": f'version: "1"\nhttp_unix_socket: {socket_path}\n',
            "hosts.yml": json.dumps({HOST: user_entry}),
        }
        write_files(Path.home() / ".config/gh", config_files)
        with socketserver.ThreadingUnixStreamServer(socket_path, _RequestHandler) as server:
            server.github, server.daemon_threads = github, True
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield github
            finally:
                server.shutdown()
