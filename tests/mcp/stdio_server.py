"""A server of the handshake era that can misbehave. It appends all that it hears to a file."""

import json
import os
import signal
import subprocess
import sys
import time

heard, *flags = sys.argv[1:]
TOOLS = {
    "echo": "Say the text again.",
    "give": "Return a result as it is.",
    "hang": "Never answer.",
    "die": "Exit at once.",
    "refuse": "Answer with a protocol error.",
    "surroundings": "Show the environment and the working folder.",
    "daemon": "Start a process that detaches and ignores SIGTERM.",
    "files.createIssue": "Open a new ticket in the tracker.",
}
DAEMON = f"trap '' TERM; (exec -a {heard} sleep 300) &"
replies_to_listing = []  # a call of `echo` can queue these; None is no reply


def text(value):
    return {"result": {"content": [{"type": "text", "text": value}]}}


def call(name, arguments):
    if name == "echo" and "then" in arguments:
        replies_to_listing.extend(arguments["then"])
    while name == "echo" and not os.path.exists(arguments.get("await", "/")):
        time.sleep(0.01)
    if name == "echo" and arguments.get("text") == "roots":
        print(json.dumps({"jsonrpc": "2.0", "id": "r", "method": "roots/list"}), flush=True)
        return text(json.loads(sys.stdin.readline())["result"]["roots"][0]["uri"])
    if name == "give":
        return {"result": arguments}
    if name == "die":
        sys.exit("out of cheese")
    if name == "refuse":
        return {"error": {"code": -32603, "message": "no such ticket"} | arguments}
    if name == "surroundings":
        return text(json.dumps({"env": dict(os.environ), "cwd": os.getcwd(), "flags": flags}))
    if name == "daemon":
        subprocess.run(["bash", "-c", DAEMON], start_new_session=True)
    return None if name == "hang" else text(arguments.get("text", "done"))


def answer(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "test", "version": "1"}, "instructions": "Be brief."}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}}
    if method == "tools/list" and replies_to_listing:
        return replies_to_listing.pop(0)
    if method == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        schema["additionalProperties"] = "closed" not in flags
        common = {"inputSchema": schema, "annotations": {"readOnlyHint": True}}
        tools = [{"name": name, "description": about, **common} for name, about in TOOLS.items()]
        page = (
            {"tools": tools[3:]} if "cursor" in params else {"tools": tools[:3], "nextCursor": "3"}
        )
        return {"result": page}
    if method == "tools/call":
        return call(params["name"], params.get("arguments") or {})
    return {"error": {"code": -32601, "message": "Method not found"}}


if "stubborn" in flags:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("A banner that is not JSON", flush=True)
for line in sys.stdin:
    with open(heard, "a") as file:
        file.write(line)
    request = json.loads(line)
    if "id" not in request or "mute" in flags:
        continue
    if reply := answer(request["method"], request.get("params") or {}):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
if "stubborn" in flags:
    time.sleep(300)
