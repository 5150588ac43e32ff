"""Weights beside the root, weights that are no tensors, and state whose mean is meaningless."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn.utils import parametrizations, prune

import driver
from checkpoints import random_states, write_folder
from compare import assert_same
from oracle import average, average_states
from small_folders import OUT, advised_words, export, follow_advice, put, put_each, read, refusal

STATES = random_states(2)
MEAN = average_states(STATES)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def with_extras(make):
    contents = [{"model": state} | make(n) for n, state in enumerate(STATES)]
    return contents, put_each(contents)


def test_weights_beside_the_root_are_averaged_and_records_are_not():
    def extras(n):
        records = {"best_acc1": torch.rand(()), "val_loss": torch.rand(1), "curve": torch.rand(n + 1)}
        records |= {"callbacks": {"Stop": {"kth": torch.rand(())}}, "pixel_mean": torch.full((3,), 0.1)}
        return records | {"logit_scale": torch.rand(()), "loss": {"W": torch.rand(2, 2), "bias": torch.rand(2)}}

    (first, second), paths = with_extras(extras)
    expected = second | {"model": MEAN, "logit_scale": average([first["logit_scale"], second["logit_scale"]])}
    assert_same(export(*paths), expected | {"loss": average_states([first["loss"], second["loss"]])})
    assert_same(export("--weights", "1,1", "--no-normalize", *paths)["pixel_mean"], second["pixel_mean"])
    assert_same(export("--root", "model", *paths), second | {"model": MEAN})
    assert_same(export("--beside-root", "keep", *paths), second | {"model": MEAN})


def test_a_flat_file_holds_weights_beside_the_root():
    frozen = torch.rand(2, 2)
    (first, second), paths = with_extras(
        lambda n: {"generator": {"w": torch.rand(2), "frozen": frozen, "n": torch.tensor(n)}, "loss": torch.rand(())}
    )
    generator = average_states([first["generator"], second["generator"]])
    expected = MEAN | {f"generator.{name}": tensor for name, tensor in generator.items()}
    assert_same(export("--format", "safetensors", *paths), expected)
    assert_same(export("--format", "safetensors", "--bare", *paths), MEAN)
    driver.run("export", paths[0], "flat.safetensors")
    assert_same(export("--format", "safetensors", "flat.safetensors", paths[1]), expected)


def test_weights_beside_the_root_that_do_not_fit_are_refused():
    refusal(*with_extras(lambda n: {"generator": {"weight": torch.rand(2, 2 + n)}})[1], says=["generator.weight"])
    _, paths = with_extras(lambda n: {"norm": {"bias": torch.rand(5)}})
    refusal("--format", "safetensors", *paths, says=["norm.bias", "beside the root"])


def saved(save, value):
    buffer = io.BytesIO()
    save(buffer, value)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("head.pkl", lambda array: pickle.dumps({"coef_": array}, protocol=2)),
        ("probe/linear.pickle", lambda array: pickle.dumps([array], protocol=5)),
        ("tensors.pkl", lambda array: pickle.dumps({"w": torch.from_numpy(array)})),
        ("raw.joblib", lambda array: pickle.dumps("wrapper") + array.tobytes()),
        ("centroids.npy", lambda array: saved(np.save, array)),
        ("pca.npz", lambda array: saved(np.savez, array)),
    ],
)
def test_a_file_of_other_weights_is_copied_only_if_it_is_the_same(name, encode):
    folders = [write_folder(OUT.parent / folder, state) for folder, state in zip("ab", STATES)]
    files = [encode(np.full((2, 2), value)) for value in (1.0, 3.0)]
    put_each([files[0]] * 2, "{}/" + name)
    assert_same(export(*folders), MEAN)
    put_each(files, "{}/" + name)
    assert_same(follow_advice(refusal(*folders, says=[name])), MEAN)
    assert (OUT / name).read_bytes() == files[1]


def test_files_of_settings_and_scores_may_differ():
    for n, (folder, state) in enumerate(zip("ab", STATES)):
        write_folder(OUT.parent / folder, state)
        put(f"{folder}/options.pkl", pickle.dumps({"lr": n / 10, "losses": np.arange(n + 2.0)}))
        put(f"{folder}/eval_predictions.npy", saved(np.save, np.full((2, 2), n / 2)))
        put(f"{folder}/order.npy", saved(np.save, np.arange(3) + n))
    assert_same(export("a", "b"), MEAN)


def test_numpy_arrays_in_a_checkpoint():
    contents, paths = with_extras(lambda n: {"probe": {"coef": np.full((2, 2), n / 2)}, "losses": np.full(3, n / 2)})
    message = refusal(*paths, says=["probe.coef"])
    assert "losses" not in message
    assert_same(follow_advice(message), contents[1] | {"model": MEAN})
    assert_same(export("--root", "model", *paths)["model"], MEAN)
    assert_same(follow_advice(refusal("--format", "safetensors", paths[0], says=["probe.coef"])), STATES[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_pickled_objects_in_a_distributed_checkpoint():
    for n, (folder, state) in enumerate(zip("ab", STATES)):
        dcp.save({"model": state | {"head": torch.nn.Linear(2, 2)}, "seen": n, "mixture": n / 2}, checkpoint_id=folder)
    words = advised_words(refusal("a", "b", says=['"head"']))
    assert words.count("--keep") == 1
    driver.run(*words)


def test_keep_takes_the_path_of_a_weight_file():
    for folder, state in zip("ab", STATES):
        write_folder(OUT.parent / folder, state)
        write_folder(OUT.parent / folder / "vae", state)
    assert_same(export("--keep", "vae/model.safetensors", "a", "b"), MEAN)
    assert_same(read(OUT / "vae/model.safetensors"), STATES[1])
    refusal("--keep", "*model*", "a", "b", says=["match nothing"])


def test_a_model_that_the_template_lacks_can_be_dropped():
    for folder, state in [("a", STATES[0]), ("b", STATES[1]), ("a/vae", STATES[0])]:
        write_folder(OUT.parent / folder, state)
    assert_same(follow_advice(refusal("a", "b", says=["vae/norm.bias", "--template"])), MEAN)


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.5)


def own_spectral_norm(layer):
    layer.register_buffer("u0", torch.nn.functional.normalize(torch.randn(1, 4)))
    return layer


@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.spectral_norm, parametrizations.spectral_norm, own_spectral_norm, pruned]
)
def test_unit_vectors_and_masks_are_never_averaged(wrap):
    models = [torch.nn.Sequential(*(wrap(torch.nn.Linear(4, 4)) for _ in range(5))) for _ in range(2)]
    states = [model.state_dict() for model in models]
    buffers = dict(models[1].named_buffers())
    message = refusal(*put_each(states), says=[next(iter(buffers))])
    assert advised_words(message).count("--keep") <= 2
    assert_same(follow_advice(message), average_states(states) | buffers)
    got = export("--weights", "1,1", "--no-normalize", *put_each([states[0] | buffers, states[1]]))
    assert_same(got, average_states(states, normalize=False) | buffers)


def test_weights_that_are_only_named_like_such_state_are_averaged():
    states = random_states(2, shapes={"pos_bias_u": (9,), "conv.weight_v": (3, 3), "soft_mask": (4,), "log_var": (9,)})
    assert_same(export("--weights=-1,2", *put_each(states)), average_states(states, [-1, 2]))


def test_statistics_whose_variance_would_be_negative_are_the_templates():
    def state(variances):
        made = {f"{n}.{name}": torch.rand(2) for n in range(2) for name in ("weight", "running_mean")}
        return made | {f"{n}.running_var": torch.tensor([1.0, variance]) for n, variance in enumerate(variances)}

    states = [state([4, 1]), state([1, 2])]
    kept = {name: states[1][name] for name in ("0.running_mean", "0.running_var")}
    assert_same(export("--weights=-1,2", *put_each(states)), average_states(states, [-1, 2]) | kept)


@pytest.mark.parametrize("option", ["--bare", "--format=safetensors"])
def test_a_flattened_module_has_the_keys_of_its_state_dict(option):
    models = [torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)) for _ in range(2)]
    for n, model in enumerate(models):
        model[0].last_input = {"x": torch.randn(3 + n)}
        model[0].register_buffer("running_mean", torch.ones(3), persistent=False)
    expected = average_states([model.state_dict() for model in models])
    assert_same(export(option, *put_each(models)), expected)
    assert_same(export(option, *put_each([models[0], models[1].state_dict()])), expected)


@pytest.mark.parametrize("option", ["--keep", "--drop"])
def test_a_pattern_that_matches_nothing_is_refused_with_a_name_that_exists(option):
    _, paths = with_extras(lambda n: {})
    refusal(option, "haed.*", *paths, says=["haed.*"])
    refusal(option, "model.norm", *paths, says=['such as "norm.bias"'])
