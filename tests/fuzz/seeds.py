"""Usage: seeds.py FOLDER. Writes the seeds of each fuzz target to FOLDER/TARGET, with the real libraries."""

import argparse
import collections
import io
import json
import pickle
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import flax.serialization
import numcodecs
import numpy as np
import orbax.checkpoint as ocp
import safetensors.torch
import tensorstore
import torch
import yaml

import dcp_checkpoints
import fsdp_ranks
import gguf_files
import mergekit_recipes
import parallel_runs
import zarr_stores as stores
from checkpoints import random_state, write_file, write_folder, write_json
from compare import read_tree

SHAPES = {"a.weight": (3, 4), "b": (2,)}


def bundle(folder):
    """A folder as one input; see fuzz_split_folder."""
    return b"".join(b"\n=FILE=%s\n%s" % (name.encode(), data) for name, data in read_tree(folder).items())


def odd_tensors():
    base = torch.arange(24.0).reshape(2, 3, 4)
    return {"base": base, "tied": base, "turned": base.permute(2, 0, 1)[1:], "wide": torch.ones(1).expand(3, 2)}


def safetensors_seeds(scratch):
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        yield safetensors.torch.save(random_state(0, dtype, SHAPES), {"format": "pt"})
    yield safetensors.torch.save({"n": torch.tensor(3), "é/\n": torch.ones(2, dtype=torch.bool), "0": torch.ones(0, 2)})


def gguf_seeds(scratch):
    keys = gguf_files.KEYS | {"nested": [[1.5], [2.5]], "flag": True, "split.no": 0, "split.count": 1}
    plain = {"a.weight": np.ones((2, 32), np.float16), "b": np.ones(2, np.float32), "n": np.ones(1, np.int32)}
    yield gguf_files.write(next(scratch), plain, keys, alignment=8).read_bytes()
    for name in ("Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL"):
        yield gguf_files.write(next(scratch), {"a.weight": gguf_files.random_blocks(0, name, 2, 256)}, {}).read_bytes()


def torch_seeds(scratch):
    training = {"state_dict": torch.nn.BatchNorm1d(2).state_dict(), "optimizer": {0: [torch.ones(2)]}, "global_step": 5}
    unusual = {"sparse": torch.eye(2).to_sparse(), "conjugate": torch.ones(2, dtype=torch.complex64).conj()}
    unusual |= {"short": torch.ones(2, dtype=torch.uint16), "array": np.ones(2)}
    for value in (torch.ones(2).half(), odd_tensors(), training, unusual, torch.nn.Linear(2, 2)):
        for is_zip in (True, False):
            torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
            yield file.getvalue()


def pytree():
    moments = ({"count": np.array(1), "mu": {"w": np.ones(2)}}, {})
    return {"step": 3, "params": {"w": np.ones((2, 3), np.float16)}, "opt_state": moments, "name": "é", "none": None}


def flax_seeds(scratch):
    yield flax.serialization.to_bytes(pytree())
    yield flax.serialization.msgpack_serialize({"list": [np.float32(1), -2, 1j, np.array(["a"])]})
    flax.serialization.MAX_CHUNK_SIZE = 4
    yield flax.serialization.to_bytes(pytree())


def orbax_seeds(scratch):
    for options in ({"use_ocdbt": False}, {"use_zarr3": True}, {}):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
            checkpointer.save(folder := next(scratch), pytree())
        yield bundle(folder)
    # A deep tree whose tables lie open to mutation.
    deep, config = next(scratch), {"compression": None, "max_decoded_node_bytes": 200, "max_inline_value_bytes": 20}
    old = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()
    new = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{deep}/", "config": config}).result()
    with tensorstore.Transaction(atomic=True) as transaction:
        for key in old.list().result():
            new.with_transaction(transaction)[key] = old[key]
    (deep / "_METADATA").write_bytes((folder / "_METADATA").read_bytes())
    yield bundle(deep)


def pickle_seeds(scratch):
    cycle = []
    cycle.append((cycle, {1: cycle}))
    plain = [None, True, -1, 70000, 2**70, 0.5, "é\n", b"\xff", bytearray(b"x"), {1}, frozenset({2}), (), (1, 2, 3, 4)]
    objects = [argparse.Namespace(a=1), collections.OrderedDict(b=2), collections.deque([3]), np.float32(1), len]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        yield from (pickle.dumps(value, protocol) for value in (cycle, plain, objects))


