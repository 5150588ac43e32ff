"""Saves and loads with torch.distributed.checkpoint, in this process or in a job of several on loopback."""

import io
import multiprocessing
import os
import pickle
import warnings
from contextlib import contextmanager

import torch
import torch._dynamo  # Otherwise each forked rank imports it for itself.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as listed
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

JOB_SECONDS = 60


@contextmanager
def quietly():
    """Without a process group, every call warns that it assumes one process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def save(state, folder, *, compressed=False, **options):
    writer = dcp.FileSystemWriter(folder, sync_files=False, _extensions=[ZStandard()] if compressed else None)
    with quietly():
        dcp.save(state, storage_writer=writer, **options)
    return folder


def write_ranks(folder, value, ranks, tensors):
    """As FSDP saves it: each rank's file has one row of every tensor."""
    row, record = torch.Size([1, 4]), io.BytesIO()
    torch.save(torch.full(row, float(value)), record)
    length, values, places = record.tell(), {}, {}
    for n in range(tensors):
        name = f"layers.{n}.weight"
        chunks = [listed.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([*row])) for rank in range(ranks)]
        properties = listed.TensorProperties(torch.float32)
        values[name] = listed.TensorStorageMetadata(properties, torch.Size([ranks, row[1]]), chunks)
        for rank, chunk in enumerate(chunks):
            place = filesystem._StorageInfo(f"__{rank}_0.distcp", n * length, length)
            places[listed.MetadataIndex(name, chunk.offsets, rank)] = place
    folder.mkdir()
    for rank in range(ranks):
        (folder / f"__{rank}_0.distcp").write_bytes(record.getvalue() * tensors)
    (folder / ".metadata").write_bytes(pickle.dumps(listed.Metadata(values, None, places)))


def read_metadata(folder):
    return dcp.FileSystemReader(os.fspath(folder)).read_metadata()


def load(folder):
    """Everything that the checkpoint lists, nested as it was saved."""
    metadata = read_metadata(folder)
    flat = {
        name: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for name, item in metadata.state_dict_metadata.items()
    }
    with quietly():
        dcp.load(flat, checkpoint_id=os.fspath(folder))
    return unflatten_state_dict(flat, metadata.planner_data) if metadata.planner_data else flat


@contextmanager
def edited_metadata(folder):
    metadata = read_metadata(folder)
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def _run_rank(work, rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    work()
    dist.barrier()
    os._exit(0)


def run_job(work, size, store):
    """Calls work in each of size forked processes, which spares importing PyTorch again. store is a fresh path."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_run_rank, args=(work, rank, size, store)) for rank in range(size)]
    try:
        with quietly():
            for process in ranks:
                process.start()
        for process in ranks:
            process.join(JOB_SECONDS)
            assert process.exitcode == 0
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
