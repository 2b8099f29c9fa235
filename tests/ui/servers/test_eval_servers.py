"""`trvs serve`, over real HTTP on loopback."""

import io
import json
import os
import signal
import socket
import subprocess
import tarfile
from contextlib import asynccontextmanager

import httpx
import trio
from mcp import Client, StdioServerParameters

from support import BIN_DIRECTORY, get_fixture_path
from support.evals import (
    EPISODE_OPTIONS,
    copy_reference_case,
    get_refusal_code,
    make_classic_scaffold,
    make_strict_scaffold,
    needs_sandbox,
    pack_scaffold,
    set_json_value,
)
from travis.traaviis.replay import verify_episode
from travis.traaviis.scoring import task_service
from travis.ui import trvs
from travis.ui.servers import http_middleware
from travis.ui.servers.eval_mcp import create_eval_server
from travis.ui.servers.http_server import ListenAddress, serve_http, validate_listen_address

TOKEN = "0123456789abcdef"
SECRET = "only-the-grader-knows"
FIX_PATCH = "--- a/a\n+++ b/a\n@@ -1 +1 @@\n-1\n+2\n"
VERSION = {"submission_version": "traaviis.remote-submission.v1"}
SANDBOX_FLAGS = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]


def make_scaffold(directory, command="sh check.sh", **subject):
    hidden = {"check.sh": f"echo {SECRET}; grep -q 2 a"}
    return make_strict_scaffold(directory / "env", {"a": "1\n", **subject}, command, hidden)


def open_service(package, options=EPISODE_OPTIONS):
    hosted_tasks = task_service.load_hosted_tasks(package, "p", "all")
    return task_service.open_task_service(hosted_tasks, package.with_name("out"), options, 2)


@asynccontextmanager
async def start_server(package, token=None, options=EPISODE_OPTIONS):
    """Yield an HTTP client, with the served task's id as `task` and the server's `url`."""
    async with open_service(package, options) as host, trio.open_nursery() as nursery:
        url = await nursery.start(
            serve_http, host, ListenAddress("127.0.0.1", 0, token), ["ors", "mcp"]
        )
        async with httpx.AsyncClient(base_url=f"{url}/ors/v1", timeout=120, verify=False) as client:
            client.task, client.url = next(iter(host.hosted_tasks)), url
            yield client
        nursery.cancel_scope.cancel()


async def start_session(client):
    reply = await client.post("/sessions", json={"task_id": client.task})
    assert reply.status_code == 201, reply.text
    return f"/sessions/{reply.json()['session_id']}"


async def submit_candidate(client, session, key=None, **arguments):
    body = {"tool": "submit_candidate", "arguments": VERSION | arguments}
    headers = {"Idempotency-Key": key} if key else {}
    return await client.post(f"{session}/call_tool", json=body, headers=headers)


