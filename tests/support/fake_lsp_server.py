"""A minimal language server for `.toy` files, in which `def NAME` defines a symbol.

Like real servers, it reads the project once and then relies on notifications. It also counts the
byte-order mark as a column in a file that it read from disk.
"""

import json
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

DOCUMENTS = {path.as_uri(): path.read_text() for path in Path.cwd().rglob("*.toy")}
CAPABILITIES = ("hover", "definition", "references", "rename", "documentSymbol", "workspaceSymbol")
USE_PULL_DIAGNOSTICS = "--pull" in sys.argv


def send_message(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    body = message["result"][4:].encode() if str(message.get("result"))[:4] == "raw " else body
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.buffer.flush()


def find_matches(pattern, uris=None):
    for uri in uris or sorted(DOCUMENTS):
        for line_index, line in enumerate(DOCUMENTS[uri].split("\n")):
            for match in re.finditer(pattern, line):
                start, end = (
                    len(line[:offset].encode("utf-16-le")) // 2 for offset in match.span()
                )
                span = {"start": {"line": line_index, "character": start}}
                yield (
                    match[0],
                    {"uri": uri, "range": span | {"end": {"line": line_index, "character": end}}},
                )


def get_symbol_at(uri, position):
    for symbol, location in find_matches(r"\w+", [uri]):
        start, end = location["range"].values()
        if (
            start["line"] == position["line"]
            and start["character"] <= position["character"] < end["character"]
        ):
            return symbol
    return None


def get_diagnostics(uri):
    return [
        {"range": location["range"], "message": "bad word", "severity": 2}
        for _, location in find_matches("bad", [uri])
    ]


def build_rename_edit(symbol, new_name, uris=None):
    changes = {}
    for _, location in find_matches(rf"\b{symbol}\b", uris):
        changes.setdefault(location["uri"], []).append(
            {"range": location["range"], "newText": new_name}
        )
    return {"changes": changes}


def handle_symbol_request(method, symbol, params):
    if symbol == "crash":
        sys.exit("fatal error")
    match method, params.get("newName", ""):
        case "hover", _:
            return {"contents": "x" * 2**22 if symbol == "huge" else f"{symbol} {os.getpid()}"}
        case "definition", _:
            return next(find_matches(rf"(?<=def ){symbol}\b"))[1]
        case "references", _:
            return [location for _, location in find_matches(rf"\b{symbol}\b")]
        case _, new_name if new_name.startswith("raw "):
            return new_name
        case _, new_name if new_name.startswith("{"):
            return json.loads(new_name)
    return build_rename_edit(symbol, params["newName"])


def handle_request(method, params, uri):
    if "position" in params:
        symbol = get_symbol_at(uri, params["position"])
        return symbol and handle_symbol_request(method, symbol, params)
    match method:
        case "initialize":
            capabilities = {f"{name}Provider": True for name in (*CAPABILITIES, "codeAction")}
            return {
                "capabilities": capabilities
                | ({"diagnosticProvider": {}} if USE_PULL_DIAGNOSTICS else {})
            }
        case "diagnostic":
            return {"kind": "full", "items": get_diagnostics(uri)}
        case "documentSymbol" | "symbol":
            names = find_matches(rf"(?<=def ){params.get('query', '')}\w*", uri and [uri])
            return [{"name": name, "kind": 12, "location": location} for name, location in names]
        case "codeAction" if params["context"]["diagnostics"]:
            command = {"title": "Run it", "command": "run"}
            edit_and_command = {
                "title": "Say good",
                "edit": build_rename_edit("bad", "good", [uri]),
                "command": command,
            }
            return [edit_and_command, {"title": "Say fine", "data": uri}, command]
        case "resolve":
            return params | {"edit": build_rename_edit("bad", "fine", [params["data"]])}
    return None


def handle_notification(method, params, uri):
    if method == "didChangeWatchedFiles":
        for change in params["changes"]:
            DOCUMENTS.pop(change["uri"], None)
            if change["type"] != 3:
                DOCUMENTS[change["uri"]] = Path(unquote(change["uri"][7:])).read_text()
    if method in ("didOpen", "didChange"):
        DOCUMENTS[uri] = params.get("contentChanges", [params["textDocument"]])[0]["text"]
        if not USE_PULL_DIAGNOSTICS and "--silent" not in sys.argv:
            published = {"uri": uri, "diagnostics": get_diagnostics(uri)}
            send_message(method="textDocument/publishDiagnostics", params=published)


while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
    name, message_params = message["method"].rpartition("/")[2], message["params"]
    handler_args = (name, message_params, message_params.get("textDocument", {}).get("uri"))
    if "id" in message:
        send_message(id=message["id"], result=handle_request(*handler_args))
    else:
        handle_notification(*handler_args)
