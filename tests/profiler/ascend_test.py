"""`mxrec profile` on Ascend files, and the rules that it applies to any matrix."""

import json
import math
import statistics
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from pytest import approx

from tests.helpers import COMMAND, process_environment, public_data
from tests.profiler.profiles import analysis, command, link, refusal, write

SAMPLE = {"op@1": {"0-1": link("HCCS", 8, 1), "0-2": link("HCCS", 12, 1)}}


@pytest.fixture
def file(tmp_path):
    return lambda content, name="matrix.json": write(tmp_path / name, content)


def counted_ops(name, content):
    """The entries of each real file that are no repeats, picked by hand from its layout."""
    if name == "summarised":
        ops = content["step50"]["collective"]
        return {key: links for key, links in ops.items() if "-total@" in key}
    if name == "per_op":
        ops = content["step2"]["p2p"] | content["step2"]["collective"]
    else:
        ops = content["p2p"]["step2"] | content["(0, 1, 2, 3, 4, 5, 6, 7)"]["step2"]
    return {key: links for key, links in ops.items() if key != "Total Op Info"}


@pytest.mark.parametrize("name", ["per_op", "summarised", "cluster"])
def test_real_files_give_the_figures_of_their_raw_entries(name):
    path = public_data("communication-matrix") / f"{name}.json"
    entries = [
        (op, fields["Transport Type"], ends, fields["Transit Size(MB)"], fields["Transit Time(ms)"])
        for key, links in counted_ops(name, json.loads(path.read_text())).items()
        for op in (key.split("@")[0], "Total")
        for ends, fields in links.items()
    ]
    ops = analysis(path)["ops"]
    assert {(op, via) for op in ops for via in ops[op]} == {entry[:2] for entry in entries}
    for op, transports in ops.items():
        for via, found in transports.items():
            own = [entry[2:] for entry in entries if entry[:2] == (op, via)]
            speeds = {
                ends: sum(size for at, size, _ in own if at == ends)
                / sum(time for at, _, time in own if at == ends)
                for ends, _, _ in own
            }
            time, mean = sum(entry[2] for entry in own), statistics.mean(speeds.values())
            assert found["size_mb"] == approx(sum(entry[1] for entry in own))
            assert found["time_ms"] == approx(time)
            assert found["time_ratio"] == approx(time / sum(e[4] for e in entries if e[0] == op))
            assert found["mean_bandwidth_gb_s"] == approx(mean)
            assert found["mean_large_packet_ratio"] is None
            slowest, reported = min(speeds, key=speeds.get), found["slowest_link"]
            expected = slowest if speeds[slowest] <= 0.8 * mean else None
            assert (reported and "{src}-{dst}".format(**reported)) == expected


def test_the_all_gather_with_a_slow_link():
    path = public_data("communication-matrix") / "per_op.json"
    found = analysis(path)["ops"]["hcom_allGather__483_3"]["HCCS"]
    assert len(found["links"]) == 7
    assert (found["mean_bandwidth_gb_s"], found["time_ms"]) == approx((17.095, 8.886), abs=5e-4)
    slowest = [found["slowest_link"][key] for key in ("src", "dst", "bandwidth_gb_s")]
    assert slowest == approx([0, 4, 12.556], abs=5e-4)
    assert "Link 0-4 is slow, but costs little." in command(path)[1]


@pytest.mark.parametrize(
    "nest",
    [
        lambda ops: ops,
        lambda ops: {"step1": {"p2p": {}, "collective": ops}},
        lambda ops: {"p2p": {}, "(0, 1, 2)": {"step1": ops}},
    ],
)
def test_sums_and_samples_are_not_counted_again(nest, file):
    repeats = "Total Op Info", "Total HCCL Operators@1", "a-top1@1", "a-middle@1", "a-bottom12@1"
    ops = {key: {"0-1": link("HCCS", 3, 1)} for key in (*repeats, "total op info")}
    found = analysis(file(nest(ops | {"a-total@1": {"0-1": link("HCCS", 9, 3)}})))["ops"]
    assert list(found) == ["a-total", "Total"] and found["Total"]["HCCS"]["size_mb"] == 9