def get_error_code(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def test_ors_and_mcp_produce_reference_episode(tmp_path):
    expected = json.loads(get_fixture_path("traaviis/expected.json").read_bytes())["ors"]
    options = EPISODE_OPTIONS._replace(
        platform="linux-x86_64", toolchain=expected["execution_facts"]["toolchain"]
    )
    arguments = expected["arguments"]
    async with start_server(
        copy_reference_case("packages/repair", tmp_path / "p"), options=options
    ) as client:
        reply = (await submit_candidate(client, await start_session(client), **arguments)).json()
        async with Client(f"{client.url}/mcp") as mcp:
            session = (await call_tool(mcp, "start_task", task_id=client.task))["session_id"]
            candidate = {key: arguments[key] for key in ("finding", "patch")}
            other = await call_tool(mcp, "submit_candidate", session_id=session, **candidate)
    for result in (reply, other):
        assert (result["reward"], result["metadata"]) == (expected["reward"], expected["metadata"])
    directory = tmp_path / "out" / reply["metadata"]["evidence_member"]
    receipt = json.loads((directory / "receipt.json").read_bytes())
    assert [receipt[key] for key in ("trace_id", "execution_facts")] == [
        expected[key] for key in ("trace_id", "execution_facts")
    ]


async def test_client_receives_exact_subject_without_hidden_tests(tmp_path):
    env = make_scaffold(tmp_path, **{"d/é ?.bin": b"\0\r\n" * 999, "run": "", "link": ""})
    set_json_value(env / "task.json", ["test_plan", "must_print"], [SECRET])
    (env / "subject/run").chmod(0o755)
    (env / "subject/link").unlink()
    (env / "subject/link").symlink_to("a")
    async with start_server(pack_scaffold(env)) as client:
        task = f"/tasks/{client.task}"
        paths = ("/", "/tasks", task, f"{task}/subject", f"{task}/subject/d/é %3F.bin")
        replies = [await client.get(path) for path in (*paths, f"{task}/subject.tar")]
        assert replies[4].content == b"\0\r\n" * 999
        with tarfile.open(fileobj=io.BytesIO(replies[5].content)) as archive:
            assert archive.getnames() == list(replies[3].json()["files"])
            assert archive.extractfile("d/é ?.bin").read() == replies[4].content
            assert archive.extractfile("link").read() == b"1\n"
            assert archive.getmember("run").mode == 0o755
        for path in ("check.sh", "..%2Fhidden%2Fcheck.sh", "%2E%2E/task.json"):
            assert get_error_code(await client.get(f"{task}/subject/{path}")) == (
                404,
                "ORS_NOT_FOUND",
            )
        for patch, reward in (
            (FIX_PATCH.rstrip(), 1),
            (FIX_PATCH.replace("+2", "+3"), 0),
            ("junk", 0),
        ):
            replies.append(await submit_candidate(client, await start_session(client), patch=patch))
            assert replies[-1].json()["reward"] == reward
    assert not any(SECRET.encode() in reply.content for reply in replies)
    saved = tmp_path / "out" / replies[-3].json()["metadata"]["episode_id"]
    assert (await verify_episode(saved, EPISODE_OPTIONS))["outcome"] == "closed"


async def test_session_scores_once_after_client_disconnects(tmp_path):
    release_file = tmp_path / "gate"
    wait = f"touch {release_file}.started; until [ -e {release_file} ]; do sleep 0.02; done"
    options = EPISODE_OPTIONS._replace(sandbox=False)
    async with start_server(
        pack_scaffold(make_scaffold(tmp_path, wait)), options=options
    ) as client:
        session = await start_session(client)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: submit_candidate(client, session, "k", patch=FIX_PATCH))
            while not release_file.with_suffix(".started").exists():
                await trio.sleep(0.02)
            nursery.cancel_scope.cancel()
        assert get_error_code(await submit_candidate(client, session, "other")) == (
            409,
            "ORS_SESSION_BUSY",
        )
        assert get_error_code(await submit_candidate(client, session, "k")) == (
            409,
            "KERNEL_SESSION_STATE",
        )
        assert get_error_code(await client.delete(session)) == (409, "KERNEL_SESSION_BUSY")
        release_file.touch()
        while (reply := await submit_candidate(client, session, "k")).status_code == 409:
            await trio.sleep(0.05)
        assert reply.json()["reward"] == 1
        for key in ("other", None):
            assert get_error_code(await submit_candidate(client, session, key)) == (
                409,
                "ORS_SESSION_FINISHED",
            )
        assert [(await client.delete(session)).json()["closed"] for _ in "12"] == [True, True]
        assert get_error_code(await submit_candidate(client, session, "k")) == (
            404,
            "ORS_SESSION_UNKNOWN",
        )


