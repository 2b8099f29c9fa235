"""A minimal MCP server: over stdio when run as a script, and over HTTP through `Handler`."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

LONG_TOOL_NAME = "docs.create_" + "x" * 70
TOOL_PAGES = {
    None: (["echo", "docs.create"], "second"),
    "second": ([LONG_TOOL_NAME, "process"], "third"),
    "third": ([f"filler_{n}" for n in range(25)], "third"),  # it repeats its cursor
}


def handle_tool_call(name, arguments):
    match name:
        case "process":
            detached_pid = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
            return make_text_result(
                json.dumps({"pids": [os.getpid(), detached_pid], "env": dict(os.environ)})
            )
        case "result":
            return arguments
        case "raise_error":
            raise ValueError
        case "long":
            return make_text_result("".join(f"line {n}\n" for n in range(9000)))
        case "lone_surrogate":
            return make_text_result("half \ud83d")
        case "write":
            try:
                os.close(os.open(arguments["path"], os.O_CREAT | os.O_WRONLY))
            except OSError as error:
                return make_text_result(error.strerror) | {"isError": True}
        case "hang" | "die":
            with open("calls", "a") as calls:
                calls.write(f"{name}\n")
            return sys.exit("fatal error") if name == "die" else None
    return make_text_result(f"{name} {json.dumps(arguments)}")


def make_text_result(content):
    return {"content": [{"type": "text", "text": content}], "resultType": "complete"}


def handle_request(method, params):
    match method:
        case "server/discover" if "--old" in sys.argv:
            sys.exit("expected initialize")
        case "server/discover" if "--new" in sys.argv:
            cached = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
            return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}} | cached
        case "initialize" if "--new" not in sys.argv:
            capabilities = {"tools": {}, "resources": {}, "prompts": {}}
            server_info = {"name": "peer", "version": "1"}
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": capabilities,
                "serverInfo": server_info,
            }
        case "tools/list":
            names, cursor = TOOL_PAGES[params.get("cursor")]
            schema = {"type": "object", "required": ["word"]}
            tools = [{"name": n, "description": f"Does {n}", "inputSchema": schema} for n in names]
            return {"tools": tools, "nextCursor": cursor}
        case "tools/call":
            return handle_tool_call(params["name"], params.get("arguments", {}))
        case "resources/list":
            return {"resources": [{"uri": "note://one", "name": "one"}]}
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": f"read {params['uri']}"}]}
        case "prompts/list":
            return {"prompts": [{"name": "greet", "arguments": [{"name": "who"}]}]}
        case "prompts/get":
            content = {"type": "text", "text": f"Greet {params['arguments']['who']}"}
            return {"messages": [{"role": "user", "content": content}]}
    raise KeyError(method)


def build_response(message):
    if "id" not in message:
        return None
    try:
        response = {"result": handle_request(message["method"], message.get("params") or {})}
    except KeyError:
        response = {"error": {"code": -32601, "message": "Method not found"}}
    except ValueError:
        response = {"error": {"code": -32000, "message": "Request rejected"}}
    if response != {"result": None}:
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], **response})
    return None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = build_response(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        is_authorized = self.headers["authorization"] == f"Bearer {self.server.token}"
        body = reply.encode() if reply and is_authorized else b""
        self.send_response(401 if not is_authorized else 200 if reply else 202)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    print("Starting up, on the wrong stream.", flush=True)
    for line in sys.stdin:
        if reply := build_response(json.loads(line)):
            print(reply, flush=True)
