"""A fake of another vendor's program. `install_fake_agent` puts it on PATH with its script.

The script has one list of steps for each start of the program. All its input is logged.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

script_path = Path(sys.argv[1])
log_path = script_path.with_suffix(".log")


def append_log_entry(**entry):
    with log_path.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def send_message(message):
    print(message if isinstance(message, str) else json.dumps(message), flush=True)


def receive_message():
    message = json.loads(sys.stdin.readline() or sys.exit())
    append_log_entry(received=message)
    return message


start_count = log_path.read_text().count('{"argv"') if log_path.exists() else 0
append_log_entry(argv=sys.argv[2:], env=dict(os.environ), cwd=os.getcwd(), pid=os.getpid())
request_id = None
for step, value in json.loads(script_path.read_text())[start_count]:
    if step == "read":
        append_log_entry(stdin=sys.stdin.read())
    elif step == "print":
        send_message(value)
    elif step == "run":
        subprocess.run(value, shell=True, check=True, stdin=subprocess.DEVNULL)
    elif step == "exit":
        sys.exit(value)
    elif step == "expect":  # a call of this method, or with None the answer to our own
        message = receive_message()
        assert message.get("method") == value, message
        request_id = message.get("id", request_id) if value else request_id
    else:  # result or error
        send_message({"jsonrpc": "2.0", "id": request_id, step: value})