async def test_bad_request_returns_code_and_keeps_session_open(tmp_path):
    def encode_tool_call(arguments):
        return json.dumps({"tool": "submit_candidate", "arguments": arguments})

    async with start_server(pack_scaffold(make_scaffold(tmp_path))) as client:
        route = (session := await start_session(client)) + "/call_tool"
        for path, body, expected in [
            ("/sessions", "{", (400, "ORS_BAD_REQUEST")),
            ("/sessions", "[]", (400, "ORS_BAD_REQUEST")),
            ("/sessions", "[" * 99_999, (400, "ORS_BAD_REQUEST")),
            ("/sessions", '{"task_id": []}', (400, "ORS_BAD_REQUEST")),
            ("/sessions", '{"task_id": "x"}', (404, "KERNEL_TASK_UNKNOWN")),
            ("/tasks", "", (404, "ORS_NOT_FOUND")),
            ("/sessions/x/call_tool", "{}", (404, "ORS_TOOL_UNKNOWN")),
            ("/sessions/x/call_tool", encode_tool_call(None), (404, "ORS_SESSION_UNKNOWN")),
            (f"{session}/step", "", (501, "KERNEL_OPERATION_UNSUPPORTED")),
            (route, encode_tool_call([]), (400, "ORS_SUBMISSION_MALFORMED")),
            (route, encode_tool_call({}), (400, "ORS_SUBMISSION_VERSION")),
            (route, encode_tool_call(VERSION | {"reward": 1}), (400, "ORS_SUBMISSION_FIELD")),
            (route, encode_tool_call(VERSION | {"patch": 1}), (400, "ORS_SUBMISSION_TYPE")),
            (route, encode_tool_call(VERSION | {"patch": "\ud800"}), (400, "ORS_BAD_REQUEST")),
            (
                route,
                encode_tool_call(VERSION | {"finding": {"a": float("nan")}}),
                (400, "ORS_BAD_REQUEST"),
            ),
        ]:
            assert get_error_code(await client.post(path, content=body)) == expected, body[:80]
        assert (await submit_candidate(client, session, patch=FIX_PATCH)).json()["reward"] == 1


async def test_server_error_keeps_session_open_and_hides_paths(tmp_path):
    log = []
    async with start_server(
        pack_scaffold(make_scaffold(tmp_path)),
        None,
        EPISODE_OPTIONS._replace(report_progress=log.append),
    ) as c:
        session = await start_session(c)
        (tmp_path / "out").rmdir()
        (tmp_path / "out").touch()
        reply = await submit_candidate(c, session)
        assert get_error_code(reply) == (500, "ORS_PUBLISH_FAILED")
        assert str(tmp_path) in log[0] and str(tmp_path) not in reply.text
        (tmp_path / "out").unlink()
        assert (await submit_candidate(c, session, patch=FIX_PATCH)).json()["reward"] == 1


async def test_every_route_checks_origin_host_and_token(tmp_path):
    package = pack_scaffold(make_scaffold(tmp_path))
    async with start_server(package) as client:
        for url in ("/tasks", f"{client.url}/mcp"):
            for header, value, expected in [
                ("Host", "localhost.example.invalid:80", "ORS_HOST_REFUSED"),
                ("Origin", "null", "ORS_ORIGIN_REFUSED"),
                ("Origin", "http://localhost:3000", "ORS_ORIGIN_REFUSED"),
                ("Sec-Fetch-Site", "cross-site", "ORS_ORIGIN_REFUSED"),
            ]:
                assert get_error_code(await client.get(url, headers={header: value})) == (
                    403,
                    expected,
                )
        for name in ("localhost:1", "[::1]:1", "[::1]"):
            assert (await client.get("/tasks", headers={"Host": name})).status_code == 200
    async with start_server(package, TOKEN) as client:
        for url in ("/tasks", f"{client.url}/mcp"):
            for authorization in (
                b"",
                b"Bearer",
                b"Bearer \xe9",
                f"Basic {TOKEN}",
                f"Bearer {TOKEN}0",
            ):
                reply = await client.get(url, headers={"Authorization": authorization})
                assert get_error_code(reply) == (401, "ORS_UNAUTHORIZED")
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "proxy.example.invalid"}
        assert (await client.get("/tasks", headers=headers)).status_code == 200