def zip_seeds(scratch):
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        for is_zip64 in (False, True):
            with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
                archive.comment = b"comment"
                for name in ("a", "b/c"):
                    with archive.open(name, "w", force_zip64=is_zip64) as member:
                        member.write(b"data" * 9)
            yield file.getvalue()
    torch.save(torch.ones(2), file := io.BytesIO())
    yield file.getvalue()


def tar_seeds(scratch):
    for dialect in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=dialect) as archive:
            for name, kind in (("./a", tarfile.REGTYPE), ("é/" * 40 + "b", tarfile.REGTYPE), ("c", tarfile.SYMTYPE)):
                member = tarfile.TarInfo(name)
                member.type, member.size = kind, 4 * (kind == tarfile.REGTYPE)
                member.pax_headers = {"size": str(member.size)}
                archive.addfile(member, io.BytesIO(b"data"))
            length = file.tell() + 2 * tarfile.BLOCKSIZE
        yield file.getvalue()[:length]


def zarr_seeds(scratch):
    array, little = stores.random_array(0, (5, 4)), stores.LITTLE
    inner = stores.sharding((1, 2), [little], index=[little])
    for codecs in (
        [stores.transpose((1, 0)), stores.BIG, stores.CRC32C],
        *([little, codec] for codec in (stores.GZIP, stores.ZSTD, stores.BLOSC)),
        [stores.sharding((2, 2), [little, stores.ZSTD])],
        [stores.sharding((2, 2), [inner], "start", [stores.BIG])],
        [inner],
    ):
        yield bundle(stores.write_v3(next(scratch), array, (4, 4), codecs))
    yield bundle(stores.write_v2(next(scratch), array, (4, 4), order="F", fill_value="NaN", dimension_separator="/"))
    for compressor in ("zlib", "blosc", "zstd"):
        yield bundle(stores.write_v2(next(scratch), array.astype(">i2"), (4, 4), compressor={"id": compressor}))
    for version in (2, 3):
        yield bundle(stores.write_group(next(scratch), {"a/b": array}, version, attributes={"step": 1}))
    checksums = [numcodecs.Adler32(), numcodecs.Fletcher32()]
    for compressor in (numcodecs.BZ2(), numcodecs.LZMA(preset=0)):
        yield bundle(stores.write_group(next(scratch), {"a": array}, 2, 5, filters=checksums, compressors=compressor))
    yield bundle(stores.write_megatron(next(scratch), {"model.weight": array[:4]}, 1))


def dcp_seeds(scratch):
    for compressed in (False, True):
        for state in ({"w": torch.ones(2, 3).t()}, {"model": {"b": torch.ones(2).bfloat16()}, "step": 5}):
            yield bundle(dcp_checkpoints.save(state, next(scratch), compressed=compressed))


def deepspeed_seeds(scratch):
    for stage in (2, 3):
        groups = [random_state(0, shapes=SHAPES)]
        yield bundle(parallel_runs.save_zero(next(scratch), groups, stage=stage, frozen={"f": torch.ones(3)}))
    model = parallel_runs.random_model(hidden=4, layers=1, vocabulary=2)
    yield bundle(parallel_runs.save_pipeline(next(scratch), model, tp=1, state={"torch_rng_state": ...}))


def fsdp_seeds(scratch):
    for shard in (fsdp_ranks.as_dtensor, fsdp_ranks.as_sharded_tensor, lambda tensor, world: tensor):
        folder = next(scratch)
        fsdp_ranks.save_ranks(folder / "actor", random_state(0, shapes=SHAPES), 2, shard)
        (folder / "actor/huggingface").mkdir()
        (folder / "actor/huggingface/config.json").write_text("{}")
        yield bundle(folder)


def numpy_seeds(scratch):
    arrays = {"a/w": np.ones((2, 3), ">f4", order="F"), "step": np.array(5), "opt/m": np.ones(2, "c8")}
    arrays |= {"text": np.array(["é"]), "record": np.zeros(1, [("a", "f2")]), "short": np.zeros(2, "V2")}
    for array in arrays.values():
        np.save(file := io.BytesIO(), array)
        yield file.getvalue()
    for save in (np.savez, np.savez_compressed):
        for names in (list(arrays), ["a/w", "step"]):
            save(file := io.BytesIO(), **{name: arrays[name] for name in names})
            yield file.getvalue()


