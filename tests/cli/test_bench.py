"""`tilewire bench ep` and `tilewire bench copy`."""

import os
import shutil
import subprocess

import pytest
from program import ROOT, json_output, output, tilewire

BRIEF = ["--warmup", 1, "--rounds", 3]


def on_ranks(ranks, *flags):
    return ["run", "-n", ranks, "--", "tilewire", "bench", "ep", *BRIEF, *flags]


@pytest.mark.parametrize(
    ("ranks", "dtype", "shape", "flags"),
    [
        (1, "float32", [3, 1, 1, 1], []),
        (2, "float16", [32, 256, 6, 64], []),
        (3, "bfloat16", [9, 130, 3, 7], ["--invariant"]),
        (8, "float32", [5, 7, 2, 5], []),
    ],
)
def test_every_contender_is_timed_and_verified(ranks, dtype, shape, flags):
    asked = dict(zip(["tokens", "hidden", "top_k", "num_experts"], shape, strict=True))
    for flag, value in zip(["--tokens", "--hidden", "--top-k", "--experts"], shape, strict=True):
        flags = [*flags, flag, value]
    result = json_output(*on_ranks(ranks, "--json", "--dtype", dtype, *flags))
    assert result.items() >= (asked | {"ranks": ranks, "dtype": dtype, "rounds": 3}).items()
    assert result["verified"]
    assert ("round_trip" in result) == (ranks > 1 and not result["oversubscribed"])
    assert list(result["contenders"]) == ["shared", "private", "floor"]
    for score in result["contenders"].values():
        for call in ("dispatch", "combine"):
            assert 0 < score[call]["median_us"] <= score[call]["p99_us"] < score["total"]["p99_us"]


def test_without_a_launcher_it_is_a_world_of_one():
    result = tilewire("bench", "ep", "--tokens", 2, "--hidden", 16, "--only", "shared", *BRIEF)
    assert result.returncode == 0
    assert result.stdout.startswith("1 rank; 2 tokens of 16 float16")
    assert "verified" in result.stdout
    assert "round 1 of 4" in result.stderr
    assert "\r" not in result.stderr


def test_odd_recorded_routing_is_verified(tmp_path):
    file = tmp_path / "odd.jsonl"
    file.write_text('{"topk_ids": [-1, -1]}\n{"topk_ids": [4, 4]}\n{"topk_ids": [-1, 0]}\n')
    assert "verified" in output(*on_ranks(3, "--routing", file, "--tokens", 1, "--hidden", 9))


@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("olmoe-1b-7b.jsonl", 64),
        ("deepseek-v3-decode.json", 256),
        ("deepseek-v3-prefill.json", 256),
    ],
)
def test_routing_from_real_models_is_verified(name, experts):
    file = ROOT.parent / "shared/routing" / name
    if not file.exists():
        pytest.skip(f"{file} is absent")
    result = json_output(*on_ranks(2, "--routing", file, "--hidden", 64, "--json"))
    assert (result["num_experts"], result["top_k"], result["verified"]) == (experts, 8, True)


