from pathlib import Path


def check(names):
    assert Path("again/model.safetensors").read_bytes() == Path("best/model.safetensors").read_bytes()
    assert [result.standard_error > 0 for result in names["results"]] == [False, True, True]
