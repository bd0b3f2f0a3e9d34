"""The GPU bundle's verdicts on made-up outcomes, and its schedule on small processes."""

import json
import subprocess
import tempfile
import time
import unittest
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

from bench.gpu_run import checks, library, main, memory, runs, speed, timeline
from bench.gpu_run.speed import AUTOTUNE, BERTH, EAGER, GRAPHS, TRAINER
from bench.gpu_run.steps import FAILED, OUT_OF_TIME, PASSED, SKIPPED, Command, Outcome, Outcomes, Runner, Step
from bench.gpu_run.verdict import MEASURED, MET, MISSED, NOT_MEASURED, Row, markdown, merge

HEADLINE = replace(speed.HEADLINE, least_speed=2, most_ms=7, most_mib=800)


def passed(report: Any, seconds: float = 0) -> Outcome:
    return Outcome(PASSED, report=report, seconds=seconds)


def step_of(ms: float, mib: int = 1000) -> Outcome:
    report = {"batch": 16, "images_per_s": 16_000 / ms, "peak_reserved_bytes": mib << 20}
    return passed(report | {"dtype": "bfloat16", "graph": True})


def race(changes: dict[str, Outcome]) -> Outcomes:
    sides = {BERTH: step_of(5, 700), TRAINER: step_of(30), EAGER: step_of(20), GRAPHS: step_of(12, 2000)}
    sides |= {AUTOTUNE: step_of(13)} | changes
    return Outcomes({HEADLINE.name(side): outcome for side, outcome in sides.items()})


