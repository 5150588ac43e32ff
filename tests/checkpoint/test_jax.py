"""flax's msgpack files and Orbax's folders, written and restored by those libraries."""

import json
import os
import shutil

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import flax.serialization
import jax
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore
from flax import nnx
from flax.training import checkpoints
from flax.training.train_state import TrainState

import driver
from oracle import average

# JAX's threads are idle whenever a test starts the daemon.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning", "ignore:Sharding info not provided")

STEPS = (100, 200, 300)
ADAM = optax.adam(0.1)


def random_params(seed):
    rng = np.random.default_rng(seed)

    def normal(*shape, dtype=np.float32):
        return rng.normal(size=shape).astype(dtype)

    return {
        "Dense_0": {"kernel": normal(40, 30), "bias": normal(30, dtype=ml_dtypes.bfloat16)},
        # A variational autoencoder has a module of this name, and it is no moment of Adam.
        "mu": {"kernel": normal(2, 3, 5)},
        "a/b.c": normal(),
    }


def with_noise(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.array(rng.random(np.shape(leaf)) * 9, leaf.dtype), tree)


def train_state(step):
    params = random_params(step)
    return TrainState(step, None, params, ADAM, with_noise(ADAM.init(params), step))


@pytest.fixture(scope="module")
def states():
    return [train_state(step) for step in STEPS]


def mean(trees, **options):
    return jax.tree.map(lambda *leaves: average([np.asarray(leaf) for leaf in leaves], **options), *trees)


def expected_state(states, **options):
    return states[-1].replace(params=mean([state.params for state in states], **options))


def flat(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def assert_same_tree(actual, expected):
    actual, expected = flat(actual), flat(expected)
    assert actual.keys() == expected.keys()
    for name, leaf in expected.items():
        got, wanted = np.asarray(actual[name]), np.asarray(leaf)
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes()), name


def write_flax(path, tree):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(flax.serialization.to_bytes(tree))
    return path


def restore_flax(path):
    return flax.serialization.msgpack_restore(path.read_bytes())


@pytest.mark.parametrize("chunk_bytes", [2**30, 44])
@pytest.mark.parametrize("name", ["checkpoint_{}", "state-{}.msgpack"])
def test_a_flax_run_gives_the_bytes_that_flax_would_write(tmp_path, mount, monkeypatch, states, name, chunk_bytes):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    for state in states:
        write_flax(tmp_path / name.format(state.step), state)
    view = mount("--last=2", "--weights=1,3", tmp_path)
    assert view.steps() == [200, 300]
    data = (view / "averaged.msgpack").read_bytes()
    expected = expected_state(states[1:], weights=[1, 3])
    assert_same_tree(flax.serialization.from_bytes(states[0], data), expected)
    assert len(data) == len(flax.serialization.to_bytes(expected))


def test_a_flax_file_states_its_step_and_keeps_python_values(tmp_path, mount):
    trees = [
        {"step": np.array(n, np.int32), "lr": n / 7, "name": "é" * n, "z": 1j * n, "none": None, "gain": np.float32(n)}
        | {"layers": [np.full(2, n, np.float16), -n], "batch_stats": {"mean": np.full(3, n / 3)}, "empty": {}}
        for n in (40, 2)
    ]
    files = [tmp_path / "a.msgpack", tmp_path / "b.msgpack"]
    for file, tree in zip(files, trees):
        file.write_bytes(flax.serialization.msgpack_serialize(tree))
    view = mount(*files)
    assert view.steps() == [2, 40]
    got = restore_flax(view / "averaged.msgpack")
    means = {"gain": np.float32(21), "layers": [np.full(2, 21, np.float16), -40]}
    assert_same_tree(got, trees[0] | means | {"batch_stats": mean([tree["batch_stats"] for tree in trees[::-1]])})
    assert restore_flax(view / "@drop:layers.0/averaged.msgpack")["layers"] == [None, -40]
    assert type(got["gain"]) is np.float32 and got["empty"] == {} and got["none"] is None