def test_samples_without_a_total_count_once_each(file):
    sizes = {"a-top1@1": 5, "a-middle@1": 3, "a-bottom2@1": 3}
    result = analysis(file({key: {"0-1": link("HCCS", mb, 1)} for key, mb in sizes.items()}))
    assert result["ops"]["a"]["HCCS"]["size_mb"] == 8 and "samples" in result["warnings"][0]


@pytest.mark.parametrize("names", [("step1", "step2"), ("Step1", "Step2")])
def test_steps_and_files_merge_but_groups_and_copies_do_not(names, file):
    steps = {step: {"collective": {"a@1": {"0-1": link("HCCS", 2, 1)}}} for step in names}
    other = {"a@1": {"1-0": link("HCCS", 5, 1)}, "a@2": {"1-2": link("HCCS", 7, 1)}}
    result = analysis(file(steps, "0.json"), file(other, "1.json"), file(other, "copy.json"))
    sizes = {
        op: [each["size_mb"] for each in via["HCCS"]["links"]] for op, via in result["ops"].items()
    }
    assert sizes == {"a@1": [4, 5], "a@2": [7], "Total": [4, 5, 7]}
    assert "copy.json repeats" in result["warnings"][-1]


def test_each_op_has_its_own_shares_and_the_total_comes_from_raw_sums(file):
    content = {
        "first": {"0-1": link("HCCS", 30, 3), "0-8": link("RDMA", 1, 1)},
        "idle": {"0-1": link("HCCS", 0, 0), "0-2": link("PCIE", 4, 0)},
        "last": {"0-1": link("HCCS", 2, 1)},
    }
    result = analysis(file(content))
    shares = {op: {k: v["time_ratio"] for k, v in via.items()} for op, via in result["ops"].items()}
    assert shares["first"] == {"HCCS": 0.75, "RDMA": 0.25} and shares["last"] == {"HCCS": 1}
    assert shares["Total"] == {"HCCS": 0.8, "RDMA": 0.2, "PCIE": 0}
    assert result["ops"]["Total"]["HCCS"]["mean_bandwidth_gb_s"] == 8
    assert [via["advice"] for via in result["ops"]["idle"].values()] == [None, None]
    assert result["warnings"] == ["idle took no time, so it gets no advice."]


@pytest.mark.parametrize(
    ("sizes", "slowest"),
    [((8, 12), 0), ((8.01, 12), None), ((0, 10, 10), None), ((0, 2, 10, 10), 1), ((5,), None)],
)
def test_a_slow_link_moved_data_at_no_more_than_four_fifths_of_the_mean(sizes, slowest, file):
    links = {f"{at}-9": link("HCCS", size, 1) for at, size in enumerate(sizes)}
    found = analysis(file({"op": links}))["ops"]["op"]["HCCS"]["slowest_link"]
    assert (found and found["src"]) == slowest


@pytest.mark.parametrize(
    ("transport", "enough", "words"),
    [
        ("HCCS", 14.4, ["32 MB", "HCCS settings"]),
        ("PCIE", 16, ["32 MB", "contention"]),
        ("RDMA", 10, ["0.5 MB", "switch settings"]),
    ],
)
def test_advice_turns_at_four_fifths_of_the_standard(transport, enough, words, file):
    speeds = {"at": [enough], "under": [enough - 0.01], "mixed": [enough - 0.01, 3 * enough]}
    content = {
        op: {f"0-{at}": link(transport, speed, 1) for at, speed in enumerate(values, 1)}
        for op, values in speeds.items()
    }
    found = {op: via[transport] for op, via in analysis(file(content))["ops"].items()}
    assert "well used" in found["at"]["advice"] and "well used" in found["mixed"]["advice"]
    for advice in found["under"]["advice"], found["mixed"]["slowest_link"]["advice"]:
        assert all(word in advice for word in ["unknown", *words])