async def test_bodies_and_sessions_are_bounded(tmp_path, monkeypatch):
    async def generate_chunks(chunk_count, sleep_seconds=0):
        for _ in range(chunk_count):
            yield bytes(2**20)
        await trio.sleep(sleep_seconds)

    monkeypatch.setattr(task_service, "MAX_SESSIONS", 2)
    async with start_server(pack_scaffold(make_scaffold(tmp_path))) as client:
        for body in (bytes(20 * 2**20), generate_chunks(20)):
            assert get_error_code(await client.post("/sessions", content=body)) == (
                400,
                "ORS_BODY_TOO_LARGE",
            )
        monkeypatch.setattr(http_middleware, "MAX_BUFFERED_BYTES", 2**20)
        assert get_error_code(await client.post("/sessions", content=generate_chunks(2))) == (
            503,
            "ORS_SERVER_BUSY",
        )
        with monkeypatch.context() as patch:
            patch.setattr(http_middleware, "BODY_TIMEOUT_SECONDS", 0.01)
            reply = await client.post("/sessions", content=generate_chunks(0, sleep_seconds=0.5))
            assert get_error_code(reply) == (408, "ORS_BODY_TIMEOUT")
        first, second = await start_session(client), await start_session(client)
        reply = await client.post("/sessions", json={"task_id": client.task})
        assert get_error_code(reply) == (503, "ORS_SERVER_BUSY")
        await submit_candidate(client, second)
        await start_session(client)
        monkeypatch.setattr(task_service, "SESSION_EXPIRY_SECONDS", 0)
        await start_session(client)
        assert get_error_code(await submit_candidate(client, first)) == (404, "ORS_SESSION_UNKNOWN")


def test_remote_address_is_rejected_before_binding(tmp_path, monkeypatch, capsys):
    for name in ("socket", "create_server", "getaddrinfo"):
        monkeypatch.setattr(socket, name, None)
    for host in ("0.0.0.0", "::", "", "127.example.invalid"):
        for token, allowed in ((None, False), (None, True), (TOKEN, False)):
            assert (
                get_refusal_code(validate_listen_address, host, 0, token, allowed)
                == "ORS_REMOTE_BIND_REFUSED"
            )
        assert validate_listen_address(host, 0, TOKEN, True).token == TOKEN
    assert [
        get_refusal_code(validate_listen_address, "::1", 0, t, False) for t in (None, "", "short")
    ] == [*(None, "ORS_TOKEN_WEAK", "ORS_TOKEN_WEAK")]
    argv = ["serve", str(tmp_path), "--ors", "--host", "example.invalid", "--allow-remote"]
    assert trvs.run_command_line(argv) == 2
    assert "ORS_REMOTE_BIND_REFUSED" in capsys.readouterr().err


def test_server_without_sandbox_requires_no_sandbox_flag(tmp_path, monkeypatch, capsys):
    package = pack_scaffold(make_classic_scaffold(tmp_path / "env", {"a": "1"}))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        trvs.run_command_line(
            ["serve", str(package), "--ors", "--port=0", "--output", str(tmp_path)]
        )
        == 2
    )
    assert "SANDBOX_UNAVAILABLE" in capsys.readouterr().err


def test_serve_command_validates_options_and_exits_on_sigterm(tmp_path, capsys):
    one, two = (str(pack_scaffold(make_scaffold(tmp_path / name, b=name))) for name in "12")
    out = ["--output", str(tmp_path / "out"), *SANDBOX_FLAGS]
    argv = [BIN_DIRECTORY / "trvs", "serve", one, two, "--ors", "--port", "0", *out]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = httpx.URL(next(x for x in server.stdout if "listening" in x).split()[1])
            assert url.host == "127.0.0.1"
            assert len(httpx.get(url, verify=False).json()["tasks"]) == 2
            for extra_args, expected in [
                ([], "ORS_OUTPUT_REQUIRED"),
                ([*out, "--output", f"{one}/task.json/x"], "ORS_OUTPUT_UNWRITABLE"),
                ([*out, "--split", "none"], "SPLIT_UNKNOWN"),
                ([*out, "--port", str(url.port)], "ORS_BIND_FAILED"),
            ]:
                assert trvs.run_command_line(["serve", one, "--ors", *extra_args]) == 2
                assert expected in capsys.readouterr().err
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