OPTIMISERS = {
    "adam": ADAM,
    "momentum": optax.sgd(0.1, momentum=0.9),
    "rmsprop": optax.rmsprop(0.1),
    "adagrad": optax.adagrad(0.1),
    "adafactor": optax.adafactor(0.1),
    "accumulating": optax.MultiSteps(ADAM, 2),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1),
}
NESTINGS = {
    "tuple": lambda params, state: (params, state),
    "nested": lambda params, state: {"train": {"model": params, "opt_state": state}},
    "optimizer": lambda params, state: {"params": params, "optimizer": state},
    "unusual": lambda params, state: {"net": params, "updater": state},
}


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("optimiser", OPTIMISERS.values(), ids=OPTIMISERS)
def test_optimiser_state_is_never_averaged_whatever_it_is_called(tmp_path, optimiser, nest):
    params = [{"layers": [{"v": np.full(3, n, np.float32), "q": np.full(3, n, np.float32)}]} for n in (1, 2)]
    moments = [with_noise(optimiser.init(params[0]), n) for n in (1, 2)]
    files = [write_flax(tmp_path / f"{n}.msgpack", nest(params[n], moments[n])) for n in (0, 1)]
    driver.run("export", *files, tmp_path / "out.msgpack")
    expected = nest(mean(params), moments[1])
    assert_same_tree(flax.serialization.from_bytes(expected, (tmp_path / "out.msgpack").read_bytes()), expected)


def test_a_flax_model_folder_is_averaged_but_a_copy_beside_safetensors_is_hidden(tmp_path, mount, states):
    folders = [tmp_path / f"checkpoint-{state.step}" for state in states]
    for folder, state in zip(folders, states):
        write_flax(folder / "flax_model.msgpack", state.params)
        write_flax(folder / "opt_state.msgpack", state.opt_state)
        (folder / "config.json").write_text("{}")
    view = mount(tmp_path)
    assert sorted(os.listdir(view.path)) == ["config.json", "flax_model.msgpack"]
    assert_same_tree(restore_flax(view / "flax_model.msgpack"), expected_state(states).params)
    for folder in folders:
        safetensors.numpy.save_file({"w": np.ones(2)}, folder / "model.safetensors")
    assert sorted(os.listdir(mount(tmp_path).path)) == ["config.json", "model.safetensors"]


def test_flax_drops_adds_and_converts(tmp_path, mount, refused):
    old = write_flax(tmp_path / "1.msgpack", {"a": {"w": np.ones(2), "old": np.ones(1)}, "b": {"w": np.ones(2)}})
    new = write_flax(tmp_path / "2.msgpack", {"a": {"w": np.zeros(2)}, "b": {"w": np.ones(2)}})
    view = mount("--missing=present", "--drop=b.*", "--dtype=float16", old, new)
    expected = {"a": {"w": np.full(2, 0.5, np.float16), "old": np.ones(1, np.float16)}}
    got = restore_flax(view / "averaged.msgpack")
    assert_same_tree(got, expected)
    assert list(got) == ["a"]
    assert_same_tree(restore_flax(view / "@root:a@bare/averaged.msgpack"), expected["a"])
    safetensors.numpy.save_file({"a": np.ones(1), "a.b": np.ones(1)}, clash := tmp_path / "clash.safetensors")
    refused("--format=flax", clash, says="both an array and a dict")


@pytest.mark.parametrize("damage", ["short", "long", "shape"])
def test_a_damaged_flax_file_is_refused_by_name(tmp_path, refused, states, damage):
    good, bad = (write_flax(tmp_path / f"{state.step}.msgpack", state) for state in states[:2])
    data = bad.read_bytes()
    bad.write_bytes(
        {"short": data[:-3], "long": data + b"\0", "shape": data.replace(b"\x92\x28\x1e", b"\x92\x29\x1e", 1)}[damage]
    )
    refused(good, bad, says=[bad, {"short": "cut short", "long": "trailing", "shape": "its shape needs"}[damage]])


def sharded(state):
    """Its kernel lies on two devices, and so in two chunks."""
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    params = jax.tree.map(jax.numpy.asarray, state.params)
    params["Dense_0"]["kernel"] = jax.device_put(params["Dense_0"]["kernel"], jax.NamedSharding(mesh, jax.P("x")))
    return state.replace(params=params)


@pytest.fixture(scope="module")
def run(tmp_path_factory, states):
    folder = tmp_path_factory.mktemp("orbax")
    with ocp.CheckpointManager(folder) as manager:
        for state in states:
            manager.save(state.step, args=ocp.args.StandardSave(sharded(state)))
    shutil.copytree(folder / "100", folder / "400.orbax-checkpoint-tmp")
    return folder


def test_an_orbax_run_restores_in_each_way(run, mount, tmp_path, states):
    view = mount(run, at=tmp_path / "1000")
    assert view.steps() == list(STEPS)
    expected = expected_state(states)
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(read_only=True)) as manager:
        assert_same_tree(manager.restore(1000, args=ocp.args.StandardRestore(sharded(states[0]))), expected)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_tree(checkpointer.restore(view / "default"), expected)
        assert_same_tree(checkpointer.restore(view / "@last:2/default"), expected_state(states[1:]))
    metadata = json.loads((run / "300/default/_METADATA").read_text())
    assert json.loads((view / "default/_METADATA").read_text()) == metadata | {"use_ocdbt": False}