def test_a_file_that_one_rank_cannot_read_fails_on_every_rank(tmp_path):
    for rank, text in enumerate(["[0]", "[oops]", "[0]"]):
        (tmp_path / f"{rank}.jsonl").write_text(f'\n{{"topk_ids": {text}}}')
    script = 'exec tilewire bench ep --routing "$TILEWIRE_RANK.jsonl"'
    result = tilewire("run", "-n", 3, "--", "sh", "-c", script, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("1.jsonl: line 2, column 15: not valid JSON") == 3


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--tokens", 1 << 20, "--hidden", 1 << 24], 1, "lower --tokens or --hidden"),
        (["--experts", 4], 1, "--top-k 6 needs as many distinct experts"),
        (["--tokens", 0], 2, "--tokens"),
        (["--dtype", "int8"], 2, "bfloat16"),
        (["--only", "mpi"], 2, "floor"),
        (["--routing", ""], 2, "name is empty"),
        (["--layer", 1], 2, "--routing"),
    ],
)
def test_an_impossible_request_is_refused(flags, status, message):
    result = tilewire("bench", "ep", *flags)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """The environment in which the library's results are spoilt."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    shim = tmp_path_factory.mktemp("faults") / "faults.so"
    source = ROOT / "tests/cli/faults.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{ROOT / 'include'}", source, "-o", shim, "-ldl"], check=True
    )
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": str(shim), "ASAN_OPTIONS": sanitizer}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("count", "rows, but should get"),
        ("swap", "combined token"),
        ("bit", "dispatched row"),
        ("element", "combined token 7, column 63"),
        ("nan", "is nan"),
        ("stale", "combined token"),
    ],
)
def test_a_wrong_result_on_one_rank_fails_the_benchmark(faulty, fault, message):
    flags = ["--tokens", 8, "--hidden", 64, "--dtype", "bfloat16", "--only", "private"]
    result = tilewire(*on_ranks(2, *flags), env=faulty | {"FAULT": fault})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("wrong result from 'private'") == 2
    assert message in result.stderr


def test_a_wrong_result_fails_the_demo(faulty):
    result = tilewire("demo", env=faulty | {"FAULT": "swap"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "differs from one process's" in result.stderr


BRIEF_COPY = ["bench", "copy", "--turns", 1, "--mib", 1]


def test_every_kind_of_copy_is_timed_and_verified():
    result = json_output(*BRIEF_COPY, "--json")
    assert result["verified"]
    rows = [(row["caller"], row["batch"]) for row in result["small"]]
    assert rows == [("host", 1), ("host", 16), ("kernel", 1), ("kernel", 16)]
    for row in result["small"]:
        assert 0 < row["median_ns"] <= row["p99_ns"]
        if len(os.sched_getaffinity(0)) > 1:
            trips = row["median_ns"] / result["round_trip"]["median_ns"]
            assert row["round_trips"] == pytest.approx(trips)
    assert [row["start"] for row in result["large"]] == ["written", "cold", "asleep"]
    for row in result["large"]:
        assert row["of_memcpy"] == pytest.approx(row["engine_gb_s"] / row["memcpy_gb_s"])


def test_on_one_core_copies_have_no_round_trip_and_no_engine_thread():
    core = {min(os.sched_getaffinity(0))}
    text = output(*BRIEF_COPY, preexec_fn=lambda: os.sched_setaffinity(0, core))
    assert text.startswith("Engine: waiter\n\n")
    assert "missed" in text


def test_copies_are_timed_neither_under_a_launcher_nor_on_sim():
    for result, message in [
        (tilewire("run", "-n", 2, "--", "tilewire", *BRIEF_COPY), "runs alone"),
        (tilewire(*BRIEF_COPY, env={"TILEWIRE_DEVICE": "sim"}), "the device is sim"),
    ]:
        assert (result.returncode, result.stdout) == (1, "")
        assert message in result.stderr


@pytest.mark.parametrize("nbytes", [64, 1 << 20])
def test_a_wrong_copy_fails_the_benchmark(faulty, nbytes):
    result = tilewire(*BRIEF_COPY, env=faulty | {"FAULT": str(nbytes)})
    assert (result.returncode, result.stdout) == (1, "")
    assert f"wrong result from a copy of {nbytes} bytes" in result.stderr


BRIEF_TASKS = ["bench", "tasks", "--tasks", 131, "--rounds", 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_packed_format_is_timed_and_within_its_bound(dtype):
    flags = ["--hidden", 1000, "--dtype", dtype, "--rows", "1,100", "--turns", 1]
    result = json_output("bench", "rows", *flags, "--json")
    assert result["verified"]
    assert [row["rows"] for row in result["rates"]] == [6] * 4 + [102] * 4
    errors = {row["format"]: row for row in result["errors"]}
    assert [row["bytes"] for row in errors.values()] == [1056] * 4
    assert all(0.5 < row["worst_of_bound"] <= 1 for row in errors.values())
    assert errors["int8 groups"]["outliers"] < errors["int8 row"]["outliers"]


def test_a_wrong_packed_value_fails_the_benchmark(faulty):
    result = tilewire("bench", "rows", "--rows", 6, env=faulty | {"FAULT": "40"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "int8 row: element 8 of row 0" in result.stderr


def test_every_pattern_of_tasks_is_timed_and_verified():
    result = json_output(*BRIEF_TASKS, "--workers", 1, "--work-ns", 2000, "--json")
    assert (result["verified"], result["tasks"], result["workers"]) == (True, 131, 1)
    assert list(result["patterns"]) == ["chain", "fan-out", "stencil", "deferred"]
    for scores in result["patterns"].values():
        assert list(scores) == ["direct", "inferred", "alone", "beside"]
        assert all(2000 < score["median_ns"] <= score["p99_ns"] for score in scores.values())
    assert "stencil" in output(*BRIEF_TASKS)


def test_a_skipped_task_fails_the_benchmark(faulty):
    result = tilewire(*BRIEF_TASKS, env=faulty | {"FAULT": "70"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "direct gave a wrong result for the chain" in result.stderr
