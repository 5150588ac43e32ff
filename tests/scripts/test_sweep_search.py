"""The search, through avgfs.sweep and avgfs-sweep. Each checkpoint holds one number."""

import csv
import html.parser
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import avgfs
import numpy as np
import pytest
from avgfs.search.ledger import Ledger
from safetensors.numpy import load_file, save_file

import driver
import scripts
from isolation import needs_root
from scripts import ranking, run_script, write_scorer

pytestmark = pytest.mark.unsanitized
VALUES = [3.0, 12.0, 5.5, 2.0]
SCORE = ("--", "./score.sh", "{}")
SAMPLES = Path(__file__).parent / "samples"
ODD = "=<b>\"x'&"


def write(folder, value):
    folder.mkdir(parents=True)
    save_file({"w": np.float32([value])}, folder / "model.safetensors")
    return folder


def number(view):
    return float(view.get_tensor("w")[0])


def distance(view):
    return abs(number(view) - 4)


def two_losses(view):
    noise = np.random.default_rng(int(number(view) * 100)).normal(size=16)
    return {"id": distance(view) + noise - noise.mean(), "ood": abs(number(view) - 6), "n": 16}


def calls():
    return [os.path.basename(line) for line in Path("calls").read_text().splitlines()]


def sweep(*args, status=0):
    return run_script("avgfs-sweep", *args, cwd=".", status=status)