def test_orbax_converts_without_its_optimiser_and_pairs_with_flax(run, tmp_path, mount, states):
    file = write_flax(tmp_path / "400.msgpack", newest := train_state(400))
    driver.run("export", "--dtype=float32", run / "200", run / "300/default", file, out := tmp_path / "out.safetensors")
    expected = {"params": mean([state.params for state in [*states[1:], newest]], dtype=np.float32)}
    assert_same_tree(safetensors.numpy.load_file(out), expected)
    assert os.listdir(mount("--format=safetensors", run).path) == ["model.safetensors"]


def test_a_dropped_orbax_leaf_becomes_none_and_an_export_is_a_source(run, tmp_path, states):
    driver.run("export", "--train-state=hide", "--drop=params.mu.*", run, tmp_path / "slim")
    driver.run("export", tmp_path / "slim", tmp_path / "again")
    params = expected_state(states).params
    del params["mu"]
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_tree(checkpointer.restore(tmp_path / "again/default"), {"params": params})


@pytest.mark.parametrize(
    "options", [{"use_zarr3": True}, {"use_ocdbt": False}, {"use_ocdbt": False, "use_zarr3": True}]
)
def test_other_orbax_stores(tmp_path, mount, options):
    trees = [{"params": random_params(n), "name": f"run {n}", "lr": n / 3, "none": None} for n in (1, 2)]
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        for n, tree in enumerate(trees):
            checkpointer.save(tmp_path / f"step_{n}", tree)
        restored = checkpointer.restore(mount(tmp_path).path)
    assert_same_tree(restored, trees[1] | {"params": mean([tree["params"] for tree in trees])})


def test_several_orbax_items(tmp_path, mount, states):
    with ocp.CheckpointManager(tmp_path) as manager:
        for state in states:
            items = {"params": ocp.args.StandardSave(state.params), "opt_state": ocp.args.StandardSave(state.opt_state)}
            items |= {"notes": ocp.args.JsonSave({"at": state.step})}
            items |= {"key": ocp.args.JaxRandomKeySave(jax.random.PRNGKey(state.step))}
            manager.save(state.step, args=ocp.args.Composite(**items))
    view, expected = mount(tmp_path), expected_state(states)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_tree(checkpointer.restore(view / "params"), expected.params)
        assert_same_tree(checkpointer.restore(view / "opt_state"), expected.opt_state)
    assert json.loads((view / "notes/metadata").read_text()) == {"at": 300}
    converted = view / "@format:safetensors@dtype:float32/model.safetensors"
    assert safetensors.numpy.load_file(converted).keys() == flat({"params": expected.params}).keys()


def test_flax_and_nnx_saving_through_orbax(tmp_path, mount, states):
    for state in states:
        checkpoints.save_checkpoint(tmp_path / "linen", state, state.step, keep=3)
    assert_same_tree(checkpoints.restore_checkpoint(mount(tmp_path / "linen").path, states[0]), expected_state(states))

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    both = {"model": nnx.state(model), "optimizer": nnx.state(nnx.Optimizer(model, ADAM, wrt=nnx.Param))}
    trees = [with_noise(both, n) for n in (1, 2)]
    with ocp.StandardCheckpointer() as checkpointer:
        for n, tree in enumerate(trees):
            checkpointer.save(tmp_path / f"nnx/{n}", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(mount(tmp_path / "nnx").path, trees[0])
    assert_same_tree(restored, trees[1] | {"model": mean([tree["model"] for tree in trees])})


def database(folder, **config):
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/", "config": config}).result()


def rewrite_database(source, target, without=None, **config):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("manifest.ocdbt", "d", "ocdbt.process_*"))
    old, new = database(source), database(target, **config)
    for key in old.list().result():
        if key != without:
            new[key] = old[key]
    return target


@pytest.mark.parametrize(
    "config", [{"max_decoded_node_bytes": 200}, {"compression": None, "max_inline_value_bytes": 0}]
)
def test_a_deep_database_of_many_versions(run, tmp_path, mount, states, config):
    deep = rewrite_database(run / "300/default", tmp_path / "deep", **config)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_tree(checkpointer.restore(mount(run / "200", deep).path), expected_state(states[1:]))


