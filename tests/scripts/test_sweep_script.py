"""avgfs-sweep. Each checkpoint holds one number, and the score is its distance from 4."""

import os
import shutil
import signal
import subprocess

import pytest
import torch

import driver
from checkpoints import load, write_file, write_files, write_run
from compare import assert_same
from scripts import ranking, run_script, write_scorer

pytestmark = pytest.mark.unsanitized
VALUES = [1.0, 12.0, 5.5, 2.0]
STATES = [{"w": torch.tensor([value])} for value in VALUES]
SCORE = ("--", "./score.sh", "{}")
SAVED = ("--min", "--results", "r.tsv")


@pytest.fixture
def sweep(tmp_path):
    write_scorer(tmp_path)
    return lambda *args, status=0: run_script("avgfs-sweep", *args, cwd=tmp_path, status=status)


@pytest.fixture
def calls(tmp_path):
    """The paths that were evaluated since it was last asked."""

    def take():
        lines = (tmp_path / "calls").read_text().splitlines() if (tmp_path / "calls").exists() else []
        (tmp_path / "calls").write_text("")
        return lines

    return take


@pytest.fixture
def view(mount, tmp_path):
    write_run(tmp_path / "run", STATES)
    return mount(tmp_path / "run")


def run_last_line(result, folder):
    environment = {**os.environ, "PATH": f"{driver.AVGFS.parent}:{os.environ['PATH']}"}
    subprocess.run(result.stdout.splitlines()[-1], shell=True, cwd=folder, env=environment, check=True)


def test_views_are_ranked_and_the_winner_exports(sweep, view, calls, tmp_path):
    result = sweep("--min", view, "@last:1", "last:2", view / "@pick:0_1", ".", *SCORE)
    assert ranking(result.stdout) == [("@last:2", 0.25), (".", 1.125), ("@last:1", 2), ("@pick:0_1", 2.5)]
    assert calls() == [str(view / name) for name in ("@last:1", "@last:2", "@pick:0_1", ".")]
    assert "[2/4] @last:2 ... 0.25" in result.stderr
    assert [len(line.split()[-1]) for line in result.stdout.splitlines()[1:5]] == [30, 19, 7, 1]
    run_last_line(result, tmp_path)
    assert_same(load(tmp_path / "best-averaged"), {"w": torch.tensor([3.75])})


@pytest.mark.parametrize(("options", "name"), [((), "averaged"), (("--name", "soup"), "soup")])
def test_a_single_file_is_the_path_to_load(sweep, mount, calls, tmp_path, options, name):
    view = mount(*options, *write_files(tmp_path / "run", STATES))
    result = sweep("--max", "--results=r.tsv", view, "@last:1", "@pick:1", "--", "sh", "-c", './score.sh "$AVGFS_VIEW"')
    assert ranking(result.stdout) == [("@pick:1", 8), ("@last:1", 2)]
    assert calls()[0] == str(view / f"@last:1/{name}.safetensors")
    view.unmount()
    run_last_line(result, tmp_path)
    assert (tmp_path / "best-averaged.safetensors").read_bytes()[-4:] == STATES[1]["w"].numpy().tobytes()


@pytest.mark.parametrize("options", [(), ("--last", 2, "--weights", "ema:0.5"), ("--no-normalize",), ("--follow",)])
def test_the_default_windows_are_plain_means_of_all_sources(sweep, mount, tmp_path, options):
    write_run(tmp_path / "run", STATES)
    scores = ranking(sweep("--min", mount(*options, tmp_path / "run"), *SCORE).stdout)
    windows = {view[:7]: score for view, score in scores if "@weights:" not in view or "uniform" in view}
    assert windows == {"@last:1": 2, "@last:2": 0.25, "@last:3": 2.5, "@last:4": 1.125}
    assert len(scores) == 7
    assert [score for view, score in scores if "ramp" in view] == [pytest.approx(49.5 / 10 - 4)]


@pytest.mark.parametrize(
    ("script", "options", "score"),
    [
        ("echo 'top-5 f1: -1.5e-2.'; echo '99%' >&2", (), -0.015),
        (r"printf 'acc \033[1m.75\033[0m on wikitext2 v1.2\n'", (), 0.75),
        ("echo acc=1 n=3; echo acc=2 n=3", ("--score", r"acc=(\S+)"), 2),
        ("echo 9; echo 'acc: 0.5 in 3 s' >&2", ("--score", r"^acc: [\d.]+"), 0.5),
        ("echo step 5 loss nan", (), None),
        ("echo 0.5; exit 3", (), None),
        ("echo 0.5", ("--score", "acc"), None),
    ],
)
def test_finding_the_score(sweep, view, script, options, score):
    result = sweep("--min", *options, view, "@last:1", "--", "sh", "-c", script, status=int(score is None))
    assert ranking(result.stdout) == [("@last:1", score)]