class Verdicts(unittest.TestCase):
    def expect(self, row: Row, verdict: str, value: str = "", note: str = "") -> None:
        self.assertEqual((row.verdict, row.value), (verdict, value))
        self.assertIn(note, row.note)

    def test_nothing_is_met_without_outcomes(self) -> None:
        rows = [row for job in main.JOBS for row in job.rows(Outcomes())]
        self.assertEqual({(row.verdict, row.value, row.note) for row in rows}, {(NOT_MEASURED, "", "not run")})

    def test_the_fastest_peer_is_the_baseline(self) -> None:
        self.expect(speed.speed_row(race({}), HEADLINE), MET, "2.40x", "reduce-overhead 12.00 ms (the baseline)")
        self.expect(speed.reserved_row(race({}), HEADLINE), MET, "0.35x")
        self.expect(speed.speed_row(race({TRAINER: step_of(8)}), HEADLINE), MISSED, "1.60x")
        self.expect(speed.reserved_row(race({TRAINER: step_of(8)}), HEADLINE), MISSED, "0.70x")

    def test_a_lacking_peer_is_named_and_gives_no_success(self) -> None:
        late = Outcome(OUT_OF_TIME)
        self.expect(speed.speed_row(race({AUTOTUNE: late}), HEADLINE), MET, "2.40x", "lacks max-autotune: out of time")
        self.expect(speed.speed_row(race({GRAPHS: late}), HEADLINE), NOT_MEASURED, "2.60x", "lacks reduce-overhead")
        self.expect(speed.speed_row(race({GRAPHS: late, BERTH: step_of(10)}), HEADLINE), MISSED, "1.30x")
        self.expect(speed.speed_row(race({BERTH: Outcome(FAILED)}), HEADLINE), NOT_MEASURED, "", "Berth: failed")

    def test_a_step_and_an_option(self) -> None:
        self.expect(speed.step_row(race({}), HEADLINE), MET, "5.00 ms", "bfloat16, replayed")
        self.expect(speed.step_row(race({BERTH: step_of(8)}), HEADLINE), MISSED, "8.00 ms")
        self.expect(speed.own_memory_row(race({}), HEADLINE), MET, "700 MiB")
        self.expect(speed.own_memory_row(race({BERTH: step_of(5, 801)}), HEADLINE), MISSED, "801 MiB")
        self.expect(speed.step_row(race({}), replace(HEADLINE, most_ms=None)), MEASURED, "5.00 ms")
        outcomes = race({speed.DEFAULTS: step_of(5), "capture=false": step_of(10), "deterministic=false": step_of(4)})
        self.expect(speed.option_row(outcomes, "The gain of capture"), MEASURED, "2.00x")
        self.expect(speed.option_row(outcomes, "The cost of determinism"), MEASURED, "1.25x")

    def test_steady_epochs_leave_out_the_first(self) -> None:
        outcomes = Outcomes()
        outcomes[runs.EPOCHS] = passed({"train": 8, "val": 2, "ends": [20, 21, 22]}, seconds=25)
        outcomes[runs.EPOCHS_PEER] = passed({"train": 8, "val": 2, "ends": [20, 30, 40]}, seconds=50)
        outcomes[runs.BESIDE_BUSY] = passed({"ends": [2.5, 2.6]}, seconds=1)
        rows = {row.figure: row for row in runs.rows(outcomes)}
        self.expect(rows["BCCD beside a busy process, the first epoch"], MISSED, "2.5 s")
        self.expect(rows["A steady epoch from JPEG files"], MET, "10.00x")
        self.expect(rows["The whole run, with start-up"], MEASURED, "2.00x")

    def test_the_library_is_judged_by_the_faster_peer_and_the_slowest_op(self) -> None:
        def record(name: str, **seconds: float) -> dict[str, Any]:
            return {"name": name, "backward": True} | {side: {"seconds": time} for side, time in seconds.items()}

        outcomes = Outcomes()
        outcomes[library.OPS] = passed([record("add", berth=1, eager=2), record("sum", berth=2, eager=1)])
        outcomes["The GPT, 16 x 1,024, beside PyTorch"] = passed([record("gpt", berth=1, eager=2, compiled=1.2)])
        *_, gpt, op = library.rows(outcomes)
        self.expect(gpt, MET, "1.20x")
        self.expect(op, MISSED, "0.50x", "sum with its gradient 0.50x; add")

    def test_a_suite_must_run_whole_and_clean(self) -> None:
        def row(status: str, output: str = "", **changes: Any) -> Row:
            report = {"passed": ["A"], "failed": [], "skipped": [], "findings": 0} | changes
            outcome = Outcome(status, report=report if status != OUT_OF_TIME else None, output=output)
            return checks.suite_row(Outcomes({"Suite, racecheck: ops_test": outcome}), "Suite", "racecheck")

        self.expect(row(PASSED), MET, "1 passed, 0 failed, 0 findings")
        self.expect(row(PASSED, findings=2), MISSED, "1 passed, 0 failed, 2 findings")
        self.expect(row(FAILED, failed=["B"]), MISSED, "1 passed, 1 failed, 0 findings", "B")
        self.expect(row(PASSED, skipped=["B"]), NOT_MEASURED, "", "1 skipped: B")
        self.expect(row(OUT_OF_TIME), NOT_MEASURED, "", "out of time")
        self.expect(row(FAILED, "Error: Device not supported"), NOT_MEASURED)

    def test_resuming_counts_only_after_a_kill(self) -> None:
        def row(killed_at: int, digest: str) -> Row:
            reports = {"epochs": 50, "digest": "a"}, {"epochs": killed_at}, {"digest": digest}
            outcomes = Outcomes(zip(checks.bccd_names("yolo11n"), map(passed, reports), strict=True))
            return checks.resume_row(outcomes, "yolo11n")

        self.expect(row(25, "a"), MET, "Identical")
        self.expect(row(25, "b"), MISSED, "Different")
        self.expect(row(50, "a"), NOT_MEASURED)

    def test_the_limit_by_process_or_else_by_card(self) -> None:
        def row(processes: list[list[str]], used: str) -> Row:
            answers = [[], [["80000", "500"]], processes, [["80000", used]]]
            with mock.patch.object(memory, "query_smi", side_effect=answers):
                before, during = memory.read_card("0", 7), memory.read_card("0", 7)
            outcome = passed(memory.summarize(before, [during]))
            return memory.limit_row(Outcomes({memory.GROWING: outcome, memory.AT_ONCE: outcome}))

        self.expect(row([["6", "9000"], ["7", "8000"]], "17500"), MET, "10.00%")
        self.expect(row([["7", "8080"]], "8580"), MISSED, "10.10%")
        self.expect(row([["7", "[N/A]"]], "8420"), MET, "9.90%", "was not listed")
        self.expect(row([], "500"), NOT_MEASURED)

    def test_the_allocator_is_judged_on_its_worst_trace_without_python(self) -> None:
        times = [("a", 300), ("b", 250), ("b", 230)]
        outcomes = Outcomes()
        outcomes[memory.ALLOCATORS] = passed({"berth": {"a": 20, "b": 20}, "rival": {"a": 60, "b": 900}})
        outcomes[memory.TORCH_ALLOCATOR] = passed(
            [{"trace": trace, "ns_per_event": ns, "python_call_ns": 200} for trace, ns in times]
        )
        _, torch, cuda, *_ = memory.rows(outcomes)
        self.expect(torch, MISSED, "1.50x", "`b`")
        self.expect(cuda, MET, "3.00x", "`a`")


