"""Averages NeMo's Lightning checkpoints, taking the Hydra arguments of average_model_checkpoints.py."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from .._scripts import Refusal, say, start
from ._delivery import deliver_file, drop_in_parser, exactly

SETTINGS = "name=NAME +checkpoint_paths=[A,B] [+checkpoint_dir=DIR] [+save_ckpt_only=true] [+nemo_template=FILE]"
ASK_FOR_TEMPLATE = "Give a .nemo of this model as +nemo_template=FILE, or do without one: +save_ckpt_only=true"
OWN_KEYS = ("name", "checkpoint_paths", "checkpoint_dir", "save_ckpt_only", "nemo_template")
NOTHING = ("", "null", "~", "None")
ARTIFACT_KEY = re.compile(r".*tokenizer\.(dir|model)|.*(tokenizer_model|_file|_path)")
REFERENCE = re.compile(r"\$\{([^{}]*)\}")
PLAIN = re.compile(r"[\w.+-]*\w")
DATA_KEY = re.compile(r"model\.(\w+_ds|data|dataset)\..*")


def unquote(text: str) -> str:
    return text.strip().strip("'\"")


def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}")
    else:
        yield key, value


class Config:
    """A Hydra config in one file, with OmegaConf's references to other keys. Anything doubtful is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.values = yaml.safe_load(file) or {}
        except yaml.YAMLError as error:
            raise self.refusal(str(error)) from None
        if not isinstance(self.values, dict):
            raise self.refusal("it does not map keys to values")

    def refusal(self, reason: str) -> Refusal:
        return Refusal(f"{self.path}: {reason}")

    def override(self, settings: dict[str, str]) -> None:
        for key, text in settings.items():
            *parents, name = key.split(".")
            section = self.values
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[name] = yaml.safe_load(text) if PLAIN.fullmatch(text) else text

    def follow(self, reference: re.Match[str], place: list[str]) -> Any:
        """Each leading dot goes one level up from the place where the reference stands."""
        key = reference[1].strip()
        dots = len(key) - len(key.lstrip("."))
        target = (place[:-dots] if dots else []) + re.findall(r"[^.\[\]]+", key)
        value = self.values
        try:
            for depth, name in enumerate(target):
                value = self.resolve(value, target[:depth]) if isinstance(value, str) else value
                value = value[int(name) if isinstance(value, list) else name]
        except (LookupError, TypeError, ValueError):
            raise self.refusal(f"cannot resolve {reference[0]}") from None
        return self.resolve(value, target)

    def resolve(self, value: Any, place: list[str]) -> Any:
        if isinstance(value, dict):
            return {name: self.resolve(item, [*place, str(name)]) for name, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, [*place, str(index)]) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        if value == "???":
            raise self.refusal(f"{'.'.join(place)} has no value")
        if "\\${" in value or "${" in REFERENCE.sub("", value):
            raise self.refusal(f"cannot resolve {value}")
        if whole := REFERENCE.fullmatch(value):
            return self.follow(whole, place)
        return REFERENCE.sub(lambda reference: str(self.follow(reference, place)), value)

    def get(self, key: str) -> Any:
        try:
            return self.resolve(self.values.get(key), [key])
        except RecursionError:
            raise self.refusal(f"{key} refers to itself") from None

    def model_section(self) -> str:
        model = self.get("model")
        if "defaults" in self.values or not model or not isinstance(model, dict):
            raise self.refusal("it has no model section that is complete without other files")
        for key, value in leaves(model, "model"):
            is_named = isinstance(value, str) and value not in NOTHING and not DATA_KEY.fullmatch(key)
            # Labels are listed, and may be anything.
            if is_named and not re.search(r"\.\d+$", key) and (ARTIFACT_KEY.fullmatch(key) or os.path.isfile(value)):
                raise self.refusal(f"{key} names a file that the archive would need")
        return str(yaml.safe_dump(model, sort_keys=False, allow_unicode=True))


