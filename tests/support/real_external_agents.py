"""Other vendors' real agents, set up to reach only a scripted model on loopback."""

import json
from itertools import count

from support import write_files

PLACEHOLDER_API_KEY = "placeholder"
STORED_LOGIN_TOKEN = "stored-login-token"
_STORED_LOGINS = {
    ".claude/.credentials.json": {
        "claudeAiOauth": {
            "accessToken": STORED_LOGIN_TOKEN,
            "expiresAt": 2**42,
            "scopes": ["user:inference"],
        }
    },
    ".codex/auth.json": {"OPENAI_API_KEY": STORED_LOGIN_TOKEN},
    ".pi/agent/auth.json": {"openai": {"type": "api_key", "key": STORED_LOGIN_TOKEN}},
}
# Each agent's shell tool, and its argument for the command.
_SHELL_TOOL_ARGUMENTS = {"Bash": "command", "bash": "command", "run_shell_command": "command"}
_SHELL_TOOL_ARGUMENTS |= {"exec_command": "cmd", "shell_command": "command"}


def configure_external_agents(url, home, has_stored_login=False):
    """Write every agent's settings, without telemetry or updates. Return the variables to set."""
    pi = {"baseUrl": url, "api": "openai-completions"}
    price = {"input": 1, "output": 2, "cacheRead": 0, "cacheWrite": 0}
    opencode = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": PLACEHOLDER_API_KEY},
        "models": {"m": {"cost": {"input": 1, "output": 2}}},
    }
    files = {
        ".pi/agent/models.json": {
            "providers": {"openai": pi | {"models": [{"id": "m", "cost": price}]}}
        },
        ".config/opencode/opencode.json": {
            "provider": {"mock": opencode},
            "enabled_providers": ["mock"],
            "autoupdate": False,
            "share": "disabled",
            "permission": {"bash": "ask"},
        },
        ".gemini/settings.json": {
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        },
    }
    codex = (
        'model = "m"\nmodel_provider = "mock"\ncheck_for_update_on_startup = false\n'
        "[analytics]\nenabled = false\n"
        "[features]\nplugins = false\napps = false\ndaemon_auto_start = false\n"
        f'[model_providers.mock]\nname = "mock"\nbase_url = "{url}"\nwire_api = "responses"\n'
        "requires_openai_auth = true\n"
    )
    if has_stored_login:
        files |= _STORED_LOGINS
    write_files(home, {k: json.dumps(v) for k, v in files.items()} | {".codex/config.toml": codex})
    switches = ["PI_OFFLINE", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]
    switches += [f"OPENCODE_DISABLE_{x}" for x in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")]
    key_names = ("ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENAI_API_KEY")
    addresses = ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
    return (
        dict.fromkeys(switches, "1")
        | dict.fromkeys(addresses, url.removesuffix("/v1"))
        | dict.fromkeys(() if has_stored_login else key_names, PLACEHOLDER_API_KEY)
        # The scripted model refuses to proxy, so a request for any other host fails.
        | {"HTTPS_PROXY": url.removesuffix("/v1"), "NO_PROXY": "127.0.0.1,localhost"}
        | {"PI_TELEMETRY": "0", "npm_config_offline": "true"}
    )


def make_command_per_turn_script(*commands):
    """Return a script, for any provider API, that runs one command in each turn.

    Every reply takes 100 tokens and writes 10. Its `turns` list holds each turn's first request.
    """
    steps = count()

    def handle_request(exchange):
        tools = json.dumps(exchange.body.get("tools"))
        shell = next((name for name in _SHELL_TOOL_ARGUMENTS if f'"name": "{name}"' in tools), None)
        call = None
        if shell and (step := next(steps)) % 2 == 0:  # a request with no tools is for a title
            handle_request.headers.append(str(exchange.headers))
            handle_request.turns.append(json.dumps(exchange.body))
            arguments = {_SHELL_TOOL_ARGUMENTS[shell]: commands[min(step // 2, len(commands) - 1)]}
            call = (f"call_{step}", shell, arguments)
        build_events = next(
            build_events
            for part, build_events in _EVENT_BUILDERS_BY_PATH.items()
            if part in exchange.path
        )
        exchange.send_body(
            "".join(map(_format_sse_event, build_events(call, f"msg_{id(exchange.body)}"))).encode()
        )

    handle_request.turns, handle_request.headers = [], []
    return handle_request


def _format_sse_event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _build_chat_events(call, reply_id):
    delta = {"role": "assistant", "content": "All done."}
    if call:
        function = {"name": call[1], "arguments": json.dumps(call[2])}
        calls = [{"index": 0, "id": call[0], "type": "function", "function": function}]
        delta = {"role": "assistant", "tool_calls": calls}
    choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    yield {"id": reply_id, "choices": [choice], "usage": usage}


def _build_responses_events(call, reply_id):
    item = {"type": "message", "role": "assistant", "id": reply_id, "content": []}
    yield {"type": "response.created", "response": {"id": reply_id}}
    if call:
        item = {"type": "function_call", "call_id": call[0], "name": call[1]}
        item["arguments"] = json.dumps(call[2])
    else:
        yield {"type": "response.output_item.added", "item": item}
        yield {"type": "response.output_text.delta", "delta": "All done."}
        item = item | {"content": [{"type": "output_text", "text": "All done."}]}
    yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    yield {"type": "response.completed", "response": {"id": reply_id, "usage": usage}}


def _build_anthropic_events(call, reply_id):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "All done."}
    if call:
        block = {"type": "tool_use", "id": call[0], "name": call[1], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
    message = {"id": reply_id, "type": "message", "role": "assistant", "content": []}
    message |= {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 100, "output_tokens": 1}}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def _build_google_events(call, reply_id):
    part = {"functionCall": {"name": call[1], "args": call[2]}} if call else {"text": "All done."}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    yield {"candidates": [candidate], "usageMetadata": usage}


_EVENT_BUILDERS_BY_PATH = {
    "/chat/": _build_chat_events,
    "/responses": _build_responses_events,
    "/messages": _build_anthropic_events,
    "/models/": _build_google_events,
}
