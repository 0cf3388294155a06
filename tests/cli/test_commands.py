"""`tilewire demo`, `info`, `--version` and `--help`."""

import os
import re

import pytest
from program import ROOT, json_output, output, tilewire


@pytest.mark.parametrize(
    ("words", "ranks"),
    [(["demo"], 2), (["demo", "-n", 1], 1), (["run", "-n", 3, "--", "tilewire", "demo"], 3)],
)
def test_the_demo_delivers_every_row_and_matches_one_process(words, ranks):
    text = output(*words)
    table = re.findall(r"^ +(\d+) +(\d+) +[█░]+ +(\d+) ", text, re.MULTILINE)
    numbers, experts, rows = ([int(cell) for cell in column] for column in zip(*table, strict=True))
    assert numbers == list(range(ranks))
    assert sum(experts) == 32
    assert sum(rows) == ranks * 128 * 4
    assert ranks == 1 or rows[0] > 1.5 * rows[-1]
    assert f"All {ranks * 128} tokens match" in text


def test_the_version_is_the_headers():
    parts = re.findall(r"#define TW_VERSION_\w+ (\d+)", (ROOT / "include/tilewire.h").read_text())
    assert output("--version") == f"tilewire {'.'.join(parts)}\n"


def test_info_describes_what_this_process_may_use():
    cpu = min(os.sched_getaffinity(0))
    info = json_output("info", "--json", preexec_fn=lambda: os.sched_setaffinity(0, [cpu]))
    assert info["machine"]["cores"] == info["machine"]["hardware_threads"] == 1
    assert info["launcher"] == "none"
    assert info["backends"]["shm"] == {"kind": "transport", "run_on_hardware": True}
    assert info["backends"]["ucx/rdma"] == {"kind": "transport", "run_on_hardware": False}
    assert "UCX" in info["network"]["version" if info["network"]["available"] else "reason"]
    assert info["settings"]["TILEWIRE_TIMEOUT"]["value"] is None


@pytest.mark.parametrize(
    ("setting", "value", "name", "reason"),
    [
        ("TILEWIRE_THREADS", "1", "waiter", "^$"),
        ("TILEWIRE_DEVICE", "sim", "sim", "^$"),
        ("TILEWIRE_COPY_ENGINE", "off", "none", "TILEWIRE_COPY_ENGINE is off"),
        ("TILEWIRE_THREADS", "many", "none", "TILEWIRE_THREADS"),
    ],
)
def test_info_names_the_copy_engine_or_why_there_is_none(setting, value, name, reason):
    env = {setting: value, "TILEWIRE_RANK": "1", "TILEWIRE_SIZE": "2"}  # It joins no one.
    engine = json_output("info", "--json", env=env)["copy_engine"]
    assert engine["name"] == name
    assert re.search(reason, engine["reason"])
    assert re.search(rf"copy engine +{name}\b", output("info", env=env))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_info_shows_settings_but_no_secret(flags):
    text = output("info", *flags, env={"TILEWIRE_TIMEOUT": "12.75", "TILEWIRE_TOKEN": "sesame"})
    assert "12.75" in text
    assert "(hidden)" in text
    assert "sesame" not in text


def test_help_lists_the_commands():
    text = output("--help")
    assert re.findall(r"^  (\w+)  ", text, re.MULTILINE) == ["run", "demo", "bench", "info"]
    assert output() == text
    assert "routes" in output("bench")


def test_output_that_cannot_be_written_is_a_failure():
    result = tilewire("run", "-n", 1, "--", "sh", "-c", "tilewire info --json >/dev/full")
    assert result.returncode == 1
    assert "No space left" in result.stderr


def test_an_unknown_command_is_named():
    result = tilewire("benchmark")
    assert result.returncode == 2
    assert "benchmark" in result.stderr
