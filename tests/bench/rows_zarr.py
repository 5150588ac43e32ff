import math
import os

import numcodecs
import torch
import zarr

import dense
import oracle
from measure import GIB, MEMORY_BOUND, MIB, files_under, read_through

CODECS = {"raw": None, "blosc": numcodecs.Blosc("lz4", clevel=5, shuffle=numcodecs.Blosc.SHUFFLE)}


def create_group(path):
    return zarr.open_group(path, mode="w", zarr_format=2)


def write_array(group, name, values, chunks, codec=None):
    group.create_array(name, shape=values.shape, dtype=values.dtype, chunks=chunks, compressors=codec)[...] = values


def sources(bench, codec, chunk_mib):
    """Four float32 stores with square chunks."""
    side = math.isqrt(chunk_mib * MIB // 4)
    files = dense.sources(bench, torch.float32)

    def write(folder):
        for file in files:
            group = create_group(folder / file.stem)
            for name, tensor in dense.mapped(file).items():
                write_array(group, name, tensor.numpy(), (side, side), CODECS[codec])

    folder = bench.dataset(f"zarr-{codec}-{chunk_mib}M", write)
    return [folder / file.stem for file in files]


def load(path):
    return {name: array[...] for name, array in zarr.open_group(os.fspath(path), mode="r").arrays()}


def expected(stores):
    name = "layers.0.weight"
    return {name: oracle.average([zarr.open_array(store / name, mode="r")[...] for store in stores])}


def script(stores):
    """Reads each array, sums, writes and reloads. Like the view, its output is not compressed."""

    def job(turn):
        first, *others = (zarr.open_group(store, mode="r") for store in stores)
        output = create_group(turn.scratch / "averaged")
        for name, array in first.arrays():
            total = array[...]
            for other in others:
                total += other[name][...]
            total /= len(stores)
            write_array(output, name, total, array.chunks)
        return load(turn.scratch / "averaged")

    return job


def decoding_allowance(stores, chunk_mib):
    """One decoded chunk for each source and thread."""
    return len(stores) * len(os.sched_getaffinity(0)) * chunk_mib * MIB


def speed_against_script(bench, codec, chunk_mib):
    stores = sources(bench, codec, chunk_mib)
    jobs = {"avgfs": lambda turn: load(turn.mount(*stores)), "script": script(stores)}
    allowance = decoding_allowance(stores, chunk_mib) if CODECS[codec] else 0
    bench.audit(jobs["avgfs"], expected(stores), MEMORY_BOUND + allowance)
    times = bench.race(jobs, stores, runs=3)
    return times["script"] / times["avgfs"]


def row_raw_1(bench):
    """four float32 stores, raw chunks of 1 MiB"""
    bench.target("speed against the script", speed_against_script(bench, "raw", 1), "at least", 2.5)


def row_blosc_1(bench):
    """four float32 stores, blosc-lz4 chunks of 1 MiB"""
    bench.target("speed against the script", speed_against_script(bench, "blosc", 1), "at least", 2.5)


def row_raw_16(bench):
    """four float32 stores, raw chunks of 16 MiB"""
    bench.report("speed against the script", speed_against_script(bench, "raw", 16))


def row_blosc_16(bench):
    """four float32 stores, blosc-lz4 chunks of 16 MiB"""
    bench.report("speed against the script", speed_against_script(bench, "blosc", 16))


def row_small_cache(bench):
    """one sequential pass over blosc-lz4 chunks of 16 MiB, with a cache of 32 MiB"""
    stores = sources(bench, "blosc", 16)
    stored = sum(path.stat().st_size for path in files_under(stores))

    def job(turn):
        view = turn.mount("--cache", "32M", *stores)
        for path in sorted(files_under([view.path])):
            read_through(path)
        bench.target("reads of each compressed byte", view.stats()["source_bytes_read"] / stored, "at most", 1.1)
        return {"layers.0.weight": zarr.open_array(view / "layers.0.weight", mode="r")[...]}

    bench.audit(job, expected(stores), (32 + 64) * MIB + decoding_allowance(stores, 16))


def row_million_chunks(bench):
    """two stores of a million chunk files each"""
    rows = 1000 * bench.size // GIB

    def write(folder):
        for step in (1, 2):
            store = folder / f"step-{step}"
            zarr.create_array(store, shape=(rows, 1000), chunks=(1, 1), dtype="f4", compressors=None, zarr_format=2)
            for row in range(rows):
                (store / f"{row}.0").write_bytes(bytes([step] * 4))
                # Hard links fill the folder just as well, without a million inodes.
                for column in range(1, 1000):
                    os.link(f"{store}/{row}.0", f"{store}/{row}.{column}")

    stores = sorted(bench.dataset("zarr-million", write).iterdir())
    times = bench.race({"mounting": lambda turn: turn.mount(*stores)}, [])
    bench.target("time to mount", times["mounting"] * 1000, "under", 1000, "ms")
    with bench.turn() as turn:
        bench.report("daemon's anonymous memory", turn.mount(*stores).memory() / MIB, "MiB")
