"""Runs the ncclpp-bench that $BENCH names, as a user would."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

BENCH = Path(os.environ["BENCH"])
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
REPORT = EXAMPLES / "tools/bench/report.py"
STORED = Path(__file__).with_name("overhead_v1.json")
COLLECTIVES = (
    "all_reduce all_gather reduce_scatter broadcast reduce alltoall gather scatter sendrecv"
)
Outcome = subprocess.CompletedProcess[str]


def run(*command: str | Path, **environment: str) -> Outcome:
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=110
    )


def bench(flags: str, **environment: str) -> Outcome:
    return run(BENCH, *flags.split(), **environment)


def launch(size: int, flags: str, *prefix: Path) -> list[Outcome]:
    def rank(index: int) -> Outcome:
        job = {"RANK": str(index), "LOCAL_RANK": str(index), "WORLD_SIZE": str(size)}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        return run(*prefix, BENCH, *flags.split(), NCCLPP_JOB_ID=f"bench-{os.getpid()}", **job)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


def report(*words: str | Path) -> Outcome:
    return run(sys.executable, REPORT, *words)


def cells(table: str) -> list[list[str]]:
    return [line.split() for line in table.splitlines() if not line.startswith("#")]


class Case(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def succeeded(self, outcome: Outcome) -> str:
        self.assertEqual(outcome.returncode, 0, f"{outcome.args}\n{outcome.stdout}{outcome.stderr}")
        return outcome.stdout

    def refused(self, outcome: Outcome, status: int, message: str) -> None:
        self.assertEqual(outcome.returncode, status, outcome.stderr)
        self.assertIn(message, outcome.stderr)

    def verified(self, outcome: Outcome, rows: int | None = None) -> Any:
        """The JSON of a run in which every collective gave right results."""
        document = json.loads(self.succeeded(outcome))
        self.assertEqual({row["collective"] for row in document["rows"]}, set(COLLECTIVES.split()))
        for row in document["rows"]:
            self.assertEqual(row["out_of_place"]["wrong"], 0, row)
            if row["collective"] not in ("alltoall", "sendrecv"):
                self.assertEqual(row["in_place"]["wrong"], 0, row)
        if rows is not None:
            self.assertEqual(len(document["rows"]), rows)
        return document

    def as_if_measured(self, document: Any, name: str) -> Path:
        """Made-up input for report.py, which refuses the simulator's."""
        document["machine"] |= {"simulator": False, "optimized": True}
        (self.folder / name).write_text(json.dumps(document))
        return self.folder / name


