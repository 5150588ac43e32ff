"""Sources of many small tensors."""

import numpy as np
from safetensors.numpy import save_file


def sources(bench, count, tensors):
    names = [f"step-{n + 1}.safetensors" for n in range(count)]

    def write(folder):
        for seed, name in enumerate(names):
            values = np.random.default_rng(seed).normal(size=(tensors, 4, 4)).astype(np.float32)
            save_file({f"model.layers.{n // 10}.part{n % 10}.weight": values[n] for n in range(tensors)}, folder / name)

    folder = bench.dataset(f"many-{count}x{tensors}", write)
    return [folder / name for name in names]