def test_a_process_left_behind_is_not_waited_for(sweep, view):
    result = sweep("--min", view, "@last:1", "--", "sh", "-c", "sleep 100 & echo $!")
    pid = int(ranking(result.stdout)[0][1])
    assert not driver.has_exited(pid)
    os.kill(pid, signal.SIGTERM)


def test_failures_are_explained_and_the_sweep_goes_on(sweep, view, tmp_path):
    os.truncate(tmp_path / "run/checkpoint-100/model.safetensors", 9)
    command = ("--", "sh", "-c", "cat {}/model.safetensors >/dev/null && ./score.sh {}")
    result = sweep("--min", view, "@lsat:2", "@last:9", "@pick:0", "@last:2", *command)
    assert ranking(result.stdout) == [("@last:2", 0.25), ("@lsat:2", None), ("@last:9", None), ("@pick:0", None)]
    for reason in ('did you mean "last"', "there are only 4", "checkpoint-100/model.safetensors"):
        assert reason in result.stderr
    assert "cannot run ./absent" in sweep("--min", view, "@last:1", "--", "./absent", status=1).stdout


def test_resuming_reuses_only_scores_of_the_same_command_and_sources(sweep, view, mount, calls, tmp_path):
    def evaluated(view, *command):
        sweep(*SAVED, view, "@pick:0", "@last:2", *SCORE, *command)
        return [os.path.basename(path) for path in calls()]

    sweep(*SAVED, view, "@pick:0", *SCORE)
    calls()
    assert evaluated(view) == ["@last:2"]
    assert evaluated(mount(tmp_path / "run")) == []
    rows = [line.split("\t")[:2] for line in (tmp_path / "r.tsv").read_text().splitlines()]
    assert rows == [["view", "score"], ["@pick:0", "3.0"], ["@last:2", "0.25"]]

    os.truncate(tmp_path / "r.tsv", (tmp_path / "r.tsv").stat().st_size - 5)
    assert evaluated(view) == ["@last:2"]
    assert evaluated(view, "--other") == ["@pick:0", "@last:2"]
    assert evaluated(mount("--dtype", "float32", tmp_path / "run")) == ["@pick:0", "@last:2"]
    write_run(tmp_path / "run", STATES[:1], steps=[500])
    assert evaluated(mount(tmp_path / "run")) == ["@last:2"]
    write_file(tmp_path / "run/checkpoint-100/model.safetensors", STATES[1])
    view = mount(tmp_path / "run")
    assert evaluated(view) == ["@pick:0"]
    with open(tmp_path / "score.sh", "a") as script:
        script.write("echo 1\n")
    assert evaluated(view) == ["@pick:0", "@last:2"]


def test_a_stopped_sweep_keeps_its_scores_and_a_failure_is_retried(sweep, view, calls, tmp_path):
    script = "case {} in *:2) [ -e mended ] || exit;; *:3) [ -e mended ] || { kill $PPID; exec sleep 9; };; esac"
    arguments = (*SAVED, view, "@last:1", "@last:2", "@last:3", "--", "sh", "-c", f"{script}; ./score.sh {{}}")
    assert ranking(sweep(*arguments, status=130).stdout) == [("@last:1", 2), ("@last:2", None)]
    calls()
    (tmp_path / "mended").touch()
    assert ranking(sweep(*arguments).stdout)[0] == ("@last:2", 0.25)
    assert len(calls()) == 2


@pytest.mark.parametrize(("has_steps", "winner"), [(True, "@steps:300_400"), (False, "@pick:2_3")])
def test_a_greedy_soup(sweep, mount, calls, tmp_path, has_steps, winner):
    paths = write_files(tmp_path / "run", STATES)
    if not has_steps:
        paths = [shutil.move(path, tmp_path / f"{name}.safetensors") for path, name in zip(paths, "abcd")]
    result = sweep("--min", "--greedy", mount(*paths), *SCORE)
    # From 5.5, adding 2 helps; then neither 1 nor 12 does.
    soups = [3.75, 8.5 / 3, 19.5 / 3]
    expected = sorted(abs(value - 4) for value in VALUES + soups)
    assert [score for _, score in ranking(result.stdout)] == pytest.approx(expected, abs=1e-5)
    assert ranking(result.stdout)[0][0] == winner
    assert len(calls()) == 7
    run_last_line(result, tmp_path)
    assert (tmp_path / "best-averaged.safetensors").read_bytes()[-4:] == torch.tensor(3.75).numpy().tobytes()


