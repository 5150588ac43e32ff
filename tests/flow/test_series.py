"""Series of names, soups, damaged checkpoints and the option skip, whoever wrote the folder."""

import os
import shutil
from pathlib import Path

import pytest

import driver
from checkpoints import load
from run_folders import OPTIMISER, advised, mark_of, marked, marks, put, refusal, selected


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names, folder="run"):
    """Marks them 1, 2, 3 and so on."""
    return [put(f"{folder}/{name}", marked(mark)) for mark, name in enumerate(names, 1)]


def in_shell_order(folder="run"):
    return sorted(map(str, Path(folder).iterdir()))


IN_ORDER = [
    "step_500 step_1k step_1.5k step_10k step_1M",
    "model_500 model_2k model_1M",
    "step_500 step_9_500 step_10_000",
    "step_500_512 step_1000_512 step_1500_512",
    "checkpoint-9_500 checkpoint-10_000 checkpoint-10_500",
    "epoch_1_iter_900 epoch_2_iter_100 epoch_10_iter_50",
    "epoch_1_batch_90 epoch_1_batch_100 epoch_2_batch_90 epoch_2_batch_100",
    "rl_900_steps rl_1000_steps rl_1100_steps",
    "best_epoch_3 best_epoch_7 last_epoch_9",
    "epoch-0.5 epoch-2.0 epoch-10.0",
    "9_net 10_net 100_net",
    "m_20240301_230000 m_20240302_010000 m_20240302_020000",
    "step90 step100 step110_loss0.2 step120_loss0.1",
    "step9_a1b2c3d4 step10_0f0f0f0f step11_a2b3c4d5 step12_1f1f1f1f",
    "step=9-score=-0.5 step=10-score=nan step=11-score=1e-05",
]


@pytest.mark.parametrize("names", IN_ORDER)
def test_a_run_is_in_the_order_in_which_it_was_saved(names):
    count = len(write(*(f"{name}.pt" for name in names.split())))
    assert marks("--weights=ramp", "run") == marks("run/*") == list(range(1, count + 1))


@pytest.mark.parametrize(
    "names",
    [
        "seed1 seed2 baseline",
        "lr0.1_step5 lr0.2_step5 lr0.3_step5",
        "fold0_epoch3 fold1_epoch3 fold2_epoch7",
        "lr1_seed1 lr1_seed2 lr2_seed1 lr2_seed2",
        "lora_rank8 lora_rank16",
        "pretrained tuned",
        "bert-avg-pool bert-cls bert-max",
        "fold0_best fold1_best",
        "swa_epoch1 swa_epoch2",
        "a_3epochs b_5epochs c",
    ],
)
def test_a_soup_keeps_all_its_members(names):
    count = len(write(*(f"{name}.pt" for name in names.split())))
    for sources in (["run"], ["run/*"], in_shell_order()):
        assert sorted(marks(*sources)) == list(range(1, count + 1))


@pytest.mark.parametrize(
    "name", ["avg_5", "swa_model", "step_9.avg3", "model_soup_7", "checkpoint", "init", "tmp_step_9"]
)
def test_what_lies_beside_a_run_is_left_out(name):
    write("step_1.pt", "step_2.pt", f"{name}.pt")
    assert marks("run") == marks("run/*.pt") == [1, 2]


def test_numbered_things_that_are_no_checkpoints_are_left_out():
    write("model_1.pt", "model_2.pt")
    for step in (1, 2):
        put(f"run/state_{step}_rank0.pt", [OPTIMISER])
        put(f"run/state_{step}_rank1.pt", [OPTIMISER])
        put(f"run/samples_step_{step}/0.txt", "text")
    assert marks("run") == marks("run/*") == [1, 2]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a_step{}", "b_step{}"),
        ("lr1_step{}", "lr2_step{}"),
        ("step{}", "step{}_ema"),
        ("seed1-epoch{}", "seed2-epoch{}"),
        ("{}_net_G", "{}_net_D"),
        ("epoch-{}", "checkpoint-{}00"),
    ],
)
def test_two_series_are_refused_with_a_command_for_each(first, second):
    write(*(f"{pattern.format(step)}.pt" for pattern in (first, second) for step in (1, 2)), folder="it's [a] run")
    assert sorted(advised(refusal("it's [a] run", says="two series"))) == [[1, 2], [3, 4]]
    refusal("*/*.pt", says="two series")