async def call_tool(client, tool_name, **arguments):
    result = await client.call_tool(tool_name, arguments)
    return result.content[0].text if result.is_error else result.structured_content


async def test_a_model_solves_a_task_over_stdio(tmp_path):
    package = pack_scaffold(make_scaffold(tmp_path, long="x" * 50_000 + "\n1", old="\0"))
    argv = ["serve", str(package), "--mcp", "--stdio", "--output", str(tmp_path / "out")]
    server = StdioServerParameters(
        command=str(BIN_DIRECTORY / "trvs"), args=[*argv, *SANDBOX_FLAGS], env=dict(os.environ)
    )
    async with Client(server) as client:
        task = {"task_id": (await call_tool(client, "list_tasks"))["tasks"][0]["task_id"]}
        session = {"session_id": (await call_tool(client, "start_task", **task))["session_id"]}
        assert await call_tool(client, "list_files", **task) == {"files": ["a", "long", "old"]}
        for text, matches in (("1", ["a:1: 1", "long:2: 1"]), (SECRET, [])):
            assert await call_tool(client, "search_files", **task, text=text) == {
                "matches": matches
            }
        page = await call_tool(client, "read_file", **task, path="long")
        rest = await call_tool(client, "read_file", **task, path="long", offset=page["next_offset"])
        assert page["text"] + rest["text"] == "x" * 50_000 + "\n1"
        assert "no such file" in await call_tool(client, "read_file", **task, path="check.sh")
        assert "required" in await call_tool(client, "read_file", **task)
        assert await call_tool(client, "list_files", **task, offset=2.0) == {"files": ["old"]}
        assert "[ORS_TOOL_UNKNOWN]" in await call_tool(client, "no_such_tool")
        for arguments in ({"offset": -1}, {"offset": 0.5}, {"unknown": 1}):
            assert "[ORS_BAD_REQUEST]" in await call_tool(client, "list_tasks", **arguments)
        for path in ("../a", ".git/config", "n" * 300):
            assert "plain path" in await call_tool(
                client, "submit_candidate", **session, delete=[path]
            )
        change = {"files": {"a": "2\n"}, "delete": ["old"]}
        results = [await call_tool(client, "submit_candidate", **session, **change) for _ in "12"]
        assert results[0]["reward"] == 1 and results[0] == results[1]
        assert "ORS_SESSION_FINISHED" in await call_tool(client, "submit_candidate", **session)


def test_signal_stops_stdio_server_with_open_stdin(tmp_path):
    argv = [
        BIN_DIRECTORY / "trvs",
        "serve",
        pack_scaffold(make_scaffold(tmp_path)),
        "--mcp",
        "--stdio",
        *SANDBOX_FLAGS,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*argv, "--output", tmp_path / "out"], **pipes) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert json.loads(server.stdout.readline())["id"] == 1
        server.terminate()
        assert server.wait(60) == 0


async def score_files(package, files):
    async with open_service(package) as host, Client(create_eval_server(host)) as client:
        session = host.start_session(*host.hosted_tasks)
        return await call_tool(client, "submit_candidate", session_id=session, files=files)


async def test_submission_outside_writable_paths_is_invalid(tmp_path):
    env = make_scaffold(tmp_path)
    set_json_value(env / "task.json", ["agent_run_policy", "writable_paths"], ["a"])
    result = await score_files(pack_scaffold(env), {"a": "2", "b": ""})
    assert (result["reward"], result["metadata"]["status"]) == (0, "invalid")


@needs_sandbox
async def test_submitted_code_is_sandboxed_for_classic_task(tmp_path):
    env = make_classic_scaffold(tmp_path / "env", {"m.py": "pass\n"}, "import m")
    source = f"import os\nassert not os.path.exists({str(env)!r})\n"
    assert (await score_files(pack_scaffold(env), {"m.py": source}))["reward"] == 1