def test_a_damaged_orbax_checkpoint_is_refused_by_name(run, tmp_path, refused):
    def copy(name):
        return shutil.copytree(run / "300/default", tmp_path / name)

    (node,) = (copy("flipped") / "d").iterdir()
    node.write_bytes(node.read_bytes()[:-9] + bytes(9))
    refused(tmp_path / "flipped", says=[node, "checksum"])
    values = max((copy("short") / "ocdbt.process_0/d").iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(values, 100)
    refused(tmp_path / "short", says=[values, "cut short"])
    for name in ("manifest.ocdbt", "_METADATA"):
        (copy(f"no{name}") / name).unlink()
        refused(tmp_path / f"no{name}", says=name)
    lacking = rewrite_database(run / "300/default", tmp_path / "array", without=b"params.mu.kernel/.zarray")
    refused(lacking, says=["params.mu.kernel", "missing"])
    lacking = rewrite_database(run / "300/default", tmp_path / "chunk", without=b"params.Dense_0.kernel/1.0")
    assert "1.0: it is missing" in driver.run("export", lacking, tmp_path / "out.safetensors", status=1).stderr


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_schedule_free_state_is_hidden_since_evaluation_would_mix_it_in(tmp_path, nest):
    params = [{"w": np.full(3, n, np.float32)} for n in (1, 2)]
    state = optax.contrib.schedule_free_adamw(0.1).init(params[0])
    files = [write_flax(tmp_path / f"{n}.msgpack", nest(params[n], with_noise(state, n))) for n in (0, 1)]
    driver.run("export", *files, tmp_path / "out.msgpack")
    assert_same_tree(restore_flax(tmp_path / "out.msgpack"), nest(mean(params), None))


@pytest.mark.parametrize("name", ["momentum", "adagrad", "accumulating"])
def test_float32_moments_of_bfloat16_weights_are_no_master_weights(tmp_path, name):
    params = [{"w": np.full(3, n, ml_dtypes.bfloat16)} for n in (1, 2)]
    state = OPTIMISERS[name].init({"w": np.zeros(3, np.float32)})
    files = [write_flax(tmp_path / f"{n}.msgpack", {"params": params[n], "opt_state": state}) for n in (0, 1)]
    driver.run("export", *files, tmp_path / "out.msgpack")
    assert_same_tree(restore_flax(tmp_path / "out.msgpack"), {"params": mean(params), "opt_state": state})


ODD_TREES = {
    "flax.optim": lambda w, s: {
        "optimizer": {"target": w, "state": {"param_states": s}},
        "model_state": {"batch_stats": w},
    },
    "vit": lambda w, s: {"opt": {"target": {"params": w}, "state": {"param_states": s}}},
    "old nnx": lambda w, s: {"optimizer": {"model": w, "opt_state": s}, "ema": w},
    "modules": lambda w, s: {"scaler": w, "scheduler_net": w, "heads": {"0": {"v": w}, "1": {"mu": w}}, "opt": s},
    "two optimisers": lambda w, s: {"actor": w, "critic_opt_state": {"ema": s}, "optimizer": {"params": s}},
}


@pytest.mark.parametrize("tree", ODD_TREES.values(), ids=ODD_TREES)
def test_weights_are_averaged_even_under_the_names_of_training_state(tmp_path, mount, tree):
    def layer(value):
        return {"Dense_0": {"kernel": np.full((2, 2), value, np.float32)}}

    view = mount(*(write_flax(tmp_path / f"checkpoint_{n}", tree(layer(n), layer(10 * n))) for n in (1, 3)))
    assert_same_tree(restore_flax(view / "averaged.msgpack"), tree(layer(2), layer(30)))
    weights = {name: leaf for name, leaf in flat(tree(layer(2), layer(0))).items() if leaf.any()}
    assert_same_tree(safetensors.numpy.load_file(view / "@format:safetensors/averaged.safetensors"), weights)


@pytest.fixture(scope="module")
def scored_run(tmp_path_factory):
    """Its files state no step, and a shell puts the oldest last."""
    folder = tmp_path_factory.mktemp("scored")
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step, loss in ((50, 0.2), (100, 0.1), (150, 0.9)):
            metrics = {"loss": loss, "test": {"gain": step % 100}}
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step / 2)}), metrics=metrics)
    return folder


@pytest.mark.parametrize("pattern", ["*", "*/default"])
def test_orbax_steps_and_metrics_choose_among_what_a_shell_names(scored_run, mount, pattern):
    view = mount("--format=safetensors", *sorted(scored_run.glob(pattern)))
    assert view.steps() == [50, 100, 150]
    for path, value in {"@last:2": 62.5, "@best:2@metric:loss:min": 37.5, "@best:2@metric:test.gain:max": 50}.items():
        assert safetensors.numpy.load_file(view / path / "model.safetensors")["w"][0] == value


def test_the_best_of_an_orbax_run(scored_run, mount, refused):
    assert mount("--best=1", "--metric=loss:min", scored_run).steps() == [100]
    refused("--best=1", "--metric=test:min", scored_run, says="Orbax's metrics")