def test_series_under_two_names_are_one_run_only_if_their_files_say_so():
    names = {"warm_step90": 90, "warm_step100": 100, "main_step110": 110, "main_step120": 120}
    write(*(f"{name}.pt" for name in names))
    refusal("run", says="two series")
    for name, step in names.items():
        put(f"run/{name}.pt", {"model": marked(step), "step": step})
    assert marks("run") == [90, 100, 110, 120]


@pytest.mark.parametrize(("first", "second"), [("model_{}", "model_{}_ema"), ("a_step{}", "b_step{}")])
def test_two_series_that_a_shell_names_are_refused_too(first, second):
    paths = write(*(f"{pattern.format(step)}.pt" for pattern in (first, second) for step in (1, 2)))
    refusal(*in_shell_order(), says="two series")
    assert marks("--weights=1,1,1,1", *paths) == [1, 2, 3, 4]


def test_a_link_that_moves_on_leaves_the_run_as_it_was(mount):
    write("step-1.safetensors", "step-2.safetensors")
    os.symlink("step-2.safetensors", "run/latest.safetensors")
    view = mount("--steps=1", "run")
    os.unlink("run/latest.safetensors")
    os.symlink(put("run/step-3.safetensors", marked(3)).name, "run/latest.safetensors")
    assert load(view / "@last:1")["w"][0] == 2


def test_a_model_beside_bare_numbers_may_or_may_not_belong():
    write("model_1.pt", "model_2.pt", "zeroshot.pt")
    assert advised(refusal("run", says="zeroshot")) == [[1, 2, 3], [1, 2]]
    assert marks("run/*") == [1, 2, 3]
    refusal("--last=2", "run/*", says="zeroshot")


@pytest.mark.parametrize("pattern", ["consolidated.0{}.pth", "model_rank_{}.pt", "step5-shard{}.pt"])
def test_ranks_are_never_averaged_unasked(pattern):
    paths = write(pattern.format(0), pattern.format(1))
    refusal("run", says="ranks of one save")
    refusal("run/*", says="ranks of one save")
    refusal(*paths, says="ranks of one save")
    assert marks("--weights=1,1", *paths) == [1, 2]


@pytest.mark.parametrize("damage", ["short", "no state", "empty", "marked"])
def test_a_damaged_checkpoint_never_shifts_a_window(damage):
    def spoil(step):
        folder = Path(f"run/checkpoint-{step}")
        if damage == "short":
            os.truncate(folder / "model.safetensors", 70)
        elif damage == "marked":
            put(f"{folder}-unfinished", "")
        else:
            for file in folder.glob("*" if damage == "empty" else "*.json"):
                file.unlink()

    for step in range(1, 7):
        put(f"run/checkpoint-{step}/model.safetensors", marked(step))
        put(
            f"run/checkpoint-{step}/trainer_state.json",
            {"global_step": step, "log_history": [{"step": step, "loss": step}]},
        )
    spoil(6)
    assert marks("--last=2", "run") == [4, 5]
    assert marks("--last=1", "run") == [5]
    spoil(3)
    assert marks("--last=2", "run") == [4, 5]
    assert advised(refusal("--last=3", "run", says="checkpoint-3")) == [[2, 4, 5]]
    for options in (["--max-step=3", "--last=2"], ["--pick=2"], ["--best=3", "--metric=loss:min"], ["--skip=*-[456]"]):
        refusal(*options, "run", says="checkpoint-3")


@pytest.mark.parametrize("names", ["a.pt b.pt c.pt", "seed1.pt seed2.pt seed3.pt", "a/step5.pt b/step5.pt c/step5.pt"])
def test_a_soup_has_no_save_in_progress(names):
    last = write(*names.split())[-1]
    os.truncate(last, 100)
    assert advised(refusal("run/*", says=last.name)) == [[1, 2]]


def test_skip_matches_names_and_paths(tmp_path, mount):
    write(*(f"step-{step}/model.safetensors" for step in (1, 2, 3)))
    for pattern in ("step-2", "*2", "run/step-2/", "./run/step-2", "*/step-[2]", tmp_path / "run/step-2"):
        assert marks("--skip", pattern, "run") == [1, 3]
    assert marks("--skip=step-2", "run/*/model.safetensors") == marks("--skip=step-2", *in_shell_order()) == [1, 3]
    view = mount("--skip=step-1", "run")
    assert (view.steps("@last:2"), view.steps("@skip:step-3")) == ([2, 3], [2])
    assert not (view / "@skip:step-9").exists() and "step-9" in view.errors()


