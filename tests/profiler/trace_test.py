"""`mxrec profile` on traces whose every figure is known."""

import json
import shutil

import pytest
from pytest import approx

from tests.helpers import FIXTURES
from tests.profiler.profiles import analysis, command, link, refusal, write, write_traces

MS = 1_000_000


def one_way(transfers, op="rows"):
    """Two ranks' exchanges, in each of which rank 0 sends (bytes, ns) to rank 1."""
    return [
        [
            [op, 0, 0, 0, [[1 - rank, 1 - rank, 1, task, size, 0, time]]]
            for task, (size, time) in enumerate(transfers)
        ]
        for rank in (0, 1)
    ]


@pytest.fixture
def recording(tmp_path):
    """A copy of a real recording of two ranks."""
    return shutil.copytree(FIXTURES / "trace_v1", tmp_path / "trace", copy_function=shutil.copyfile)


def test_version_1_stays_readable(recording):
    result = analysis(recording)
    assert result["slow_rank"] == 1 and result["warnings"] == []
    assert list(result["ops"]) == ["keys:user", "rows:user", "dense all-reduce", "Total"]
    # In each of 3 steps, rank 0 sent 8 and 256 kB and rank 1 twice that; both summed 4 kB.
    found = result["ops"]["Total"]["SHM"]["links"]
    assert [each["size_mb"] for each in found] == approx([3 * 0.268, 3 * 0.532])

    ends = [
        [row[6] for line in lines[1:-1] for row in json.loads(line)[4] if row[2] == 1]
        for lines in (path.read_text().splitlines() for path in sorted(recording.iterdir()))
    ]
    assert found[0]["time_ms"] == approx(sum(map(min, *ends)) / MS)


def test_a_recording_may_come_in_parts_and_in_other_spellings(recording, tmp_path):
    expected = analysis(recording)
    (tmp_path / "host").mkdir()
    moved = (recording / "rank-1.jsonl").rename(tmp_path / "host" / "rank-1.jsonl")
    moved.write_bytes(b"\xef\xbb\xbf" + moved.read_bytes().replace(b"\n", b"\r\n"))
    first = recording / "rank-0.jsonl"
    first.write_text("\n" + first.read_text().replace("\n", "\n\n"))
    assert analysis(recording, tmp_path / "host", moved) == expected


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_need_not_number_their_iterations_alike(rank, recording):
    expected, path = analysis(recording), recording / f"rank-{rank}.jsonl"
    lines = list(map(json.loads, path.read_text().splitlines()))
    for line in lines[1:-1]:
        line[1] = 0
    path.write_text("\n".join(map(json.dumps, lines)))
    assert analysis(recording) == expected


def test_the_page_never_replaces_a_trace(recording):
    first, second = sorted(recording.iterdir())
    before = first.read_bytes()
    assert "overwrite" in refusal(recording, "--html", first)
    assert "overwrite" in refusal("--html", first, second)
    assert first.read_bytes() == before


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_trace_cut_anywhere_is_read_up_to_the_cut(ending, recording):
    path = recording / "rank-1.jsonl"
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole) - 1, 23):
        path.write_bytes(whole[:length] + ending)
        result = analysis(recording)
        read = whole[: length + 1].count(b"\n") - 1
        assert result["warnings"] == [f"{path} is cut short; its first {read} exchanges were read."]
        # Rank 0 saw every transfer between the two.
        assert result["ops"]["Total"]["SHM"]["size_mb"] == approx(3 * 0.8)
        assert result["slow_rank"] == (1 if read else None)
    assert "cut short" in command(recording)[2]


def test_no_rank_is_blamed_while_a_trace_is_missing(recording):
    (recording / "rank-1.jsonl").unlink()
    result = analysis(recording)
    assert result["slow_rank"] is None and "No trace of rank 1" in result["warnings"][0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "empty"),
        (lambda text: text[:40], "not the header"),
        (lambda text: '{"unrelated": 1}\n', "not the header"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2"),
        (lambda text: text.replace('"rank":1', '"rank":2'), "not the header"),
        (lambda text: text.replace('"rank":1', '"rank":0'), "rank 0 is also in"),
        (lambda text: text.replace('"run":"', '"run":"x'), "another recording"),
        (lambda text: text.replace("\n", "\n[1]\n", 1), "line 2 is malformed"),
        (lambda text: text.replace(",8000,", ",-8000,"), "line 2 is malformed"),
        (lambda text: text.replace(",8000,", ",8001,"), "does not match"),
        (lambda text: text + text, "malformed"),
        (lambda text: text + "[1\n", "malformed"),
        (lambda text: text.replace('{"end":"done"}', "[1]"), "malformed"),
    ],
)
def test_a_bad_trace_is_named_in_one_line(change, cause, recording):
    path = recording / "rank-1.jsonl"
    path.write_text(change(path.read_text()))
    error = refusal(recording)
    assert str(path) in error and cause in error