@pytest.mark.parametrize(("options", "in_shares", "afterwards"), [((), 7, 0), (("--greedy",), 4, 3)])
def test_shares_add_up_to_the_whole(sweep, view, calls, options, in_shares, afterwards):
    whole = ranking(sweep("--min", *options, view, *SCORE).stdout)
    calls()
    sweep(*SAVED, *options, "--part", "0/2", view, *SCORE)
    so_far = dict(ranking(sweep(*SAVED, *options, "--no-run", view, *SCORE).stdout))
    assert None in so_far.values()
    sweep(*SAVED, *options, "--part", "1/2", view, *SCORE)
    assert len(calls()) == in_shares
    assert ranking(sweep(*SAVED, *options, view, *SCORE).stdout) == whole
    assert len(calls()) == afterwards


def test_wrong_use(sweep, view, tmp_path):
    for options in ([], ["--min", "--max"], ["--min", "--score=("], ["--min", "--part=0/2"], [*SAVED, "--part=2/2"]):
        assert "usage:" in sweep(*options, view, *SCORE, status=2).stderr
    assert "evaluation command" in sweep("--min", view, status=2).stderr
    assert "absent: No such file" in sweep("--min", "absent", *SCORE, status=1).stderr
    (tmp_path / "r.tsv").write_text("my notes\n")
    assert "not a results file" in sweep(*SAVED, view, *SCORE, status=1).stderr
    assert (tmp_path / "r.tsv").read_text() == "my notes\n"


def test_numbers_in_the_views_own_path_are_no_score(sweep, view):
    plain = sweep("--min", view, "@last:1", "@last:2", *SCORE)
    chatty = sweep("--min", view, "@last:1", "@last:2", "--", "sh", "-c", "./score.sh {}; echo finished {}")
    assert ranking(chatty.stdout) == ranking(plain.stdout) == [("@last:2", 0.25), ("@last:1", 2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_in_another_encoding_are_refused_and_kept(sweep, view, tmp_path, encoding):
    sweep(*SAVED, view, "@pick:0", *SCORE)
    saved = (tmp_path / "r.tsv").read_text().encode(encoding)
    (tmp_path / "r.tsv").write_bytes(saved)
    message = sweep(*SAVED, view, "@last:2", *SCORE, status=1).stderr
    assert "r.tsv" in message and "UTF-8" in message
    assert (tmp_path / "r.tsv").read_bytes() == saved


def test_a_candidate_with_a_nan_fails_although_its_command_prints_a_score(mount, sweep, tmp_path):
    write_run(tmp_path / "run", [{"w": torch.tensor([value])} for value in (torch.nan, 1.0, 2.0)])
    careless = ("--", "sh", "-c", "cat {}/model.safetensors >/dev/null; echo 1")
    done = sweep("--min", mount(tmp_path / "run"), "@last:3", "@last:2", *careless)
    assert [line.split()[:3] for line in done.stdout.splitlines()[1:3]] == [
        ["1", "@last:2", "1"],
        ["-", "@last:3", "failed"],
    ]
    assert "checkpoint-100" in done.stderr


def test_a_swapped_file_and_edited_assets_are_scored_again(sweep, mount, calls, tmp_path):
    (folder,) = write_run(tmp_path / "one", STATES[:1])
    notes = tmp_path / "notes.txt"

    def score(value, note):
        notes.write_text(note)
        os.utime(write_file(folder / "model.safetensors", {"w": torch.tensor([value])}), (5, 5))
        ((_, result),) = ranking(sweep(*SAVED, mount("--assets", notes, folder), ".", *SCORE).stdout)
        return result, len(calls())

    assert [score(1.0, "a"), score(1.0, "a"), score(9.0, "a"), score(9.0, "b")] == [(3, 1), (3, 0), (5, 1), (5, 1)]


def test_results_of_0_1_0_stay_in_the_file_and_the_printed_command_survives_an_odd_path(sweep, view, tmp_path):
    results = tmp_path / os.fsdecode(b"caf\xe9's.tsv")
    earlier = "view\tscore\terror\tkey\n@last:2\t0.25\t\t0123456789abcdef0123\n"
    results.write_text(earlier)
    output = sweep("--min", "--results", results, view, "@last:2", *SCORE).stdout
    assert results.read_text().startswith(earlier)
    subprocess.run(["bash", "-c", output.splitlines()[-1]], cwd=tmp_path, check=True)
    assert load(tmp_path / "best-averaged")["w"] == 3.75