@pytest.fixture(autouse=True)
def view(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    write_scorer(tmp_path)
    for step, value in enumerate(VALUES, 1):
        write(tmp_path / f"run/checkpoint-{step}00", value)
    with avgfs.open("run", framework="np") as opened:
        yield opened
    assert driver.wait_until(lambda: not scripts.mounts_below(tmp_path))


def test_candidates_are_ranked_against_a_baseline_and_a_failure_is_survived(view):
    def score(candidate):
        return distance(candidate) if len(candidate.sources) != 3 else 1 / 0

    results = avgfs.sweep(view, ["@last:3", {"pick": [0, 1]}, "last:2", {"last": 9}], score, baseline={"last": 1})
    assert [(result.view, result.score, result.gain) for result in results] == [
        ("@last:2", 0.25, 1.75),
        ("@last:1", 2, 0),
        ("@pick:0_1", 3.5, -1.5),
        ("@last:3", None, None),
        ("@last:9", None, None),
    ]
    assert "ZeroDivisionError" in results[3].error and "only 4" in results[4].error
    with pytest.raises(avgfs.Refused) as raised:
        avgfs.sweep(view, ["@last:3"], score)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_examples_that_cannot_be_paired_fail(view):
    results = avgfs.sweep(view, ["@last:2", "@last:3"], lambda candidate: [1.0] * len(candidate.sources))
    assert [result.error for result in results] == [None, "it gave 3 examples, but @last:2 gave 2 examples"]


def test_a_grid_and_a_search_find_a_known_optimum(view):
    values = [f"ema:{decay}" for decay in (0.1, 0.5, 0.9)]
    results = avgfs.sweep(view, None, distance, vary={"last": [2, 3], "weights": values})
    expected = [
        abs(np.average(VALUES[-n:], weights=d ** np.arange(n)[::-1]) - 4) for n in (2, 3) for d in (0.1, 0.5, 0.9)
    ]
    assert [result.score for result in results] == pytest.approx(sorted(expected), abs=1e-6)
    assert results[0].varied == {"last": 2, "weights": "ema:0.9"}

    def trials(count, **options):
        tried = []

        def score(candidate):
            tried.append(number(candidate))
            return (tried[-1] - 3) ** 2

        best = avgfs.sweep(view.at(last=2), None, score, vary={"weights": "ema:0..1"}, trials=count, **options)[0]
        return best.varied["weights"], tried

    # (5.5 d + 2) / (d + 1) is 3 at d = 0.4.
    decay, whole = trials(30, seed=1)
    assert decay == pytest.approx(0.4, abs=0.02)
    assert trials(9, seed=1, results="r.tsv")[1] + trials(30, seed=1, results="r.tsv")[1] == whole
    assert trials(3, seed=2)[1] != whole[:3]


def test_a_range_of_weights_varies_each_and_a_count_stays_whole(view):
    results = avgfs.sweep(view, None, distance, vary={"weights": "0.1..1", "last": "2..4"}, trials=8)
    for result in results:
        last, *weights = result.varied.values()
        assert result.score == pytest.approx(abs(np.average(VALUES[-last:], weights=weights) - 4), abs=1e-5)


def test_leaving_one_out_names_the_source_that_hurts_and_logs_nothing(mount, tmp_path):
    point = mount("run")
    report = json.loads(sweep("--min", "--json", "--leave-one-out", point, *SCORE).stdout)
    assert (report["winner"], report["baseline"]) == ("@steps:100_300_400", "@steps:100_200_300_400")
    assert {each["left_out"]: each["score"] for each in report["candidates"]} == pytest.approx(
        {None: 1.625}
        | {f"{tmp_path}/run/checkpoint-{n + 1}00": abs((sum(VALUES) - VALUES[n]) / 3 - 4) for n in range(4)},
        abs=1e-5,
    )
    assert json.loads(sweep("--min", "--json", point, *SCORE).stdout)["baseline"] == "@last:1"
    assert point.errors() == ""


def test_leaving_one_out_of_more_sources_than_a_name_can_list(tmp_path):
    for step in range(90):
        write(tmp_path / f"long/checkpoint-{step}", 1000 * (step == 7))
    results = avgfs.sweep(avgfs.open("long", framework="np"), None, number, leave_one_out=True, progress=False)
    assert (len(results), results[0].score, results[0].left_out) == (91, 0, f"{tmp_path}/long/checkpoint-7")
    assert results.baseline.score == pytest.approx(1000 / 90)


def test_a_damaged_source_fails_only_the_windows_that_hold_it(tmp_path):
    os.truncate("run/checkpoint-200/model.safetensors", 9)
    results = avgfs.sweep(avgfs.open("run", last=1, framework="np"), None, distance)
    assert [result.view for result in results if not result.error] == ["@last:2", "@last:1"] and len(results) == 7


def test_several_metrics_need_a_choice_which_then_costs_no_evaluation():
    arguments = ("--results=r.tsv", "run", "@last:1", "@last:2", "--", "sh", "-c")
    arguments += ("echo id=$(./score.sh {} | cut -d: -f2) ood=3.59 n=16",)
    assert "id, ood, n" in sweep("--min", *arguments, status=2).stderr
    assert calls() == ["@last:1"]
    assert "only id, ood, n" in sweep("--metric=loss:min", *arguments[1:], status=2).stderr
    done = sweep("--metric=id:min", "--metric=ood:max", *arguments)
    assert ranking(done.stdout) == [("@last:2", 0.25), ("@last:1", 2)] and "pareto" in done.stdout.splitlines()[1]
    assert calls() == ["@last:1", "@last:1", "@last:2"]


def test_a_tie_with_the_baseline_is_said_and_confirming_scores_only_two():
    script = "case {} in *:1) echo [1, 5, 3];; *:2) echo [2, 3, 3];; *) echo [5, 7, 7];; esac"
    options = ("--min", "--baseline=last:1", "--confirm=./score.sh {}", "--export=best", "--vary=last=2,3")
    done = sweep(*options, "run", "--", "sh", "-c", script)
    assert [line.split()[-1] == "tied" for line in done.stdout.splitlines()[1:4]] == [False, True, False]
    assert "@last:2 is tied with the baseline @last:1" in done.stdout
    assert "confirming data, @last:2 is better than the baseline @last:1 by 1.75" in done.stdout
    assert calls() == ["@last:2", "@last:1"]
    assert load_file("best/model.safetensors")["w"] == 3.75
    assert "took no part in the choice` | 0.25 |" in Path("best/README.md").read_text()
    assert "not an earlier export" in sweep("--min", "--export=run", "run", *SCORE, status=1).stderr
    assert len(calls()) == 2


@pytest.mark.parametrize("via", ["fuse", "memory", "disk"])
def test_sources_in_place_of_a_mount(via):
    write(Path("run/checkpoint-50"), np.nan)
    script = 'echo "{\\"a\\": {\\"b\\": $(./score.sh {} | cut -d: -f2)}, \\"seed\\": 1}" >{out}/r.json'
    options = ("--metric=a.b:min", "--score-file={out}/*.json", "--via", via, "--weights", "ramp", "--pick=3")
    done = sweep(*options, "run", "@last:2", "@last:5", ".", "--", "sh", "-c", script)
    assert ranking(done.stdout) == [("@last:2", pytest.approx(5 / 6)), (".", 1.5), ("@last:5", None)]
    assert driver.wait_until(lambda: not os.listdir("tmp"))
    subprocess.run(done.stdout.splitlines()[-1], shell=True, check=True)
    assert load_file("best-averaged/model.safetensors")["w"] == np.float32(9.5 / 3)


def test_a_killed_sweep_scores_nothing_twice_and_leaves_no_mount():
    script = '[ "$(cat calls | wc -l)" != 2 ] || [ -e killed ] || { touch killed; kill -9 $PPID; exit; }; ./score.sh {}'
    arguments = ("--min", "--results=r.tsv", "run", "--vary=weights=ema:0..1", "--trials=4", "--", "sh", "-c", script)
    sweep(*arguments, status=-9)
    assert len(calls()) == 2
    assert sorted(view for view, _ in ranking(sweep(*arguments).stdout)) == sorted(calls()) and len(calls()) == 4


@pytest.mark.parametrize(("via", "views"), [("fuse", ()), ("memory", ("@last:2",))])
def test_following_scores_each_new_window_and_keeps_the_best(via, views):
    options = ["--min", "--follow", "--last=2", "--json", "--export=best", f"--via={via}", "run", *views, *SCORE]
    environment = {**os.environ, "AVGFS": str(driver.AVGFS)}
    command = [sys.executable, scripts.FOLDER / "avgfs-sweep", *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            assert driver.wait_until(Path("best").exists, 30)
            write(Path("new"), 6.0).rename("run/checkpoint-500")
            assert driver.wait_until(lambda: '"step": 500' in Path("best.recipe.json").read_text(), 30)
        finally:
            process.send_signal(signal.SIGTERM)
        report = json.load(process.stdout)
    assert [(each["varied"], each["score"]) for each in report["candidates"]] == [
        ({"step": 500}, 0),
        ({"step": 400}, 0.25),
    ]
    assert process.returncode == 130 and load_file("best/model.safetensors")["w"] == 4


@needs_root
@pytest.mark.parametrize("sample", ["four-columns.tsv", "five-columns.tsv"])
def test_the_results_of_each_release_keep_their_scores(sample, tmp_path):
    """Their keys cover the sources' paths and times, and the working folder."""
    shutil.rmtree("run")
    shutil.copytree(driver.REPOSITORY / "tests/flow/samples/v1/sharded-folders/sources/run", "run")
    for file in Path("run").glob("*/*"):
        os.utime(file, ns=(0, 1700000000_250000000))
    rows = list(csv.DictReader(Path(shutil.copy(SAMPLES / sample, "r.tsv")).open(), delimiter="\t"))
    command = ["unshare", "--mount", "sh", "-c", 'mount --bind . /mnt && cd /mnt && exec "$@"', "sh", sys.executable]
    command += [scripts.FOLDER / "avgfs-sweep", "--min", "--results=r.tsv", "--no-run", "--via=memory", "run"]
    command += [*(row["view"] for row in rows), "--", "sh", "-c", 'cat "$AVGFS_VIEW"/*.safetensors | cksum | cut -c1-4']

    def known():
        return dict(ranking(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout))

    assert known() == {row["view"]: float(row["score"]) for row in rows} and len(rows) == 4
    os.utime("run/checkpoint-100/model-00001-of-00002.safetensors")
    assert [view for view, score in known().items() if score] == ["@last:1"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        assert not {"src", "href"} & set(dict(attributes))
        self.tags.append((tag, dict(attributes).get("class")))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("options", "tag", "count"),
    [
        ({"vary": {"last": [1, 2, 3]}}, ("path", "curve"), 3),
        ({"vary": {"last": [2, 3], "name": ["a", ODD]}}, ("table", "heat scores"), 2),
        ({"vary": {"last": "1..4", "weights": "ema:0..1"}, "trials": 12}, ("section", "front"), 1),
        ({"leave_one_out": True}, ("line", "reach"), 5),
    ],
)
def test_pages_hold_their_charts_and_names_stay_text(tmp_path, options, tag, count):
    def score(view):
        return {f"{name}{ODD}": value for name, value in two_losses(view).items()}

    sources = [write(tmp_path / f"{ODD}{value}", value) for value in VALUES]
    metrics = [f"id{ODD}:min", f"ood{ODD}:min"]
    view = avgfs.open(*sources, framework="np")
    avgfs.sweep(view, [f"@{ODD}"], score, metrics=metrics, html="page.html", results="r.tsv", **options)
    page = Page("page.html")
    assert page.tags.count(tag) == count and ("b", None) not in page.tags
    assert f"id{ODD}" in page.text and f"@{ODD}" in page.text
    rows = list(csv.reader(Path("r.tsv").open(), delimiter="\t"))
    assert {len(row) for row in rows} == {5} and not any(cell.startswith("=") for row in rows for cell in row)
    assert [f"ood{ODD}" in json.loads(row[4]) for row in rows[1:] if row[1]].count(True) > 2


def test_an_error_that_starts_like_a_formula_stays_text():
    errors = ["=1+1", '"open', "@SUM(A1)\tb"]
    for error in errors:
        Ledger(Path("r.tsv")).add("@last:1", None, error, "", {})
    rows = csv.DictReader(Path("r.tsv").open(), delimiter="\t")
    assert [row["error"] for row in rows] == ["'" + error.replace("\t", " ") for error in errors]


@pytest.mark.parametrize(
    "options",
    [
        {"vary": {"last": "1..3"}},
        {"vary": {"last": "3..1"}, "trials": 2},
        {"vary": {"last": "1.2..1.8"}, "trials": 2},
        {"vary": {"lsat": [1]}},
        {"vary": {"last": []}},
        {"trials": 3},
        {"metrics": "loss"},
        {"baseline": "@last:9"},
    ],
)
def test_wrong_use_shows_before_any_evaluation(view, options):
    with pytest.raises(avgfs.UsageError):
        avgfs.sweep(view, None, lambda _: pytest.fail("evaluated"), **options)


def test_a_page_replaces_no_other_kind_of_file(view):
    with pytest.raises(avgfs.Refused, match="not a web page"):
        avgfs.sweep(view, None, distance, html="score.sh")


def test_a_saved_score_serves_only_the_function_that_gave_it(view):
    def named(metric):
        return lambda candidate: two_losses(candidate)[metric]

    functions = [named("ood"), named("n"), lambda _: 7, lambda _: 8]
    assert [avgfs.sweep(view, ["@last:1"], each, results="r.tsv")[0].score for each in functions] == [4, 16, 7, 8]


def test_a_base_among_the_sources_is_never_left_out(tmp_path):
    sources = [write(tmp_path / name, value) for name, value in (("origin", 1), ("a", 2), ("b", 11), ("c", 5))]
    view = avgfs.open(*sources, base=sources[0], method="task-arithmetic", framework="np")
    results = avgfs.sweep(view, None, number, leave_one_out=True)
    left = {result.left_out and Path(result.left_out).name: result.score for result in results}
    assert left == {None: 16, "a": 15, "b": 6, "c": 12}


def test_the_printed_command_gives_a_merge_whose_base_is_a_position():
    options = ("--min", "--method=linear", "run", "--vary=base=0", "--vary=scale=0.25,0.5")
    subprocess.run(sweep(*options, *SCORE).stdout.splitlines()[-1], shell=True, check=True)
    assert load_file("best-averaged/model.safetensors")["w"] == 3 + 0.25 * 3.5


def test_a_search_over_alpha_finds_the_optimum(view):
    results = avgfs.sweep(view.at(pick=[0, 1]), None, distance, vary={"alpha": "0..1"}, trials=25)
    assert results[0].varied["alpha"] == pytest.approx(1 / 9, abs=0.02)


def test_a_saved_score_follows_the_settings_and_helpers_of_its_function(view):
    def saved(function):
        return avgfs.sweep(view, ["@last:1"], function, results="r.tsv")[0].score

    def scaled(factor):
        return lambda candidate: factor * number(candidate)

    def through(helper):
        return lambda candidate: helper(candidate) + 1

    def counting(_):
        nonlocal count
        count += 1
        return count

    count, module = 0, {"SPLIT": 1}
    function = eval("lambda _: SPLIT", module)
    assert [saved(each) for each in (scaled(1), scaled(3), through(scaled(1)), through(scaled(3)))] == [2, 6, 3, 7]
    assert (saved(function), module.update(SPLIT=2), saved(function)) == (1, None, 2)
    assert [saved(counting), saved(counting)] == [1, 1]


@pytest.mark.parametrize(("returned", "says"), [((0.3, 88.0), "as a dict"), ({"eval_accuracy": 0.5}, "minimize=False")])
def test_a_function_whose_result_would_be_misread_is_refused(view, returned, says):
    with pytest.raises(avgfs.UsageError, match=says):
        avgfs.sweep(view, ["@last:1"], lambda _: returned)


def test_scores_that_are_all_alike_are_remarked_on_and_the_first_wins(view):
    with pytest.warns(UserWarning, match="load_into"):
        assert avgfs.sweep(view, ["@last:2", "@last:1"], lambda _: 1.5).winner.view == "@last:2"
    assert "same score" in sweep("--min", "--export=best", "run", "--", "echo", "1.5").stderr
    assert Path("best/README.md").exists()


def test_a_quoted_command_a_source_as_baseline_and_a_file_as_export():
    options = ("--min", "--json", "--baseline=run/checkpoint-200", "--export=best.safetensors", "--last=2")
    report = json.loads(sweep(*options, "run", "--vary=weights=ema:0.5,1", "--", "./score.sh {} | cat").stdout)
    assert (report["winner"], report["baseline"]) == ("@weights:ema:1", "@steps:200")
    assert load_file("best.safetensors")["w"] == 3.75
