"""The base, alpha, values by pattern and gradients: what each tensor gets, and what is refused."""

import json
from pathlib import Path

import avgfs
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from checkpoints import write_sparse
from compare import assert_same
from driver import run, wait_until
from merge_oracle import gradient, merge
from oracle import average, round_once

# Each tensor's layer, and the number of layers like it.
LAYERS = {"embed.weight": (None, 0), "head.weight": (None, 0), "vision.7.w": (0, 1)}
LAYERS |= {f"layers.{n}.{part}": (n, 12) for n in range(12) for part in ("attn.w", "mlp.3.w")}
BASE, *STATES = (
    {name: generator.normal(size=(4, 5)).astype(np.float32) for name in LAYERS}
    for generator in map(np.random.default_rng, range(4))
)


def write(folder, *states, names=("base", "math", "code", "chat")):
    paths = [folder / f"{name}.safetensors" for name in names[: len(states)]]
    for path, state in zip(paths, states):
        save_file(state, path)
    return paths


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write(tmp_path_factory.mktemp("models"), BASE, *STATES)


@pytest.fixture
def export(tmp_path):
    """Also checks that the saved recipe gives the same."""

    def run_export(*args):
        run("export", "--force", *args, tmp_path / "out.safetensors")
        run("export", "--force", tmp_path / "out.safetensors.recipe.json", tmp_path / "again.safetensors")
        assert_same(load_file(tmp_path / "again.safetensors"), load_file(tmp_path / "out.safetensors"))
        return load_file(tmp_path / "out.safetensors")

    return run_export


def merged(method, sources=STATES, base=BASE, of_tensor=lambda name: {}, **parameters):
    def one(name):
        return merge(method, [s[name] for s in sources], base and base[name], name=name, **parameters | of_tensor(name))

    return {name: round_once(one(name), np.float32) for name in LAYERS}


def averaged(weights_of, sources=STATES, **options):
    return {name: average([state[name] for state in sources], weights_of(name), **options) for name in LAYERS}


@pytest.mark.parametrize("points", [[0.3], [0, 1], [0.2, 1, -0.5]])
def test_alpha_and_its_gradient(files, export, points):
    def weights(name):
        alpha = gradient(points, *LAYERS[name])
        return [1 - alpha, alpha]

    assert_same(export("--alpha", "~".join(map(str, points)), *files[1:3]), averaged(weights, STATES[:2]))


@pytest.mark.parametrize("normalize", [True, False])
def test_the_first_pattern_with_a_value_for_a_source_wins(files, export, normalize):
    def weights(name):
        usual = [1, gradient([1, 3], *LAYERS[name]), 2]
        return (
            [0, 5, 6]
            if "1.mlp" in name
            else [4, 5, 6]
            if "mlp" in name
            else [0, *usual[1:]]
            if ".1." in name
            else usual
        )

    rules = ["*1.mlp*:0,-,-", "*.mlp.*:4,5,6", "layers.1.*:0,-,-"]
    args = ["--weights=1,1~3,2", *(f"--weights-for={rule}" for rule in rules), f"--{'no-' * (not normalize)}normalize"]
    assert_same(export(*args, *files[1:]), averaged(weights, normalize=normalize))


def test_density_and_scale_vary_too(files, export):
    def own(name):
        density = [0.9, 0.1, 1] if "attn" in name else gradient([0.2, 0.8], *LAYERS[name])
        return {"density": density, "scale": 0.25 if name == "head.weight" else gradient([1, 2], *LAYERS[name])}

    args = ["--density=0.2~0.8", "--density-for=*attn*:0.9,0.1,1", "--scale=1~2", "--scale-for=head.*:0.25"]
    assert_same(export("--method=ties", *args, "--base", *files), merged("ties", of_tensor=own))


def test_a_base_among_the_sources_takes_no_weight(files, export):
    assert_same(export("--method=ties", "--base", files[0], files[0].parent), merged("ties", STATES[::-1]))


def test_view_paths_choose_a_base_and_leave_other_methods_options_behind(files, mount, tmp_path):
    plain, ties = mount("--weights=1,2,3,4", *files), mount("--method=ties", "--density=0.5", "--base", *files)
    (tmp_path / "ties.json").write_text(json.dumps(ties.recipe()))
    saved = mount(tmp_path / "ties.json")
    for path, wanted in {
        plain / "@base:0@method:task-arithmetic": merged("task-arithmetic"),
        plain / "@base:0@pick:1_3@method:ties@alpha:0.25": merged("ties", STATES[::2], weights=[0.75, 0.25]),
        plain / "@base:3@last:2": merged("linear", STATES[:2], STATES[2]),
        ties / "@method:task-arithmetic": merged("task-arithmetic"),
        ties / "@method:karcher": merged("karcher", base=None),
        ties / "@no-normalize": merged("ties", density=0.5, normalize=False),
        saved / "@method:dare-ties@seed:1": merged("dare-ties", density=0.5, seed=1),
    }.items():
        assert_same(load_file(path / "averaged.safetensors"), wanted, path.name)
    assert not (plain / "@base:..%2Fbase.safetensors").exists()
    assert "the base is a position" in plain.errors()


