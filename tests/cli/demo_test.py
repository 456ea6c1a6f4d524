"""The `mxrec` command, as a real process, and the demo's samples and model."""

import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from mxrec._cli.main import main
from mxrec.demo import model, synthetic
from tests import helpers
from tests.mpi import mpirun


def start(*arguments, stdout=subprocess.PIPE):
    environment = helpers.process_environment()
    # The suite's own level would stand in for the command's.
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    return subprocess.Popen(
        [sys.executable, "-c", helpers.COMMAND, *map(str, arguments)],
        env=environment,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore Ctrl-C, and pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def report(*arguments):
    """The figures that a successful, quiet run prints."""
    process = start("demo", *arguments)
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (0, "")
    return figures_of(output)


def figures_of(output):
    figures = re.findall(r"^(\w[\w -]+): +([\d,.]+)", output, re.MULTILINE)
    return {name: float(value.replace(",", "")) for name, value in figures}


def write_ratings(folder, ratings):
    (folder / "movies.csv").write_text("movieId,genres\n1,Drama\n")
    rows = (f"{number % 7},{number % 5},{rating}\n" for number, rating in enumerate(ratings))
    (folder / "ratings.csv").write_text("userId,movieId,rating\n" + "".join(rows))


@pytest.mark.slow
def test_the_demo_learns_generated_clicks_and_logs_nothing():
    figures = report("--epochs", 3)
    assert figures["Held-out AUC"] > 0.72
    assert figures["Keys stored"] > 20_000
    assert figures["Samples a second"] > 0


@pytest.mark.slow
def test_the_demo_reaches_its_target_on_movielens_on_one_rank_and_on_two():
    arguments = "--movielens", helpers.public_data("ml-latest-small")
    alone = report(*arguments)
    assert alone["Held-out AUC"] >= 0.79
    together = figures_of(mpirun(2, helpers.COMMAND, "demo", *arguments).stdout)
    assert together["Held-out AUC"] == pytest.approx(alone["Held-out AUC"], abs=0.003)
    assert together["Keys stored"] == alone["Keys stored"]


@pytest.mark.slow
def test_the_demo_runs_under_mpirun(tmp_path):
    write_ratings(tmp_path, np.random.default_rng(0).integers(1, 6, 641))
    output = mpirun(2, helpers.COMMAND, "demo", "--movielens", tmp_path, "--epochs=1").stdout
    assert output.count("Held-out AUC") == 1
    assert figures_of(output)["Keys stored"] == 2 * (7 + 5 + 1)


@pytest.mark.slow
def test_a_terminal_gets_the_progress_bar_and_ctrl_c_prints_nothing():
    terminal, output = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen, start("demo", stdout=output) as process:
        os.close(output)
        shown = b""
        while "━".encode() not in shown:
            shown += screen.read(4096)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (-signal.SIGINT, "")


@pytest.mark.slow
def test_bad_input_ends_the_process_with_one_line(tmp_path):
    process = start("demo", "--movielens", tmp_path)
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, output) == (1, "")
    assert errors == f"mxrec demo: {tmp_path}: no movies.csv here\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: command"),
        (["train"], "invalid choice: 'train'"),
        (["demo", "--epoch", "2"], "unrecognized arguments: --epoch"),
        (["demo", "--epochs", "0"], "--epochs: '0' is not a whole number from 1"),
        (["demo", "--epochs", "many"], "--epochs: 'many' is not a whole number"),
        (["demo", "--seed", "-1"], "--seed: '-1' is not a whole number from 0"),
        (["demo", "--movielens"], "--movielens: expected one argument"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("ratings", "cause"),
    [([1, 5, 5], "too few ratings (3)"), ([1, "good"], "line 3: rating 'good'")],
)
def test_ratings_that_cannot_be_used_are_named_in_one_line(ratings, cause, tmp_path, capsys):
    write_ratings(tmp_path, ratings)
    assert main(["demo", "--movielens", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"mxrec demo: {tmp_path / 'ratings.csv'}")
    assert cause in line


@pytest.mark.slow
def test_the_seed_decides_the_result(tmp_path, capsys):
    write_ratings(tmp_path, np.random.default_rng(0).integers(1, 6, 2000))

    def auc(seed):
        main(["demo", "--movielens", str(tmp_path), "--epochs=2", f"--seed={seed}"])
        return re.search(r"AUC: +(\S+)", capsys.readouterr().out)[1]

    assert auc(1) == auc(1) != auc(2)


def test_generated_clicks_have_wide_ids_skewed_popularity_and_bags_of_several_sizes():
    clicks = synthetic.generate(0, samples=20_000)
    items, counts = np.unique(clicks.items, return_counts=True)
    assert np.median(items) > 2**61
    assert counts.max() > 50 * np.median(counts)
    assert set(clicks.tags.row_lengths().numpy()) == {1, 2, 3, 4}
    assert np.array_equal(clicks.labels, synthetic.generate(0, samples=20_000).labels)


def test_the_batches_of_a_split_hold_each_sample_once_and_whole():
    clicks = synthetic.generate(0, samples=1000)
    training, held_out = clicks.split(0)
    assert (len(training), len(held_out)) == (800, 200)

    def samples(users, items, tags, labels):
        return zip(np.array(users), np.array(items), tags.to_list(), np.array(labels), strict=True)

    batches = [*training.batches(64, shuffle=True), *held_out.batches(64)]
    seen = [sample for x, y in batches for sample in samples(x["user"], x["item"], x["tags"], y)]
    assert sorted(seen) == sorted(samples(clicks.users, clicks.items, clicks.tags, clicks.labels))


def test_extra_arguments_reach_every_embedding():
    tables = model.tables_of(model.build(optimizer="sgd"))
    assert [type(table.optimizer).__name__ for table in tables] == ["SGD"] * 6
