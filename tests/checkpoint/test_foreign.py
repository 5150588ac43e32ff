"""Keras, TensorFlow, ONNX and other files are refused by name. Only their names and signatures are looked at."""

import io
import pickle
import struct
import zipfile

import pytest

HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(100)
INDEX = bytes(100) + struct.pack("<Q", 0xDB4775248B80FB57)
PROTOBUF = b"\x08\x08\x12\x07pytorch\x00"


def keras_zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", HDF5)
    return file.getvalue()


def tensorflow(*prefixes):
    endings = {".index": INDEX, ".data-00000-of-00001": bytes(64)}
    return {prefix + ending: data for prefix in prefixes for ending, data in endings.items()} | {"checkpoint": b"m: 1"}


@pytest.mark.parametrize(
    ("name", "files", "sources"),
    [
        ("Keras", {"m.keras": keras_zip(), "m.zip": keras_zip()}, ["m.keras", "m.zip", "."]),
        ("Keras", {"m.weights.h5": HDF5, "m.ckpt": HDF5}, ["m.weights.h5", "m.ckpt"]),
        ("Keras", {"epoch_1.keras": keras_zip(), "epoch_2.keras": keras_zip()}, [".", "*.keras"]),
        ("Keras", {"tf_model.h5": HDF5, "config.json": b"{}"}, ["."]),
        ("TensorFlow", tensorflow("m.ckpt"), ["m.ckpt", "m.ckpt.index", "m.ckpt.data-00000-of-00001", "."]),
        ("TensorFlow", tensorflow("ckpt-1", "ckpt-2"), ["ckpt-2", ".", "*.index"]),
        ("TensorFlow", {"saved_model.pb": PROTOBUF}, ["."]),
        ("Equinox", {"model_1.eqx": PROTOBUF, "model_2.eqx": PROTOBUF}, [".", "model_1.eqx"]),
        ("a pickle", {"params_1.pkl": pickle.dumps({"w": [1.0]})}, ["params_1.pkl"]),
        ("ONNX", {"model.onnx": PROTOBUF, "OTHER.ONNX": PROTOBUF}, ["model.onnx", "OTHER.ONNX", "."]),
    ],
)
def test_the_refusal_names_the_format_and_the_way_out(tmp_path, refused, name, files, sources):
    for path, data in files.items():
        (tmp_path / path).write_bytes(data)
    for source in sources:
        refused(tmp_path / source, says=[name, "that it came from" if name == "ONNX" else "safetensors or npz"])