def read_config(folder: Path, name: str) -> Config:
    return Config(folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"))


def parse_settings(words: list[str]) -> dict[str, str]:
    """A word without "=" continues the one before it, as when a shell has split a spaced list."""
    settings: dict[str, str] = {}
    key = ""
    for word in words:
        found = re.fullmatch(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", word)
        is_list_open = key == "checkpoint_paths" and not word.startswith("+") and not settings[key].endswith("]")
        if found and not (is_list_open and word.rstrip(",]'\"").endswith(".ckpt")):
            key = found[1]
            settings[key] = found[2]
        elif key == "checkpoint_paths":
            settings[key] += "," + word
        else:
            raise ValueError(f"{word} is not KEY=VALUE")
    return {key: unquote(value) for key, value in settings.items()}


def merge_settings(given: dict[str, str], config: Config | None) -> dict[str, str]:
    """Hydra takes every setting from the file too, with the command line on top."""
    settings = {}
    if config:
        config.override(given)
        for key in OWN_KEYS:
            value = None if key in given else config.get(key)
            settings[key] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return {key: value for key, value in (settings | given).items() if value not in NOTHING}


def checkpoint_paths(settings: dict[str, str]) -> list[Path]:
    # Hydra needs "=" in a name escaped.
    names = map(unquote, settings.get("checkpoint_paths", "").strip("[]").replace("\\=", "=").split(","))
    names_apart = [part for name in names for part in re.split(r"(?<=\.ckpt)\s+", name) if part]
    return [Path(settings.get("checkpoint_dir", ""), name) for name in names_apart]


def find_assets(settings: dict[str, str], paths: list[Path], config: Config | None, section: Path) -> Path:
    if "nemo_template" in settings:
        return Path(settings["nemo_template"])
    beside = {
        file.resolve() for path in paths for file in path.parent.glob("[!.]*.nemo") if "-averaged." not in file.name
    }
    if len(beside) == 1:
        return beside.pop()
    if not config:
        raise Refusal(
            f"{len(beside)} .nemo files lie beside the checkpoints, and no config is named\n{ASK_FOR_TEMPLATE}"
        )
    try:
        for key in settings:
            if key.startswith("model."):
                raise config.refusal(f"cannot apply the override {key}")
        text = config.model_section()
    except Refusal as refusal:
        raise Refusal(f"{refusal}\n{ASK_FOR_TEMPLATE}") from None
    # It stays, because the recipe names it. An equal file is left alone, because a mount may be reading it.
    if not section.exists() or section.read_text(encoding="utf-8") != text:
        section.parent.mkdir(parents=True, exist_ok=True)
        section.unlink(missing_ok=True)
        section.write_text(text, encoding="utf-8")
    return section


def main() -> None:
    parser = drop_in_parser(__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help=SETTINGS)
    parser.add_argument("--config-path", "-cp", type=Path, default=".", metavar="DIR", help="holds the YAML file")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="its model section is the last resort")
    args = parser.parse_intermixed_args()
    try:
        settings = parse_settings(args.settings)
    except ValueError as error:
        parser.error(str(error))

    # The original needs a config even where the drop-in does not, so one that is absent matters only if it is used.
    try:
        config = read_config(args.config_path, args.config_name) if args.config_name else None
    except FileNotFoundError as error:
        say(f"warning: there is no {error.filename}")
        config = None
    settings = merge_settings(settings, config)
    name = settings.get("name")
    paths = checkpoint_paths(settings)
    if not name or not paths:
        parser.error(f"expected {SETTINGS}")

    if settings.get("save_ckpt_only", "").lower() in ("true", "1", "yes", "on"):
        options, output = ["--format=torch"], Path(f"{name}-averaged.ckpt")
    else:
        output = Path(f"{name}-averaged.nemo")
        assets = find_assets(settings, paths, config, output.with_name(f".{output.name}.yaml"))
        options = ["--format=nemo", f"--assets={assets}"]
    with exactly(paths) as recipe:
        deliver_file(["--ints=sum", "--bare", *options, recipe], output, args.export)


def command() -> None:
    start(main)
