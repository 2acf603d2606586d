"""Gives the ncclpp-doctor that $DOCTOR names files that are old, edited, damaged or too large.

dump_v1.json and ../runtime/history_v1.json are what users have stored: never edit them.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

Document = dict[str, Any]
HERE = Path(__file__).resolve().parent
HISTORY_V1 = (HERE.parent / "runtime" / "history_v1.json").read_text(encoding="utf-8")
DUMP_V1 = (HERE / "dump_v1.json").read_text(encoding="utf-8")


def call(number: int, operation: str = "all_reduce", **changes: Any) -> Document:
    first: Document = json.loads(HISTORY_V1)["calls"][0]
    return {**first, "number": number, "operation": operation, **changes}


def old_history(rank: int, size: int, calls: list[Document], **changes: Any) -> Document:
    sample: Document = json.loads(HISTORY_V1)
    return {**sample, "rank": rank, "size": size, "failure": None, "calls": calls, **changes}


def new_history(rank: int, size: int, calls: list[Document], **changes: Any) -> Document:
    identity = {"name": "world", "id": "a1", "world": "a1", "world_rank": rank}
    return old_history(rank, size, calls, **{**identity, **changes})


def as_trace(history: Document) -> Document:
    """The other form, as release 0.1 wrote it."""
    track = {"pid": history["rank"], "tid": 0}
    name = {"name": "process_name", "ph": "M", **track, "args": {"name": f"rank {track['pid']}"}}
    events = [
        {"name": c["operation"], "ph": "i", "s": "t", **track, "ts": c["time_us"], "args": c}
        for c in history["calls"]
    ]
    header = {key: value for key, value in history.items() if key != "calls"}
    return {"otherData": header, "traceEvents": [name, *events]}


class WithFolder(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name, "dumps")
        self.folder.mkdir()
        self.trace = Path(scratch.name, "trace.json")

    def store(self, *documents: Document) -> None:
        for number, document in enumerate(documents):
            (self.folder / f"{number}.json").write_text(json.dumps(document))

    def doctor(self, *flags: str | Path, status: int = 0) -> str:
        command = [os.environ["DOCTOR"], "--dumps", self.folder, *flags]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def report(self, status: int = 0) -> Document:
        found: Document = json.loads(self.doctor("--json", "--trace", self.trace, status=status))
        return found

    def world(self) -> Document:
        worlds: list[Document] = self.report()["worlds"]
        self.assertEqual(len(worlds), 1)
        return worlds[0]

    def traced_calls(self) -> list[Document]:
        events = json.loads(self.trace.read_text(encoding="utf-8"))["traceEvents"]
        return [event["args"] for event in events if event["ph"] != "M"]

    def sides(self) -> list[tuple[list[int], int | None]]:
        """Of the first difference: the ranks, and the count of their call."""
        first = self.world()["differences"][0]
        return [(s["world_ranks"], s["call"] and s["call"]["count"]) for s in first["sides"]]


class Stored(WithFolder):
    def test_a_history_of_release_0_1_opens_whole_in_either_form_or_both(self) -> None:
        sample = json.loads(HISTORY_V1)
        for documents in [sample], [as_trace(sample)], [sample, as_trace(sample)]:
            self.store(*documents)
            world = self.world()
            self.assertEqual(world["verdicts"][0]["failure"], sample["failure"])
            self.assertEqual((world["missing_ranks"], world["culprits"]), ([1], []))
            expected = [{**each, "gpu_time_ns": None} for each in sample["calls"]]
            self.assertEqual(self.traced_calls(), expected)

    def test_a_dump_of_version_1_opens_whole(self) -> None:
        sample = json.loads(DUMP_V1)
        self.store(sample)
        world = self.world()
        self.assertEqual((world["culprits"], world["missing_ranks"]), ([3], [0, 1, 3]))
        self.assertEqual(
            [(each["name"], each["members"]) for each in world["communicators"]],
            [("world", [0, 1, 2, 3]), ("dp", [0, 2]), ("tp", [2, 3])],
        )
        calls = [each for comm in sample["communicators"] for each in comm["calls"]]
        self.assertEqual(self.traced_calls(), calls)

    def test_a_later_version_opens(self) -> None:
        calls = [call(1, extra={"count": [1]}), call(1, "not_invented_yet")]
        self.store(new_history(0, 1, calls, version=7, extra=[{"rank": "x", "calls": 1}]))
        self.assertEqual(self.world()["communicators"][0]["calls"], 2)

    def test_files_that_an_editor_saved_again_say_the_same(self) -> None:
        for text in HISTORY_V1, json.dumps(as_trace(json.loads(HISTORY_V1))), DUMP_V1:
            parsed = json.loads(text)
            backwards = json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
            forms = [
                text.encode(),
                text.encode("utf-8-sig"),
                text.replace("\n", "\r\n").encode(),
                json.dumps(parsed, indent="\t", sort_keys=True).encode(),
                json.dumps(backwards).encode(),
                json.dumps(json.loads(text, parse_int=float)).encode(),
                ("\ufeff" + text).encode("utf-16-le"),
                ("\ufeff" + text).encode("utf-16-be"),
            ]
            results = []
            for form in forms:
                (self.folder / "saved").write_bytes(form)
                results.append((self.report(), self.traced_calls()))
            self.assertEqual(results, [results[0]] * len(forms))


class Damaged(WithFolder):
    def reasons(self) -> dict[str, str]:
        (self.folder / "whole.json").write_text(DUMP_V1, encoding="utf-8")
        report = self.report(status=1)
        self.assertEqual([world["files"] for world in report["worlds"]], [["whole.json"]])
        return {each["file"]: each["reason"] for each in report["skipped"]}

    def test_a_file_cut_short_anywhere_is_named_and_skipped(self) -> None:
        cuts = {}
        for encoding in "utf-8", "utf-16":
            whole = HISTORY_V1.strip().encode(encoding)
            cuts.update({f"{encoding}.{n}": whole[:n] for n in range(3, len(whole), 7)})
        for name, contents in cuts.items():
            (self.folder / name).write_bytes(contents)
        self.assertEqual(self.reasons(), dict.fromkeys(cuts, "it is cut short"))
        self.assertIn('Skipped  "utf-8.3": it is cut short', self.doctor(status=1))

    def test_each_other_fault_is_named(self) -> None:
        faults = {
            "": "it is empty",
            "epoch 1: loss 0.3": "not JSON",
            HISTORY_V1 * 2: "not JSON",
            "[1]": '"format" is neither',
            '{"name": 3}': '"format" is neither',
            "[" * 1_000_000: "deeper than 32 levels",
            '{"format": "ncclpp-dump", "version": 1}': 'no "communicators"',
            json.dumps({**json.loads(DUMP_V1), "world_rank": None}): 'no "world_rank"',
            json.dumps(old_history(2, 2, [])): '"rank" is missing, or not below',
            json.dumps(old_history(0, 2**40, [])): '"size" is not a whole number from 0 to 65536',
            json.dumps(old_history(0, 2, [call(1, count="8")])): '"count" is not a whole number',
            json.dumps(old_history(0, 2, [call(1, peer=[1])])): '"peer" is not a whole number',
            json.dumps(old_history(0, 2, [{}])): 'a call has no "operation"',
            json.dumps(new_history(0, 2, [], members=[0])): '"members" are not as many',
            json.dumps(new_history(0, 2, [], members=[0, -5])): '"members" is not a whole',
            json.dumps(new_history(0, 2, [], world=None)): 'but no "world"',
        }
        for number, contents in enumerate(faults):
            (self.folder / str(number)).write_text(contents, encoding="utf-8")
        os.mkfifo(self.folder / "pipe")
        (self.folder / "link").symlink_to("nowhere")
        (self.folder / ".being-written.tmp").write_text("{")
        (self.folder / "subfolder").mkdir()
        reasons = self.reasons()
        for number, expected in enumerate(faults.values()):
            self.assertIn(expected, reasons.pop(str(number)))
        self.assertEqual(
            reasons, {"pipe": "it is not a regular file", "link": "No such file or directory"}
        )

    def test_a_name_stays_text(self) -> None:
        Path(os.fsdecode(bytes(self.folder) + b"/{}\x1b[2J\n\xff")).write_text("{")
        self.store(new_history(0, 1, [], failure="\x1b[2J\x9b{}", id="\x1b", world="\x1b"))
        text = self.doctor(status=1)
        self.assertIn(r'"{}\u001b[2J\u000a\ufffd": it is cut short', text)
        self.assertNotRegex(text, "[\x1b\x9b]")

    def test_sizes_past_the_limits_are_refused_unread(self) -> None:
        def make_sparse(name: str, size: int) -> None:
            with (self.folder / name).open("wb") as file:
                file.truncate(size)

        make_sparse("large", 2**30 + 1)
        self.assertEqual(self.reasons(), {"large": "it is larger than 1 GiB"})
        for number in range(8):
            make_sparse(str(number), 2**30)
        self.assertIn("larger than 8 GiB in all", self.doctor(status=2))

    def test_too_many_files_are_refused(self) -> None:
        # Links are far quicker to make than files, but a file may have only so many.
        for number in range(65537):
            if number % 1000 == 0:
                linked = self.folder / str(number)
                linked.touch()
            else:
                os.link(linked, f"{self.folder}/{number}")
        self.assertIn("more than 65536 files", self.doctor(status=2))

    def test_the_command_line(self) -> None:
        self.assertIn("no dump or history", self.doctor(status=2))
        self.store(old_history(0, 1, []))
        self.assertIn("takes no --gpus", self.doctor("--gpus=2", status=64))
        self.assertIn("No space left", self.doctor("--trace", "/dev/full", status=74))
        self.assertIn("one of the files", self.doctor("--trace", self.folder / "0.json", status=74))
        self.assertEqual(self.world()["files"], ["0.json"])
        self.folder = self.folder / "0.json"
        self.assertIn("--dumps takes a folder", self.doctor(status=64))


class Compared(WithFolder):
    def test_without_a_verdict_the_minority_is_the_culprit(self) -> None:
        counts = [(8, 8, 8), (8, 4, 2), (8, 8, 8)]
        self.store(
            *(
                old_history(rank, 3, [call(n + 1, count=count) for n, count in enumerate(own)])
                for rank, own in enumerate(counts)
            )
        )
        self.assertEqual(self.sides(), [([0, 2], 8), ([1], 4)])
        self.assertEqual((self.world()["culprits"], self.world()["culprits_by"]), ([1], "calls"))

    def test_one_against_one_blames_nobody(self) -> None:
        self.store(old_history(0, 2, [call(1)]), old_history(1, 2, [call(1, count=4)]))
        self.assertEqual(self.sides(), [([0], 8), ([1], 4)])
        self.assertEqual(self.world()["culprits"], [])

    def test_without_a_verdict_an_idle_rank_that_is_waited_for_is_the_culprit(self) -> None:
        stuck = old_history(0, 2, [call(1), call(2, state="failed")], failure="timed out")
        self.store(stuck, old_history(1, 2, [call(1)]))
        self.assertEqual(self.sides(), [([0], 8), ([1], None)])
        self.assertEqual(self.world()["culprits"], [1])

    def test_what_may_differ_is_no_difference(self) -> None:
        uneven = [call(7, "gather_v", count=count, line=count) for count in (1, 2)]
        self.store(
            old_history(0, 3, [call(5), call(6), uneven[0]]),
            old_history(1, 3, [call(6), uneven[1], call(8), call(9, "send", peer=2, count=1)]),
            old_history(2, 3, [call(900, "recv", peer=1, state="enqueued")]),
        )
        self.assertEqual(self.world()["differences"], [])

    def test_sends_are_paired_with_their_receives(self) -> None:
        sends = [call(1, "send", peer=2), call(2, "send", peer=1), call(3, "send", peer=1, count=3)]
        receives = [call(1, "recv", peer=0), call(2, "recv", peer=0, count=5)]
        self.store(old_history(0, 3, sends), old_history(1, 3, receives))
        self.assertEqual(self.sides(), [([0], 3), ([1], 5)])
        receives[1]["state"] = "failed"
        self.store(old_history(0, 3, sends[:2]), old_history(1, 3, receives))
        self.assertEqual(self.sides(), [([1], 5), ([0], None)])

    def test_signals_are_paired_apart_from_sends(self) -> None:
        bare = {"count": 0, "type": None, "reduction": None}
        sent = [call(1, "put", peer=1, count=3), call(2, "send", peer=1), call(3, "signal", peer=1)]
        sent[2].update(bare, state="failed")
        taken = [call(1, "recv", peer=0), call(2, "wait_signal", peer=0, **bare)]
        self.store(old_history(0, 2, sent), old_history(1, 2, taken))
        self.assertEqual(self.world()["differences"], [])
        taken.append(call(3, "wait_signal", peer=0, state="failed", **bare))
        self.store(old_history(0, 2, sent[:2]), old_history(1, 2, taken))
        self.assertEqual(self.sides(), [([1], 0), ([0], None)])
        self.assertIn("wait_signal #3 (from rank 0)", self.doctor())

    def test_old_histories_of_several_communicators_are_not_joined(self) -> None:
        self.store(*(old_history(n % 2, 2, [call(1, count=n)]) for n in range(4)))
        worlds = self.report()["worlds"]
        self.assertEqual([world["differences"] for world in worlds], [[]] * 4)
        self.assertIn("a folder of their own", worlds[0]["note"])
        self.assertEqual(len(self.traced_calls()), 4)

    def test_the_slowest_rank_is_found_whatever_the_clocks_say(self) -> None:
        def timed(rank: int, waits_ms: list[int | None]) -> Document:
            clock = (3 - rank) * 3_600_000_000
            calls = [
                call(n + 1, time_us=clock + n * 10**6, gpu_time_ns=ms and ms * 10**6)
                for n, ms in enumerate(waits_ms)
            ]
            return new_history(rank, 3, calls)

        # The third collective counts for nobody, because one rank has no time for it.
        self.store(timed(0, [50, 50, None]), timed(1, [50, 40, 1]), timed(2, [1, 2, 900]))
        world = self.world()
        self.assertEqual(world["slowest_rank"], 2)
        self.assertEqual(
            [(each["world_rank"], each["late_us"]) for each in world["waiting"]],
            [(2, 97_000), (1, 10_000), (0, 0)],
        )
        self.store(timed(0, [50, 50]), timed(1, [50, 48]), timed(2, [49, 50]))
        self.assertIsNone(self.world()["slowest_rank"])

    def test_a_spare_is_not_the_slowest_rank(self) -> None:
        busy = [call(n + 1, "graph_launch") for n in range(40)]
        self.store(
            new_history(0, 3, busy, waited_us=9_000_000),
            new_history(1, 3, busy, waited_us=5_000_000),
            new_history(2, 3, [], waited_us=0),
        )
        self.assertEqual(self.world()["slowest_rank"], 1)


if __name__ == "__main__":
    unittest.main()
