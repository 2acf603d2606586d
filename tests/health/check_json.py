"""Checks the doctor's JSON for doctor_test.cpp's wrecked node, and that the manual covers it."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def keys_of(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield key
            if key != "variables":
                yield from keys_of(member)
    elif isinstance(value, list):
        for item in value:
            yield from keys_of(item)


def fields_of(value: object, path: str = "") -> Iterator[tuple[str, str]]:
    """The path and JSON type of each field that is not null."""
    if value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields_of(member, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(item, f"{path}[]")


def main(report_path: str, project: str) -> None:
    report = json.loads(Path(report_path).read_text(encoding="ascii"))
    assert (report["schema_version"], report["status"], report["needs_reboot"]) == (
        1,
        "unfit",
        True,
    )
    assert [(each["code"], each["gpus"]) for each in report["findings"][:2]] == [
        ("gpu_lost", [1]),
        ("memory_orphaned", [0, 2, 3]),
    ]
    assert report["processes"][-1]["name"] == '"\\\n\x1b\ufffd\u00e9'
    assert report["host"]["variables"] == {"NCCL_DEBUG": "INFO"}
    assert report["gpus"][0]["limits"]["memory_bandwidth"] == {
        "value": 3352.32e9,
        "source": "derived",
    }
    assert report["gpus"][1]["limits"]["fp16"] == {"value": None, "source": "unknown"}

    # The first release wrote this for the same node. Never edit it: later ones only add fields.
    promised = json.loads(Path(__file__).with_name("doctor_v1.json").read_text(encoding="ascii"))
    lost = set(fields_of(promised)) - set(fields_of(report))
    assert not lost, f"fields of version 1 that are gone or of another type: {sorted(lost)}"

    rules = "".join(
        path.read_text()
        for path in Path(project, "include/ncclpp/detail/health").rglob("diagnose_*")
    )
    codes = set(re.findall(r'(?:severity::\w+,\s+|fail\(|outcome::\w+, )"([a-z_]+)",', rules))
    assert {"gpu_lost", "peer_copy_hung", "swap_full"} <= codes
    pages = ("docs/reference.md", "docs/internals/doctor.md")
    documented = set(re.findall(r"`(\w+)`", "".join(Path(project, p).read_text() for p in pages)))
    missing = (set(keys_of(report)) | codes) - documented
    assert not missing, f"not in {pages}: {sorted(missing)}"


if __name__ == "__main__":
    main(*sys.argv[1:])