def test_other_bad_paths_are_named(recording, tmp_path):
    assert "holds no trace" in refusal(tmp_path)
    ascend = write(tmp_path / "matrix.json", {"op": {"0-1": link("HCCS", 1, 1)}})
    assert "cannot be merged" in refusal(recording, ascend)
    with (recording / "rank-1.jsonl").open("ab") as sparse:
        sparse.truncate(2**30)
    assert "limit of 1,024 MiB" in refusal(recording)


def test_ends_are_matched_by_batch_and_not_by_their_place(tmp_path):
    # Task 65535 comes twice, with sizes that differ, before rank 1 has listed either.
    tasks = [(65535, 1000, 9, 1), (0, 2000, 2, 9), (65535, 3000, 9, 4)]
    sent = [[1, 1, 1, task, size, 0, time * MS] for task, size, time, _ in tasks]
    received = [[0, 0, 1, task, size, 0, time * MS] for task, size, _, time in tasks]
    exchanges = [[["rows", 0, 0, 0, rows] for rows in own] for own in ([sent, []], [[], received])]
    result = analysis(write_traces(tmp_path, exchanges))
    assert result["ops"]["rows"]["TCP"]["time_ms"] == 1 + 2 + 4 and result["warnings"] == []
    times = [(rank["transit_ms"], rank["wait_ms"]) for rank in result["ranks"]]
    assert times == [(7, 8 + 5), (7, 7)]


@pytest.mark.parametrize(("transport", "cause"), [("SHM", "rank binding"), ("TCP", "network path")])
@pytest.mark.parametrize(
    ("speed", "large", "finding"),
    [(8, 0, "well_used"), (7.9, 79, "small_packets"), (7.9, 80, "underused")],
)
def test_advice_follows_utilization_then_packet_sizes(
    transport, cause, speed, large, finding, tmp_path
):
    sizes = [2_000_008] * large + [2_000_000] * (100 - large)
    exchanges = one_way([(size, int(size / speed)) for size in sizes])
    found = analysis(write_traces(tmp_path, exchanges, transport))["ops"]["rows"][transport]
    assert (found["standard_gb_s"], found["large_packet_mb"]) == (10, 2)
    assert (found["mean_large_packet_ratio"], found["finding"]) == (large / 100, finding)
    words = {"well_used": "well used", "small_packets": "is_dp=True", "underused": cause}
    assert words[finding] in found["advice"]


def test_small_dense_packets_are_not_blamed_on_tables(tmp_path):
    result = analysis(write_traces(tmp_path, one_way([(1000, MS)], "dense all-reduce")))
    assert "dense weights" in result["ops"]["dense all-reduce"]["TCP"]["advice"]


@pytest.mark.parametrize(("size", "words"), [(670, "network path"), (660, "is_dp=True")])
def test_small_packets_explain_a_slow_link_only_if_others_are_larger(size, words, tmp_path):
    exchanges = [
        [["rows", 0, 0, 0, [[peer, int(peer == 1), 1, 0, size, 0, 9 * MS], back]]]
        for peer, back in ((1, [1, 0, 2, 0, 1000, 0, MS]), (0, [0, 1, 2, 0, 1000, 0, MS]))
    ]
    slowest = analysis(write_traces(tmp_path, exchanges))["ops"]["rows"]["TCP"]["slowest_link"]
    assert (slowest["src"], slowest["finding"]) == (0, "small_packets")
    assert words in slowest["advice"]


@pytest.mark.parametrize(
    ("first", "later", "transit", "slow_rank", "uneven"),
    [
        (200, 0, 800, None, False),
        (201, 0, 799, 2, False),
        (0, 201, 799, None, True),
        (200, 300, 500, None, True),
        (201, 299, 500, 2, False),
    ],
)
def test_waits_name_the_rank_that_waits_least(first, later, transit, slow_rank, uneven, tmp_path):
    times = [(50, 0, 950), (first, later, transit), (10, 0, 990)]
    exchanges = [
        [["rows", 0, before * MS, after * MS, [[rank, 1, 4 * rank, 0, 1000, 0, moving * MS]]]]
        for rank, (before, after, moving) in enumerate(times)
    ]
    result = analysis(write_traces(tmp_path, exchanges))
    assert (result["slow_rank"], result["uneven_links"]) == (slow_rank, uneven)
    headline = "Rank 2 is slow" if slow_rank else "Links are uneven" if uneven else "No verdict"
    assert result["verdict"][0].startswith(headline)