def decode_seeds(scratch):
    """Adapters by their names alone, since PEFT takes long to import; the tests check those against it."""
    facts = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [32, 4]}
    nf4 = {"q.weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(facts).encode())).byte()}
    nf4 |= {
        "q.weight": torch.ones(64, 1).byte(),
        "q.weight.absmax": torch.ones(2),
        "q.weight.quant_map": torch.ones(16),
    }
    bases = [
        ({"q.weight": torch.ones(32, 4)}, None),
        ({"q.weight": torch.ones(32, 4).to(torch.float8_e4m3fn), "q.weight_scale_inv": torch.ones(4, 2)}, "fp8"),
        ({"q.weight_blocks": torch.ones(4, 1, 16).byte(), "q.weight_scales": torch.ones(4, 1).byte()}, "mxfp4"),
        (nf4, "bitsandbytes"),
    ]
    for number, (state, method) in enumerate(bases):
        folder, settings = next(scratch), {"quant_method": method, "weight_block_size": [8, 2]}
        write_folder(folder / "base", state | {"q.bias": torch.ones(32)}, {"quantization_config": settings})
        for rank, name in enumerate("ab", 1):
            down, up, bias = torch.randn(rank, 4), torch.randn(32, rank), torch.randn(32)
            if number % 2:
                parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0), "diff_b": bias}
                write_file(folder / name / "lora.safetensors", {f"lora_unet_q.{k}": v for k, v in parts.items()})
                continue
            parts = {"lora_A.weight": down, "lora_B.weight": up, "base_layer.bias": bias}
            parts = {f"base_model.model.q.{key}": tensor for key, tensor in parts.items()}
            write_file(folder / name / "adapter_model.safetensors", parts)
            config = {"peft_type": "LORA", "r": 8, "rank_pattern": {"^q": rank}, "alpha_pattern": {"q": 2}}
            write_json(folder / name / "adapter_config.json", config)
        yield bundle(folder)


def yaml_seeds(scratch):
    shared = {"rate": 1e-3, "on": True, "none": None, "text": "é\n'", "tuple": (1, 0x10)}
    for is_flow in (True, False):
        yield yaml.dump({"a": shared, "b": [shared, [shared]]}, default_flow_style=is_flow).encode()
    yield b"\xef\xbb\xbf---\r\na: &a {x: 1_0}\r\nb:\r\n  <<: [*a, *a]\r\n  t: !!str 010\r\n  u: |\r\n    -.inf\r\n"


def mergekit_seeds(scratch):
    config = {"num_hidden_layers": 4, "layer_types": ["a", "b", "a", None], "moe_layer_freq": 1, "mlp_only_layers": []}
    more = "dtype: float16\ntokenizer_source: {model: {path: math, revision: null}}\n"
    for name in ("TIES", "SLERP", "STACK", "SLICED_SUMS"):
        text = getattr(mergekit_recipes, name)
        yield f"{text}=CONFIG={json.dumps(config)}".encode()
        yield f"{yaml.dump(yaml.safe_load(text + more), default_flow_style=True)}".encode("utf-16")
    yield f"{mergekit_recipes.STACK}=CONFIG={json.dumps({'text_config': config})}".encode()


def recipe_seeds(scratch):
    sources = [{"path": f"/run/{n}", "step": n, "weight": n - 0.5, "fingerprint": "24@1.5"} for n in range(2)]
    options = {"keep": ["a.*"], "dtype": "bf16", "bare": True, "shard-size": "1K", "template": 0}
    yield json.dumps({"avgfs": 1, "sources": sources, "divisor": 2.5, "options": options}).encode()
    options = {"weights": [1, 2e-3], "steps": [0, 1], "format": "zarr3", "name": "é"}
    yield json.dumps({"sources": [{"path": "run"}], "options": options}).encode()


def path_seeds(scratch):
    yield from b"""
        @last:2@weights:ema:0.9 @steps:0_1@weights:1.5_-2e-1@no-normalize @pick:1@template:0@name:a%20b
        @min-step:0@max-step:9@every:1@weights:wsm:sqrt @best:1@metric:loss:min @ints:sum@missing:present@weights:ramp
        @keep:a.*@drop:count@root:a@bare@train-state:hide @format:torch@dtype:fp16@shard-size:1K @format:nemo
        @format:zarr2 @layout:megatron@tp:2@pp:2@release @shard-size:layer @slice:0:1_-@tokenizer:1
    """.split()


def main(folder):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (Path(temporary, str(number)) for number in range(1000))
        for name, make in globals().items():
            if name.endswith("_seeds"):
                target = folder / name.removesuffix("_seeds")
                target.mkdir(parents=True, exist_ok=True)
                for number, seed in enumerate(make(scratch)):
                    (target / str(number)).write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
