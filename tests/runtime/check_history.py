"""Checks the dumps that history_test.cpp wrote to a folder against history_v1.json.

That file is a promise to readers: never edit it. A later version may only add fields.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

Document = dict[str, Any]


def load(path: Path) -> Document:
    document: Document = json.loads(path.read_text(encoding="utf-8"))
    return document


def check_fields(new: Document, old: Document, varying: set[str]) -> None:
    for key, value in old.items():
        assert type(new[key]) is type(value), (key, new[key], value)
        assert key in varying or new[key] == value, (key, new[key], value)


def check_trace(trace: Document, dump: Document) -> None:
    assert trace["otherData"] == {key: value for key, value in dump.items() if key != "calls"}
    name, *events = trace["traceEvents"]
    assert (name["ph"], name["name"]) == ("M", "process_name")
    assert name["args"] == {"name": f"rank {dump['rank']}"}
    for event, call in zip(events, dump["calls"], strict=True):
        assert (event["ph"], event["pid"], event["tid"]) == ("i", dump["rank"], 0)
        assert (event["name"], event["ts"]) == (call["operation"], call["time_us"])
        assert event["args"] == call


def main(folder: Path) -> None:
    promised = load(Path(__file__).with_name("history_v1.json"))
    failed = load(folder / "failed.json")
    check_fields(failed, promised, {"version", "failure", "calls"})
    assert failed["version"] >= 1
    assert "graph_launch #1 at train.cpp:15 timed out" in failed["failure"]
    for new, old in zip(failed["calls"], promised["calls"], strict=True):
        check_fields(new, old, {"time_us"})
        assert 0 <= time.time() - new["time_us"] / 1e6 < 600
    check_trace(load(folder / "failed.trace"), failed)
    assert (failed["name"], failed["world_rank"], failed["members"]) == ("world", 0, [0, 1])
    assert failed["id"] == failed["world"] and len(failed["id"]) == 16
    assert (failed["host"], failed["pid"]) == (socket.gethostname(), os.getppid())
    assert all(call["gpu_time_ns"] is None for call in failed["calls"])

    empty = load(folder / "empty.json")
    assert (empty["size"], empty["device"], empty["failure"], empty["calls"]) == (1, 2, None, [])
    assert empty["id"] != failed["id"]
    check_trace(load(folder / "empty.trace"), empty)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