def test_a_pattern_that_matches_nothing_is_refused():
    write("step-1.pt")
    put("run/notes.txt", "text")
    refusal("--skip=step-7*", "run", says="step-7*")
    refusal("run", "rnu/*.pt", says="rnu/*.pt")
    refusal("run", "run/*.txt", says="run/*.txt")


@pytest.mark.parametrize("copy", [shutil.copy, os.link, lambda path, name: os.symlink(path.name, name)])
def test_last_typed_beside_its_twin_counts_once(copy):
    copy(write("step-9.pt", "step-10.pt")[-1], "run/last.pt")
    assert marks("--weights=ramp", *in_shell_order()) == [1, 2]


def test_a_typed_last_that_is_no_twin_counts_but_has_no_place():
    write("step-9.pt", "step-10.pt", "last.pt")
    assert marks(*in_shell_order()) == [3, 1, 2]
    refusal("--last=2", *in_shell_order(), says="last.pt")
    assert marks("--last=2", "run/step-9.pt", "run/step-10.pt", "run/last.pt") == [2, 3]


def test_a_shells_order_is_mended_or_refused():
    write("ep9.pt", "ep10.pt", folder="counted")
    assert selected(*in_shell_order("counted")) == ([1, 2], [9, 10])
    write("epoch_1_iter_900.pt", "epoch_2_iter_100.pt", folder="restarts")
    assert marks("--last=1", *in_shell_order("restarts")) == [2]
    write("model_9.pt", "model_10.pt")
    assert marks(*in_shell_order()) == [2, 1]
    refusal("--last=1", *in_shell_order(), says="model_10")


@pytest.mark.parametrize("inside", ["model.pt", "policy/model.pt", "policy/hf/model.pt"])
def test_a_path_inside_a_steps_folder_has_that_step(inside):
    write(*(f"step_{step}/{inside}" for step in (9, 10, 11)))
    typed = [f"{folder}/{inside}" for folder in in_shell_order()]
    assert selected("--last=2", *typed) == selected("--last=2", f"run/*/{inside}") == ([2, 3], [10, 11])


@pytest.mark.parametrize(
    "path", ["{}/model.pt", "{}/a/model.pt", "model_{}/model.pt", "ep{}/model.pt", "step_{}/a/b/c/model.pt"]
)
def test_a_shells_order_of_numbered_folders_is_never_taken_for_their_age(path):
    paths = write(*(path.format(number) for number in (50, 100, 150)))
    typed = sorted(map(str, paths))
    assert marks(*typed) == [2, 3, 1]
    for option in ("--last=2", "--weights=ema:0.5"):
        refusal(option, *typed, says="quoted glob")
    assert marks("--last=2", *paths) == marks("--last=2", "run/" + path.format("*")) == [2, 3]


@pytest.mark.parametrize("path", ["model_{}.pt", "{}/model.pt"])
def test_the_order_of_a_shell_that_ignores_punctuation_is_in_doubt_too(path):
    one, two, ten = write(*(path.format(number) for number in (1, 2, 10)))
    refusal("--last=1", ten, one, two, says="quoted glob")
    assert marks("--last=1", two, one) == [1]


@pytest.mark.parametrize("names", ["epoch_0.25.pt epoch_0.5.pt", "model_1_900.pt model_2_100.pt"])
def test_an_order_in_doubt_is_refused_only_where_it_matters(names):
    write(*names.split())
    assert sorted(marks("run")) == [1, 2]
    for option in ("--last=1", "--weights=ema:0.5"):
        refusal(option, "run", says="which of")


def test_folders_of_ranks_pair_rank_by_rank():
    for folder, marks_of_ranks in {"a": (1, 10), "b": (3, 30)}.items():
        for rank, mark in enumerate(marks_of_ranks):
            put(f"{folder}/consolidated.0{rank}.pth", marked(mark))
    driver.run("export", "a", "b", "out")
    assert [mark_of(path) for path in sorted(Path("out").iterdir())] == [2, 20]


def test_an_infinite_metric_is_not_ranked(mount):
    write("step1-psnr=30.0.pt", "step2-psnr=inf.pt", "step3-psnr=20.0.pt")
    view = mount("--best=1", "--metric=psnr:max", "run")
    assert view.steps() == [1] and "step2-psnr=inf.pt has no value" in view.stderr
