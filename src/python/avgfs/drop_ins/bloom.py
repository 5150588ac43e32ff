"""Shows a Megatron-DeepSpeed checkpoint as a Hugging Face BLOOM model, taking the arguments of its converter."""

import json
from pathlib import Path

from .._scripts import Refusal, start
from ._delivery import deliver_folder, drop_in_parser, one_step


def check_config(path: Path) -> None:
    """avgfs would pass any other file through as an asset, and derive a config."""
    try:
        if not path.is_dir() and not isinstance(json.loads(path.read_bytes()), dict):
            raise ValueError("it is no JSON object")
    except ValueError as error:
        raise Refusal(f"{path} is not a config: {error}") from None


def main() -> None:
    parser = drop_in_parser(__doc__)
    parser.add_argument("--bloom_checkpoint_path", required=True, type=Path, metavar="DIR", help="a step, or a run")
    parser.add_argument("--pytorch_dump_folder_path", required=True, type=Path, metavar="DIR", help="new or empty")
    parser.add_argument("--bloom_config_file", metavar="FILE", help="default: derived from the checkpoint")
    parser.add_argument("--shard_model", action="store_true", help="one file for each layer")
    parser.add_argument("--pretraining_tp", type=int, metavar="N", help="checked against the checkpoint")
    args = parser.parse_args()

    options = ["--layout=bloom", "--format=torch"]
    if args.bloom_config_file:
        check_config(Path(args.bloom_config_file))
        options.append(f"--assets={args.bloom_config_file}")
    if args.shard_model:
        options.append("--shard-size=layer")
    if args.pretraining_tp is not None:
        options.append(f"--tp={args.pretraining_tp}")
    deliver_folder([*options, *one_step(args.bloom_checkpoint_path)], args.pytorch_dump_folder_path, args.export)


def command() -> None:
    start(main)