@pytest.mark.parametrize("transport", ["LOCAL", "SIO", "UB"])
def test_a_transport_without_a_standard_gets_no_verdict(transport, file):
    result = analysis(file({"op": {"0-1": link(transport, 1, 1), "0-2": link(transport, 9, 1)}}))
    found = result["ops"]["op"][transport]
    assert (found["mean_bandwidth_gb_s"], found["mean_utilization"]) == (5, None)
    assert found["advice"] is found["slowest_link"]["advice"] is None
    assert result["verdict"][0].startswith("No verdict") and result["slow_rank"] is None


def test_bandwidth_flags_set_standards_wherever_they_stand(file):
    path = file({"op": {"0-1": link("HCCS", 14, 1), "0-2": link("SIO", 10, 1)}})
    for arguments in (
        [path, "--bandwidth", "hccs=28", "SIO=40", "RDMA=25"],
        ["--bandwidth", "HCCS=28", "RDMA=25", "--bandwidth", "SIO=40", path],
    ):
        result = analysis(*arguments)
        assert [via["mean_utilization"] for via in result["ops"]["op"].values()] == [0.5, 0.25]
        assert result["warnings"] == ["--bandwidth names RDMA, which no link uses."]
    for bad in "HCCS", "HCCS=0", "HCCS=nan", "=3", "HCCS=fast":
        assert repr(bad) in refusal(path, "--bandwidth", bad)
    assert "PATH" in refusal()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(": 8", ': "8.0"').replace(": 12", ': "1.2e1"'),
        lambda text: text.replace("HCCS", "hccs", 1).replace("HCCS", "Hccs "),
    ],
    ids=["byte-order mark", "CRLF", "numbers as strings", "letter case"],
)
def test_other_spellings_give_the_same_result(change, file, tmp_path):
    (tmp_path / "other.json").write_bytes(change(json.dumps(SAMPLE, indent=1)).encode())
    assert analysis(tmp_path / "other.json") == analysis(file(SAMPLE))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (json.dumps(SAMPLE).encode()[:-9], "cut short"),
        (b"\x89PNG\r\n\x1a\n", "not JSON"),
        (b"[" * 200_000, "nested too deeply"),
        ([1, 2], "no op with a link"),
        ({"name": "package", "scripts": {"test": "x"}}, "no op with a link"),
        ({"step1": {"p2p": {}, "collective": {"op@1": {}}}}, "no op with a link"),
        ({"op\n": {"0-1": {"Transport Type": "HCCS"}}}, "'0-1' of 'op\\n' has no 'Transit Size"),
        ({"op": {"0-1": 3}}, "has no 'Transport Type'"),
        ({"op": {"0-1": link("HCCS", 1, 1), "a-b": {}}}, "not named src-dst"),
        (SAMPLE | {"op": {"0->1": link("HCCS", 1, 1)}}, "not named src-dst"),
        *[
            ({"op": {"0-1": link("HCCS", 1, bad)}}, "not a number")
            for bad in (-1, "1,5", None, True, math.nan, math.inf, 10**400)
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_in_one_line(content, cause, file, tmp_path):
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    error = refusal(file(SAMPLE), path)
    assert str(path) in error and cause in error


def test_input_past_the_limit_is_refused_unread(tmp_path):
    paths = tmp_path / "a.json", tmp_path / "b.json"
    for path in paths:
        with path.open("wb") as sparse:
            sparse.truncate(2**28 + 1)
    assert "b.json: the input is larger than the limit of 512 MiB" in refusal(*paths)


def test_the_page_never_replaces_an_input_and_names_a_bad_place(file, tmp_path):
    path = file(SAMPLE)
    assert "overwrite" in refusal(path, "--html", path)
    assert "absent" in refusal(path, "--html", tmp_path / "absent" / "page.html")


@pytest.mark.parametrize(("size", "time", "named"), [(1, 2, True), (1, 1.9, False), (20, 2, False)])
def test_the_verdict_names_a_second_transport_that_wastes_much_time(size, time, named, file):
    links = {"0-1": link("HCCS", 144, 8), "0-8": link("RDMA", size, time)}
    output = command(file({"op": links}))[1]
    assert output.startswith("HCCS is well used.") and ("RDMA is underused." in output) == named


def test_a_copy_within_a_rank_is_never_called_a_slow_link(file):
    links = {"0-0": link("LOCAL", 20, 1), "1-1": link("LOCAL", 2, 1)}
    status, output, _ = command(file({"op": links}), "--bandwidth", "LOCAL=20")
    assert status == 0 and "1-1" not in output


def test_the_summary_leads_with_the_verdict_and_fits_a_screen(file):
    slow = {"0-1": link("HCCS", 2, 1), "0-2": link("HCCS", 12, 1), "0-8": link("RDMA", 9, 1)}
    content = {f"{'long' * 40}{index}": slow for index in range(50)}
    content |= {f"idle{index}": {"0-1": link("HCCS", 0, 0)} for index in range(50)}
    status, output, errors = command(file(content))
    lines = (output + errors).splitlines()
    assert status == 0 and lines[0].startswith("Link 0-1 is slow.")
    assert len(lines) < 24 and max(map(len, lines)) <= 80


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_from_a_file_stay_text(file, tmp_path):
    name = '<script>alert("x")</script><img src=x>&amp;'
    links = {"0-1": link("<B>", 1, 1), "0-2": link("HCCS", 1, 1), "0-3": link("HCCS", 9, 1)}
    content = {name: links, "\x1b[2J\ud800<i>": {"0-1": link("\x07", 0, 0)}}
    status, output, errors = command(file(content), "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert status == 0 and (output + errors).replace("\n", "").isprintable()
    assert name in page.texts and "0-1 <B>: 1 GB/s, 1 MB" in page.texts
    assert not page.tags & {"script", "img", "b", "i", "link"}
    assert not page.attributes & {"src", "href"}


def test_one_slow_link_among_1024_ranks_is_found_and_drawn(file, tmp_path):
    pairs = ((src, (src + offset) % 1024) for src in range(1024) for offset in range(1, 65))
    links = {f"{src}-{dst}": link("RDMA", 12, 1) for src, dst in pairs}
    path = file({"op": links | {"700-731": link("RDMA", 12, 4)}})
    assert "Link 700-731 is slow" in command(path, "--html", tmp_path / "page.html")[1]
    assert "700-731 RDMA: 3 GB/s, 12 MB" in Page(tmp_path / "page.html").texts


@pytest.mark.slow
def test_the_real_command_logs_nothing(file):
    environment = process_environment()
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    arguments = [sys.executable, "-c", COMMAND, "profile", file({"op": SAMPLE["op@1"]})]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Link 0-1 is slow.") and result.stderr == ""


GROUP_23 = "allreduce@3985310504258004061"


def links_in(report):
    (transports,) = (each for name, each in report["ops"].items() if name != "Total")
    return {via: [(x["src"], x["dst"]) for x in each["links"]] for via, each in transports.items()}


def test_a_groups_own_ranks_become_the_jobs(tmp_path):
    (folder := tmp_path / "ASCEND_PROFILER_OUTPUT").mkdir()
    ops = {GROUP_23: {"0-1": link("HCCS", 8, 1)}}
    path = write(folder / "communication_matrix.json", {"step1": {"collective": ops}})
    merged = write(folder / "cluster.json", {"(1, 3)": {"step1": ops}})
    report = analysis(path)
    assert links_in(report) == {"HCCS": [(0, 1)]} and "group's own" in report["warnings"][0]

    def describe(group):
        write(
            tmp_path / "profiler_metadata.json", {"parallel_group_info": {"group_name_23": group}}
        )

    describe({"global_ranks": [1, 3]})
    for report, ends in (analysis(path), (1, 3)), (analysis(merged), (0, 1)):
        assert links_in(report) == {"HCCS": [ends]} and not report["warnings"]
    describe({"global_ranks": [1]})
    assert "outside its group" in refusal(path)
    describe({})
    assert "global_ranks" in refusal(path)


def test_a_null_transport_is_an_unknown_one(file):
    report = analysis(file({"op": {"0-1": link(None, 8, 1), "0-2": link("HCCS", 8, 1)}}))
    assert links_in(report) == {"UNKNOWN": [(0, 1)], "HCCS": [(0, 2)]}
