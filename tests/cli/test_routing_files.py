"""Both formats of routing file, read through `tilewire bench routes`."""

import json
from collections import Counter

import pytest
from program import json_output, tilewire

META = '{"type": "meta", "top_k": 2, "num_experts": 8}'
ROWS = [
    '{"type": "route", "layer": 0, "topk_ids": [3, 1], "topk_weights": [0.75, 0.25]}',
    '{"type": "route", "layer": 0, "topk_ids": [5, -1], "topk_weights": [1.0, 0.0]}',
]
TRACE = "\n".join([META, *ROWS]) + "\n"
EXPECTED = {
    "num_experts": 8,
    "top_k": 2,
    "ids": [[3, 1], [5, -1]],
    "weights": [[0.75, 0.25], [1.0, 0.0]],
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my routing.json"


@pytest.fixture
def routes(file):
    def read(text, *flags, count=2):
        file.write_bytes(text.encode())
        return json_output("bench", "routes", "--routing", file, "--count", count, *flags)

    return read


def counts(*layers):
    return json.dumps({"logical_count": layers})


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(TRACE, id="plain"),
        pytest.param(TRACE.rstrip(), id="no last newline"),
        pytest.param("\ufeff" + TRACE.replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param("\n" + TRACE.replace("\n", "\n \t\n\n"), id="blank lines"),
        pytest.param(TRACE.replace('"layer": 0', '"more": {"a": [1]}'), id="other keys"),
        pytest.param(TRACE.replace('"type": "meta", ', ""), id="meta without type"),
        pytest.param(TRACE.replace("[3, 1]", "[3.0, 1e0]"), id="ids as floats"),
        pytest.param("\n".join([*ROWS, META, '{"type": "summary"}']), id="meta last"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(routes, text):
    assert routes(text) == EXPECTED


def test_without_num_experts_the_highest_id_or_the_flag_decides(routes):
    assert routes("\n".join(ROWS)) == EXPECTED | {"num_experts": 6}
    assert routes(TRACE.replace(', "num_experts": 8', ""), "--experts", 8) == EXPECTED


def test_missing_weights_are_equal(routes):
    assert routes('{"topk_ids": [0, 1, 2, 3]}', count=1)["weights"] == [[0.25] * 4]


def test_a_trace_starts_at_the_seed_and_wraps_round(routes):
    assert routes(TRACE, "--seed", 1, count=3)["ids"] == [[5, -1], [3, 1], [5, -1]]


def test_batches_take_the_layers_in_turn_unless_one_is_chosen(routes):
    text = "\n".join(json.dumps({"layer": 4 + i % 2, "topk_ids": [i]}) for i in range(8))
    assert routes(text, "--tokens", 2, count=6)["ids"] == [[0], [2], [1], [3], [4], [6]]
    assert routes(text, "--layer", 5, count=4)["ids"] == [[1], [3], [5], [7]]


def test_counts_give_distinct_experts_as_often_as_drawing_without_replacement(routes):
    shares = [0.5, 0.0, 0.3, 0.15, 0.05]
    result = routes(counts([0] * 5, [1000 * s for s in shares]), "--top-k", 2, count=10000)
    assert result["num_experts"] == 5
    assert all(sum(weights) == pytest.approx(1) for weights in result["weights"])
    seen = Counter(map(tuple, result["ids"]))
    expected = {
        (a, b): p * q / (1 - p)
        for a, p in enumerate(shares)
        for b, q in enumerate(shares)
        if a != b and p * q > 0
    }
    assert {pair: n / 10000 for pair, n in seen.items()} == pytest.approx(expected, abs=0.015)


def test_one_overwhelming_count_does_not_stall_the_draw(routes):
    result = routes(counts([1e18, 1, 1e-300]), "--top-k", 3)
    assert [sorted(ids) for ids in result["ids"]] == [[0, 1, 2]] * 2


def test_the_seed_decides_the_draw(routes):
    text = json.dumps({"rank": 0, "logical_count": [[1] * 64]}, indent=2)
    assert routes(text, "--seed", 1) == routes(text, "--seed", 1) != routes(text, "--seed", 2)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "neither lines with topk_ids nor a logical_count"),
        (TRACE[:-10], [], "line 3, column"),
        ("token,expert\n0,3\n", [], "line 1, column 2: not valid JSON"),
        (TRACE + "[1, 2]", [], "line 4: holds an array"),
        (TRACE + '{"experts": [1, 2]}', [], "line 4: has no topk_ids"),
        (TRACE.replace("[5, -1]", "[8, 1]"), [], "line 3: topk_ids names expert 8, but line 1"),
        (TRACE.replace("-1", "-2"), [], "line 3: an id in topk_ids is -2"),
        (TRACE.replace("-1", "1.5"), [], "line 3: an id in topk_ids is 1.5"),
        (TRACE.replace("-1", '"1"'), [], 'line 3: an id in topk_ids is "1"'),
        (TRACE.replace("-1", "1, 2"), [], "line 3: the length of topk_ids is 3, but line 1"),
        (TRACE.replace("0.75, ", ""), [], "line 2: topk_weights must be an array of 2"),
        (TRACE.replace("0.75", "null"), [], "line 2: topk_weights holds null"),
        (TRACE.replace("0.75", "NaN"), [], "line 2, column"),
        (TRACE.replace("0.75", "1e30"), [], "line 2: topk_weights sum to over the limit"),
        (TRACE.replace("0.75", "1e999"), [], "line 2: a number is too large"),
        (TRACE.replace(": 8", ": 1e12"), [], "line 1: num_experts is"),
        (TRACE, ["--experts", 16], "line 1: num_experts is 8, but --experts makes it 16"),
        (TRACE, ["--layer", 3], "no tokens in layer 3; layers with tokens: 0"),
        ('{"topk_ids": ' + "[" * 50000 + "]" * 50000 + "}", [], "line 1: an id in topk_ids"),
        ('{"logical_count":\n[[1,\n2,]]}', [], "line 3, column 3"),
        (counts(1, 2), [], "logical_count[0] is 1, but must be an array"),
        (counts([1] * 8, [1] * 7), [], "logical_count[1] has 7 experts"),
        (counts([1] * 8 + [-1]), [], "logical_count[0][8] is -1"),
        (counts([0, 0]), [], "no count above zero"),
        (counts([1, 1, 0]), [], "uses 2 experts, too few for top-8"),
        (counts([0] * 8, [1] * 8), ["--layer", 0], "layers with tokens: 1"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_malformed_file_gets_one_line_with_the_place_and_the_cause(file, text, flags, message):
    file.write_text(text)
    result = tilewire("bench", "routes", "--routing", file, "--count", 1, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith(f"tilewire: {file}: ")
    assert message in line


def test_what_cannot_be_read_says_why(file):
    with file.open("wb") as huge:
        huge.truncate(1 << 30)
    for path, cause in [
        (file, "over the limit of 256 MiB"),
        (file.parent, "Is a directory"),
        (file.parent / "absent", "No such file"),
    ]:
        result = tilewire("bench", "routes", "--routing", path, "--count", 1)
        assert result.returncode == 1
        assert cause in result.stderr
