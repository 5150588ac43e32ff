"""Usage: build/test-env/bin/python tests/worked_merge.py FOLDER

Prints the table of docs/merges.md: fine-tunes distilgpt2 on two kinds of text, and scores merges through a mount.
It downloads the model, reads Debian's /usr/share/common-licenses, and takes a few minutes on a CPU.
"""

import math
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent / "support"))
from driver import Mount

BASE = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, SCORED_ROWS = 20, 2, 128, 8
# For each fine-tune: a folder, the files that it trains on, and those that it is scored on.
TEXTS = {
    "python": (Path(sysconfig.get_path("stdlib")), "argparse.py tarfile.py smtplib.py", "ftplib.py configparser.py"),
    "legal": (Path("/usr/share/common-licenses"), "GPL-3 GFDL-1.3 MPL-1.1", "Apache-2.0 Artistic"),
}
RECIPE = """\
merge_method: ties
base_model: distilgpt2
models:
  - model: python
  - model: legal
parameters:
  weight: 1
  density: 0.5
"""
VIEWS = ["", "@density:0.2", "@method:linear", "@method:slerp", "@method:task-arithmetic", "@method:dare-ties"]


def rows_of(tokenizer, folder, names):
    """Indentation is left out, or predicting spaces would be most of the score."""
    lines = (line.strip() for name in names.split() for line in (folder / name).read_text().splitlines())
    tokens = torch.tensor(tokenizer("\n".join(filter(None, lines)), verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def save(folder, tokenizer, batches=()):
    if folder.exists():
        return
    model = AutoModelForCausalLM.from_pretrained(BASE)
    model.get_input_embeddings().requires_grad_(False)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def print_scores(label, path, held_out):
    model = AutoModelForCausalLM.from_pretrained(str(path))
    scores = (f"{math.exp(model(rows, labels=rows).loss):.1f}" for rows in held_out)
    print(f"| `{label}` | {' | '.join(scores)} |", flush=True)


def main(work):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    save(work / "distilgpt2", tokenizer)
    for name, (folder, files, _) in TEXTS.items():
        save(work / name, tokenizer, rows_of(tokenizer, folder, files).split(BATCH)[:STEPS])
    held_out = [rows_of(tokenizer, folder, files)[:SCORED_ROWS] for folder, _, files in TEXTS.values()]
    for name in ("distilgpt2", *TEXTS):
        print_scores(name, work / name, held_out)
    (work / "merge.yml").write_text(RECIPE)
    with Mount("merge.yml", at=work / "mnt", cwd=work, lifetime=3600) as mount:
        for view in VIEWS:
            print_scores(f"mnt/{view}", mount / view, held_out)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