class Tables(unittest.TestCase):
    def test_merging_keeps_a_miss_and_what_was_measured(self) -> None:
        row = Row("figure", "target")
        met, missed, late, absent = row.judge("2", True), row.judge("1", False), row.lacks("late"), row.lacks("not run")
        self.assertEqual(merge([[missed, met, late], [met, absent, absent]]), [missed, met, late])

    def test_a_note_stays_in_its_cell(self) -> None:
        self.assertTrue(markdown([Row("figure", note="a|b\nc")]).endswith(r"| not measured | a\|b c |"))

    def test_each_card_has_its_own(self) -> None:
        steps = {name: asdict(outcome) for name, outcome in race({}).items()}
        results = {"version": main.VERSION, "commit": "abc", "peers": "peers", "rehearsal": False, "steps": steps}
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, name) for name in "abc"]
            for file, card in zip(files, ("H100", "H200", "H100"), strict=True):
                file.write_text(json.dumps(results | {"card": card}))
            text = main.tables(files)
            self.assertEqual([text.count(part) for part in ("on H100", "on H200", "| 2.40x |")], [1, 1, 2])
            files[0].write_text("[]")
            self.assertRaisesRegex(ValueError, "is not a results file", main.tables, files)


class Timeline(unittest.TestCase):
    def test_the_last_of_the_largest_graphs_is_summed_up(self) -> None:
        ours = "void berth::kernels::cuda::map<berth::kernels::Add>(berth::kernels::Add)"
        records = [(0, 9, 1, ours)] * 3 + [(9_000_000, 9_500_000, 3, "memcpy")]
        records += [(1_000_000, 2_000_000, 2, ours), (1_500_000, 3_000_000, 2, "sm90_xmma_wgrad")]
        records += [(3_250_000, 4_000_000, 2, ours)]
        with tempfile.NamedTemporaryFile("w") as file:
            file.writelines(f"{start}\t{end}\t7\t{launch}\t4\t256\t{name}\n" for start, end, launch, name in records)
            file.flush()
            step = timeline.last_step(Path(file.name))
        expected = [
            "3 kernels in 3.00 ms: 3.25 ms of kernel time, 0.25 ms idle",
            "  1.750 ms     2 x   875.0 us  map<Add>",
            "  1.500 ms     1 x  1500.0 us  library wgrad",
        ]
        self.assertEqual(timeline.summary(step).splitlines(), expected)
        self.assertEqual(timeline.listing(step).splitlines()[-1], "2250.0\t750.0\t7\t4\t256\tmap<Add>")


class Schedule(unittest.TestCase):
    def run_steps(self, seconds: float, *steps: Step) -> Outcomes:
        with tempfile.TemporaryDirectory() as folder:
            runner = Runner(Path(folder), time.monotonic() + seconds, lambda *_: None)
            runner.run(list(steps))
        return runner.outcomes

    def step(self, name: str, script: str, **options: Any) -> Step:
        return Step(name, Command(("sh", "-c", f"{script} && echo 1")), **options)

    def test_lanes_run_together_and_before_what_is_timed(self) -> None:
        outcomes = self.run_steps(
            60,
            self.step("optional", "test -e timed", optional=True),
            self.step("timed", "test -e a -a -e b && touch timed"),
            self.step("a", "touch a && until test -e b; do sleep 0.01; done", lane="a"),
            self.step("b", "until test -e a; do sleep 0.01; done && touch b", lane="b"),
        )
        self.assertEqual([outcome.report for outcome in outcomes.values()], [1, 1, 1, 1])

    def test_a_late_lane_is_killed_and_leaves_time(self) -> None:
        outcomes = self.run_steps(
            4,
            self.step("slow", "sleep 60", lane="a"),
            self.step("needs it", "true", after="slow"),
            self.step("killed", "sleep 60", watch=lambda _: True, read=str),
            self.step("fails", "exit 5"),
            Step("says nothing", Command(("true",))),
            Step("is absent", Command(("./absent",))),
        )
        statuses = [outcome.status for outcome in outcomes.values()]
        self.assertEqual(statuses, [OUT_OF_TIME, SKIPPED, PASSED, FAILED, FAILED, FAILED])
        self.assertEqual(outcomes["fails"].reason, "exit code 5")

    def test_a_child_that_left_the_group_is_killed_too(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            script = f"setsid flock {file.name} sh -c 'echo > {file.name}; sleep 60'"
            self.run_steps(60, self.step("parent", script, watch=lambda _: Path(file.name).stat().st_size > 0))
            self.assertEqual(subprocess.run(["flock", "--timeout=20", file.name, "true"], check=False).returncode, 0)


if __name__ == "__main__":
    unittest.main()
