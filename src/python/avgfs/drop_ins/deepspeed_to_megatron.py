"""Shows a Megatron-DeepSpeed checkpoint in Megatron's layout, taking the arguments of deepspeed_to_megatron.py."""

from pathlib import Path

from .._scripts import start
from ._delivery import deliver_folder, drop_in_parser, one_step


def main() -> None:
    parser = drop_in_parser(__doc__)
    parser.add_argument("--input_folder", required=True, type=Path, metavar="DIR", help="a step, or a run's latest")
    parser.add_argument("--output_folder", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--target_tp", type=int, default=1, metavar="N", help="tensor-parallel degree (default: 1)")
    parser.add_argument("--target_pp", type=int, default=1, metavar="N", help="pipeline-parallel degree (default: 1)")
    parser.add_argument("--for_release", action="store_true", help="zero the counts of consumed samples")
    args = parser.parse_args()

    options = ["--layout=megatron", f"--tp={args.target_tp}", f"--pp={args.target_pp}"]
    if args.for_release:
        options.append("--release")
    deliver_folder([*options, *one_step(args.input_folder)], args.output_folder, args.export)


def command() -> None:
    start(main)