class Results(Case):
    def test_every_type_and_reduction(self) -> None:
        outcome = bench("reduce_scatter -g 3 -e 1K -n 1 -w 0 -d all -o all")
        rows = cells(self.succeeded(outcome))
        self.assertEqual(len(rows), 5 * (10 if "Skipping f8" in outcome.stdout else 12))
        self.assertEqual({(row[8], row[12]) for row in rows}, {("0", "0")})

    def test_output_that_cannot_be_written(self) -> None:
        brief = "-g 1 -e 8 -n 1"
        saved = self.folder / "saved.json"
        for line in (
            "--help >/dev/full",
            f"{brief} >/dev/full",
            f"{brief} >&-",
            f"{brief} --json >/dev/full",
            f"{brief} --json /dev/full",
            f"{brief} --json {saved} >&-",
            "--overhead -t 2 >/dev/full",
        ):
            with self.subTest(line):
                outcome = run("sh", "-c", f'exec "$0" {line}', BENCH)
                self.assertEqual(outcome.returncode, 1, outcome.stderr)
                self.assertIn("cannot write", outcome.stderr)
        for target in ("/dev/full", "&-"):
            line = f'exec "$0" "$1" table "$2" >{target}'
            outcome = run("sh", "-c", line, sys.executable, REPORT, STORED)
            self.assertEqual(outcome.returncode, 1, outcome.stderr)
            self.assertIn("cannot write", outcome.stderr)

    def test_every_root_and_raw_too(self) -> None:
        self.verified(bench("all -g 3 -e 1K -n 1 -r all --compare --rounds 2 --json"), 5 + 4 * 3)

    def test_nccl_without_gather_or_fp8(self) -> None:
        old = {"NCCLPP_SIM_NCCL_VERSION": "22105"}
        self.verified(bench("all -g 2 -e 1K -n 1 --compare --rounds 1 --json", **old), 9)
        self.assertIn("Skipping f8e4m3", self.succeeded(bench("-g 1 -e 8 -n 1 -d all", **old)))

    def test_graphs(self) -> None:
        self.verified(bench("all -g 2 -e 1K -n 2 -G 2 --compare --rounds 1 --json"), 9)

    def test_graph_without_warm_up(self) -> None:
        self.verified(bench("all -g 2 -e 1K -n 1 -G 1 -w 0 --json"), 9)

    def test_more_than_one_piece_of_data(self) -> None:
        rows = cells(self.succeeded(bench("all_gather -g 2 -b 5M -e 5M -d int8 -n 1 -w 0")))
        self.assertEqual([(row[8], row[12]) for row in rows], [("0", "0")])

    def test_corruption_is_found_in_every_collective(self) -> None:
        for name in COLLECTIVES.split():
            with self.subTest(name):
                root = "-r 1" if name in ("reduce", "gather") else ""
                outcome = bench(f"{name} -g 2 -e 1K -n 1 {root}", NCCLPP_SIM_CORRUPT="0-1")
                self.assertEqual(outcome.returncode, 1, outcome.stdout)
                self.assertRegex(outcome.stdout, r"Out of bounds values : [1-9]\d* FAILED")