@pytest.mark.unsanitized
def test_the_library_merges(files):
    with avgfs.open(*files[1:], base=files[0], method="dare-ties", density=[0.2, 0.5, 0.8], framework="np") as view:
        assert_same(view.state_dict(), merged("dare-ties", density=[0.2, 0.5, 0.8]))
        assert_same(view.at(method="ties", density="0.3").state_dict(), merged("ties", density=0.3))
        assert "nan" not in repr(view).replace(str(files[0].parent), "")


def test_the_plan_the_table_and_the_recipe_show_the_method(files, mount):
    view = mount("--method=dare-ties", "--density=0~1", "--weights=1,2,0.5", "--base", *files)
    assert "method: dare-ties, no-normalize, density 0~1, scale 1, seed 0, rescale\n" in view.stderr
    assert f"base  {files[0]}  (template)" in view.stderr
    assert view.fates()["layers.11.attn.w"][-1] == "dare-ties, weights 1,2,0.5, density 1,1,1, scale 1"
    spelled = {"method": "dare-ties", "base": str(files[0]), "density": "0~1", "seed": 0, "rescale": True}
    assert spelled.items() <= view.recipe()["options"].items()
    assert [source["weight"] for source in view.recipe()["sources"]] == [1, 2, 0.5]


def test_a_written_recipe_names_its_base_from_its_own_folder(files, export, tmp_path):
    (tmp_path / "models").symlink_to(files[0].parent)
    sources = [{"path": f"models/{path.name}", "weight": weight} for path, weight in zip(files[1:], [1, 2, "3~3"])]
    recipe = {"sources": sources, "method": "ties", "base": "models/base.safetensors", "density": [0.5, 0.25, 1]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    wanted = merged(
        "ties", density=[0.5, 0.25, 1], of_tensor=lambda name: {"weights": [1, 2, gradient([3, 3], *LAYERS[name])]}
    )
    assert_same(export(tmp_path / "recipe.json"), wanted)


def test_tied_tensors_stay_tied_under_their_first_id(tmp_path):
    paths = [tmp_path / f"{name}.pt" for name in "abc"]
    for path, state in zip(paths, [BASE, *STATES]):
        torch.save(dict.fromkeys(["embed.weight", "head.weight"], torch.from_numpy(state["embed.weight"])), path)
    run("export", "--method=dare-linear", "--density=0.5", "--base", *paths, tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt")
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    assert_same(state["head.weight"], merged("dare-linear", STATES[:2], density=0.5)["embed.weight"])


def test_what_the_base_lacks_is_averaged_and_counters_leave_it_out(tmp_path, export):
    rows = [np.arange(n * 2, dtype=np.float32).reshape(n, 2) * (i + 1) for i, n in enumerate([2, 3, 3])]
    states = [{"embed.weight": row, "count": np.array(5 + i)} for i, row in enumerate(rows)]
    states[1]["new"], states[2]["new"], states[0]["old"] = (np.full(3, value, np.float32) for value in (1, 2, 7))
    args = ["--missing=present", "--resized=present", "--template=1", "--ints=sum", "--method=task-arithmetic"]
    result = export(*args, "--base", *write(tmp_path, *states))
    assert result["embed.weight"].tolist() == [[0, 4], [8, 12], [10, 12.5]]
    assert (result["new"][0], result["old"][0], result["count"]) == (1.5, 7, 13)


def test_a_merge_leaves_no_variance_negative(tmp_path, export):
    def norm(name, variance):
        return {f"{name}.running_var": np.float32([variance]), f"{name}.running_mean": np.float32([variance + 1])}

    states = [norm("sinks", variance) | norm("rises", 2 - variance) for variance in (1, 0.25, 0.25)]
    result = export("--method=task-arithmetic", "--base", *write(tmp_path, *states))
    assert_same(result, norm("sinks", 1) | norm("rises", 2.5))


@pytest.mark.parametrize(
    "args, status, words",
    [
        ("--density=0.5", 2, "linear does not use the option density"),
        ("--method=ties --base BASE --seed=1", 2, "does not use the option seed"),
        ("--method=karcher --weights=1,2,3", 2, "does not use the option weights"),
        ("--method=karcher --base BASE", 2, "takes no base"),
        ("--method=ties", 2, "--base SOURCE"),
        ("--scale=2", 2, "needs --base"),
        ("--method=slerp", 2, "needs two sources"),
        ("--method=model-stock --base BASE --last=1", 2, "at least two"),
        ("--method=multislerp --weights=1,-1,0", 2, "sum to 0"),
        ("--method=multislerp --weights-for=head*:1,-1,0", 1, "sum to 0"),
        ("--method=sce --base BASE --density=0.1,0.2,0.3", 2, "one value"),
        ("--method=ties --base BASE --density=0.1,0.2", 2, "2 values for 3"),
        ("--method=ties --base BASE --density=0.5~1.5", 2, "from 0 to 1"),
        ("--method=della --base BASE --density=0.9", 2, "smaller --epsilon"),
        ("--method=ties --base BASE --rescale --no-rescale", 2, "exclude each other"),
        ("--alpha=0.5", 2, "needs two sources"),
        ("--alpha=0.5 --weights=1,2", 2, "exclude each other"),
        ("--weights=1,2,3~", 2, "cannot be"),
        ("--weights-for=*mlp*:1", 2, "1 values for 3"),
        ("--weights-for=mlp:1,2,3", 1, "match nothing"),
        ("--weights-for=*mlp*:0,0,0", 1, "sum to 0"),
        ("--base BASE --weights=1,2,3,4", 2, "none for the base"),
        ("--base BASE --scale=0,0.5,1", 2, "0~0.5~1"),
        ("--lambda=2", 2, 'did you mean "scale"'),
        ("--t=0.5", 2, 'did you mean "alpha"'),
        ("--template=base", 2, "there is none"),
        ("--base absent", 1, "the base"),
    ],
)
def test_refusals(files, args, status, words):
    assert (
        words in run("plan", *(files[0] if a == "BASE" else a for a in args.split()), *files[1:], status=status).stderr
    )


@pytest.mark.parametrize("args", ["--weights=0.5", "--weights=0~1", "--weights-for=head*:-1 --method=ties"])
def test_a_lone_weight_is_not_divided_away_unasked(files, args):
    command = ["plan", "--base", files[0], *args.split(), files[1]]
    assert "--no-normalize" in run(*command, status=2).stderr.splitlines()[-1]
    for way in ("--no-normalize", "--normalize"):
        run(*command, way)


def test_a_method_may_be_spelled_as_in_mergekit(files):
    recipes = [run("plan", "--json", "--method", name, "--base", *files).stdout for name in ("dare_ties", "dare-ties")]
    assert recipes[0] == recipes[1]


def test_values_by_position_are_refused_for_sources_out_of_order(tmp_path, files):
    paths = write(tmp_path, *STATES[:2], names=["step-200", "step-100"])
    for args in (["--alpha=0.2"], ["--weights-for=*:1,2"], ["--method=ties", "--density=0.1,0.9", "--base", files[0]]):
        assert f"{paths[1]} {paths[0]}" in run("plan", *args, *paths, status=2).stderr


def test_what_a_method_cannot_apply_to_is_refused(tmp_path):
    paths = write(tmp_path, *[{"w": np.ones(3, np.complex64)}] * 2)
    assert "complex" in run("plan", "--method=slerp", *paths, status=1).stderr
    assert "numbered layers" in run("plan", "--alpha=0~1", *paths, status=1).stderr
    assert "takes no method" in run("check", "--weights-for=w:1,2", *paths, status=2).stderr


def test_an_export_does_not_replace_its_base(tmp_path):
    paths = write(tmp_path, BASE, *STATES)
    run("export", "--force", "--base", *paths, paths[0], status=None)
    assert_same(load_file(paths[0]), BASE)


def test_the_name_of_the_latest_window_keeps_a_gradient(tmp_path, files, mount):
    write(tmp_path, *STATES, names=["step-1", "step-2", "step-3"])
    view = mount("--follow", "--last=2", "--weights=1,1~2", "--method=ties", "--base", files[0], tmp_path)
    assert wait_until((view / "latest").read_text)
    latest = Path((view / "latest").read_text().strip())
    assert latest.name == "@steps:2_3@weights:1_1~2"
    wanted = merged("ties", STATES[1:], of_tensor=lambda name: {"weights": [1, gradient([1, 2], *LAYERS[name])]})
    assert_same(load_file(latest / "averaged.safetensors"), wanted)


def test_della_refuses_what_it_cannot_rank_in_bounded_memory(tmp_path):
    paths = [write_sparse(tmp_path / f"{name}.safetensors", {"w": 2**21 + 1}) for name in "abc"]
    args = ["plan", "--method=della", "--density=0.5", "--base", *paths]
    assert "DELLA cannot rank" in run(*args, status=1).stderr
    run(*args, "--last=1")