class Format(Case):
    def test_columns_of_nccl_tests(self) -> None:
        table = self.succeeded(bench("-b 8 -e 1K -f 8 -n 1"))
        heading = next(line for line in table.splitlines() if "redop" in line)
        results = " time algbw busbw #wrong"
        self.assertEqual(heading.split(), f"# size count type redop root{results * 2}".split())
        self.assertEqual(
            [(*row[:5], len(row)) for row in cells(table)],
            [(str(size), str(size // 4), "float", "sum", "-1", 13) for size in (8, 64, 512)],
        )
        self.assertIn("# Out of bounds values : 0 OK", table)
        self.assertIn("simulator: times and bandwidth figures mean nothing", table)

    def test_sizes_and_bandwidths_of_nccl_tests(self) -> None:
        whole, shared = (1000, 250, 1.0), (960, 60, 0.75)
        expected = dict.fromkeys(COLLECTIVES.split(), shared)
        expected |= dict.fromkeys(("broadcast", "reduce", "sendrecv"), whole)
        expected["all_reduce"] = (1000, 250, 1.5)
        document = self.verified(bench("all -e 1000 -n 1 --json"), 9)
        self.assertEqual((document["version"], len(document["machine"]["ranks"])), (1, 4))
        for row in document["rows"]:
            size, count, factor = expected[row["collective"]]
            result = row["out_of_place"]
            self.assertEqual((row["bytes"], row["count"]), (size, count))
            self.assertAlmostEqual(result["algbw"] * result["time_us"] * 1e3 / size, 1, places=4)
            self.assertAlmostEqual(result["busbw"] / result["algbw"], factor, places=4)

    def test_comparison(self) -> None:
        path = self.folder / "run.json"
        table = self.succeeded(bench(f"-g 2 -e 64 -n 1 --compare --rounds 1 --json {path}"))
        result = json.loads(path.read_text())["rows"][0]["out_of_place"]
        ratio = result["time_us"] / result["raw_time_us"]
        self.assertAlmostEqual(result["ratio"]["median"] / ratio, 1, places=4)
        self.assertAlmostEqual(float(cells(table)[0][14]), ratio, delta=0.001 + ratio / 1e4)

    def test_unchecked_is_not_called_right(self) -> None:
        table = self.succeeded(bench("-g 1 -e 8 -n 1 -c 0"))
        self.assertEqual(cells(table)[0][8], "N/A")
        self.assertNotIn("OK", table)

    def test_each_row_of_the_json_has_a_line(self) -> None:
        lines = self.succeeded(bench("-g 1 -b 4 -e 16 -f 2 -n 1 --json")).splitlines()
        self.assertEqual([line.count('{"collective": "all_reduce", ') for line in lines], [1, 1, 1])
        self.assertRegex(lines[0], '^{"format": "ncclpp-bench", "version": 1, ')


class CommandLine(Case):
    def test_help_needs_no_gpu(self) -> None:
        self.assertIn("--minbytes", self.succeeded(bench("--help", NCCLPP_SIM_DRIVER="missing")))

    def test_spellings(self) -> None:
        table = self.succeeded(bench("all_to_all -g1 -t 1 --minbytes=1k --maxbytes 2K -i .5K -n1"))
        self.assertEqual([row[0] for row in cells(table)], ["1024", "1536", "2048"])

    def test_the_last_of_a_repeated_flag_counts_and_numbers_are_decimal(self) -> None:
        self.assertIn(" iters: 10 ", self.succeeded(bench("-g 1 -e 8 -n 2 --iters 010")))

    def test_a_collective_after_json_is_no_file(self) -> None:
        document = json.loads(self.succeeded(bench("-g 1 -e 16 -n 1 gather -J reduce scatter")))
        named = [row["collective"] for row in document["rows"]]
        self.assertEqual(named, ["gather", "reduce", "scatter"])

    def test_mistakes(self) -> None:
        for flags, message in {
            "--fast": "there is no option --fast",
            "allreduc": 'there is no collective "allreduc"',
            "-b": "-b needs a value",
            "-b 1X": "-b 1X: expected a size",
            "-b K": "-b K: expected a size",
            "-e -1": "-e -1: expected a size",
            "-b 2K -e 1K": "more than -e",
            "-i 0": "-i must be above 0",
            "-n 0": "-n 0: expected a whole number, 1 or more",
            "-f 1.5": "-f 1.5: expected a whole number",
            "-d real": "-d real: expected int8,",
            "-o xor": "-o xor: expected sum,",
            "-t 2": "use -g",
            "-g 5": "-g 5: only 4 visible",
            "-g 2 -r 2": "the ranks are 0 to 1",
            "--compare=1": "takes no value",
            "--compare=true": "takes no value",
            "--minbytes= 8": "--minbytes needs a value",
            "-n x -n 1": "-n x: expected a whole number",
            "--fast --help": "there is no option --fast",
            "--effort 2": "--effort needs --overhead",
            "--overhead -n 5": "--iters does not go with --overhead",
            "--overhead --only lifetime": "has no rows",
        }.items():
            with self.subTest(flags):
                self.refused(bench(flags), 2, message)

    def test_failures(self) -> None:
        self.refused(bench(f"-g 1 --json {self.folder}/no/run.json"), 1, "cannot write")
        self.refused(bench("", NCCLPP_SIM_DRIVER="no_gpu"), 1, "no GPU is visible")


class Launched(Case):
    def test_only_the_first_rank_prints(self) -> None:
        first, *others = launch(3, "all -e 1K -n 1 --compare --rounds 1 --json")
        machine = self.verified(first, 9)["machine"]
        self.assertEqual((len(machine["ranks"]), machine["shared_gpu"]), (3, False))
        self.assertEqual([self.succeeded(other) for other in others], ["", ""])

    def test_one_gpu_for_each_process(self) -> None:
        for outcome in launch(2, "-g 2"):
            self.refused(outcome, 2, "under a launcher each process drives one GPU")


class Overhead(Case):
    def test_script_and_table(self) -> None:
        script = [EXAMPLES / "tools/bench/overhead", BENCH.parent, self.folder]
        flags = "-e 1K --effort 0.001".split()
        printed = self.succeeded(
            run(*script, *flags, NCCLPP_BENCH_PROGRAM=BENCH.name, NCCLPP_BENCH_RUNS="1")
        )
        self.assertNotRegex(printed, r"(?m)( met|MISSED)$")
        paths = sorted(self.folder.glob("*.json"))
        self.refused(report("table", *paths), 1, "simulator")

        alone, pair = (json.loads(path.read_text()) for path in paths)
        calls = ["host", "host_ref", "host_floor", "vs_nonblocking"]
        self.assertCountEqual(
            [row["id"] for row in alone["rows"] + pair["rows"]],
            [f"{call}.{row}" for call in ("send_recv", "all_reduce") for row in calls]
            + ["group.send_recv", "group.all_reduce", "completion.1024", "wait", "graph"]
            + [f"profile.{row}" for row in ("before", "before_ref", "after", "after_event", "cold")]
            + ["profile.cold_event", "profile.cold_events", "lifetime"],
        )
        # A call that went past the stamps would seem to reach NCCL before it began.
        for row in pair["rows"]:
            self.assertGreaterEqual(min(row["ncclpp_us"]["q1"], row["baseline_us"]["q1"]), 0, row)

        runs = []
        for index, (owner, reference) in enumerate([(1.01, 1.05), (1.3, 1.06), (1.04, 1.0)]):
            pair["rows"][0]["result"]["median"] = owner
            pair["rows"][1]["result"]["median"] = reference
            runs.append(self.as_if_measured(pair, f"made-up-{index}"))
        table = self.succeeded(report("table", *runs))
        self.assertRegex(table, r"(?m)2 ranks \|.* 1\.040 \(1\.010 to 1\.300\) .*\| 3 \|$")
        self.assertRegex(table, r"reference \|.* 1\.050 ")

    def test_ranks_as_threads(self) -> None:
        outcome = bench("--overhead -t 2 --effort 0.001 --json")
        rows = json.loads(self.succeeded(outcome))["rows"]
        self.assertEqual(
            [row["id"] for row in rows],
            [f"all_reduce.{row}" for row in ("host", "host_ref", "host_floor")],
        )
        self.assertIn("2 ranks as threads", rows[0]["title"])

    def test_buckets_and_arenas(self) -> None:
        outcome = bench("--overhead -t 2 --only buckets -e 500K --effort 0.001 --json")
        rows = json.loads(self.succeeded(outcome))["rows"]
        fitting = ["256x1K", "gpt2_small", "8x1K", "16x1K"]
        self.assertEqual(
            [row["id"] for row in rows],
            [f"bucket.{name}{baseline}" for name in fitting for baseline in ("", ".by_hand")]
            + ["arena.1K.single", "arena.1K", "arena.16x1K"],
        )


class Report(Case):
    def table_of(self, content: str, encoding: str = "utf-8") -> Outcome:
        (self.folder / "run.json").write_text(content, encoding=encoding)
        return report("table", self.folder / "run.json")

    def test_a_stored_run_of_version_1_still_opens(self) -> None:
        table = self.succeeded(report("table", STORED))
        self.assertEqual(table.count("\n| "), 2 + len(json.loads(STORED.read_text())["rows"]))
        self.assertIn("2 ranks | 8.5 µs | 8.88 µs | 1.059 (1.059 to 1.059) | 1.007 (", table)

    def test_files_that_were_saved_again_say_the_same(self) -> None:
        text = STORED.read_text()
        expected = self.succeeded(report("table", STORED))
        for name, (content, encoding) in {
            "byte order mark": (text, "utf-8-sig"),
            "UTF-16": (text, "utf-16"),
            "pasted": (f"```json\n// Monday\n{text.replace('}]', '},]')}```\n", "utf-8"),
            "numbers as text": (re.sub(r": ([\d.]+)", r': "\1"', text), "utf-8"),
            "keywords": (text.replace('"ratio"', '" RATIO. "'), "utf-8"),
            "white space": (text.replace("Host time", "Host\u00a0\\ntime"), "utf-8"),
        }.items():
            with self.subTest(name):
                self.assertEqual(self.succeeded(self.table_of(content, encoding)), expected)

    def test_a_bad_file_gets_one_line_that_names_the_place(self) -> None:
        text = STORED.read_text()
        for content, message in {
            "": "is empty",
            text[:200]: "is not JSON",
            "[" * 100_000: "is not JSON",
            "[]": "is not from ncclpp-bench",
            '{"format": "ncclpp-bench"}': "version is missing",
            text.replace('"version": 1', '"version": 2'): "has version 2",
            text.replace("1.05882", "NaN"): "rows[0].result.median should be a number, but is NaN",
            text.replace('"ratio"', '"ms"'): "rows[0].unit should be ratio or ns or us",
            text.replace('"rows": [', '"rows": [3, '): "rows[0] should be an object, but is 3",
            text.replace('"ranks": [', '"ranks": [], "": ['): "machine.ranks should be a list",
            text.replace('"simulator": false', '"simulator": 0'): "should be true or false",
        }.items():
            with self.subTest(message):
                outcome = self.table_of(content)
                self.refused(outcome, 1, message)
                self.assertRegex(outcome.stderr, r"\Aerror: .*run\.json.*\n\Z")
        self.refused(report("table", self.folder), 1, "Is a directory")

    def test_only_a_chart_needs_matplotlib(self) -> None:
        bare = (sys.executable, "-I", "-S", REPORT)
        self.succeeded(run(*bare, "table", STORED))
        self.refused(run(*bare, "chart", STORED), 1, "a chart needs matplotlib")


class Charts(Case):
    @classmethod
    def setUpClass(cls) -> None:
        if find_spec("matplotlib") is None:
            print("SKIPPED: needs matplotlib")
            sys.exit(77)

    def dots(self, svg: str, series: str) -> list[float]:
        """How far across each dot is."""
        found = ElementTree.fromstring(svg).findall(f".//*[@id='{series}']//{{*}}use")
        return [float(dot.attrib["x"]) for dot in found]

    def test_overhead(self) -> None:
        document = json.loads(STORED.read_text())
        del document["rows"][1:]
        runs = []
        for index, ratio in enumerate([1.0, 1.1, 1.3]):
            document["rows"][0]["result"]["median"] = ratio
            runs.append(self.as_if_measured(document, f"made-up-{index}"))
        svg = self.succeeded(report("chart", *runs))
        first, second, third = self.dots(svg, "result")
        self.assertAlmostEqual((third - first) / (second - first), 3, places=3)
        self.assertEqual(len(self.dots(svg, "control")), 3)
        self.assertIn("Host time, 1 KiB all-reduce, 2 ranks", svg)

    def test_bandwidth(self) -> None:
        document = json.loads(self.succeeded(bench("-g 2 -b 0 -e 64 -f 4 -d int8 -n 1 --json")))
        svg = self.succeeded(report("chart", self.as_if_measured(document, "a.json")))
        self.assertEqual(len(self.dots(svg, "curve0")), 4)
        self.assertIn("all_reduce int8 sum, 2 ranks", svg)
        document["machine"]["shared_gpu"] = True
        self.refused(report("chart", self.as_if_measured(document, "a.json")), 1, "GPU of its own")


class OneGpu(Case):
    """Also runs on a real GPU, so it must be short."""

    def test_one_rank(self) -> None:
        self.verified(bench("all -g 1 -e 1M -n 2 -G 1 --compare --rounds 1 --json"), 9)

    def test_ranks_sharing_it(self) -> None:
        flags = "all -e 64K -d bfloat16 -o avg -n 1 -w 0 --compare --rounds 1 --json"
        first, *others = launch(2, flags, EXAMPLES / "share_gpu.sh")
        self.assertTrue(self.verified(first, 9)["machine"]["shared_gpu"])
        self.assertIn("bandwidth figures mean nothing", first.stderr)
        for other in others:
            self.succeeded(other)


if __name__ == "__main__":
    unittest.main()
