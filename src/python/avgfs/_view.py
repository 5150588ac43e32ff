"""An average of checkpoints, as an object."""

from __future__ import annotations

import contextlib
import glob
import json
import numbers
import os
import subprocess
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from . import _arrays, _loading, _native
from ._errors import Refused, UsageError, respell
from ._native import Box, Handle, Tensor
from ._slices import Slice

LISTED_SOURCES = 8


def _spell_value(name: str, value: object) -> str:
    # A tensor or array of one element, such as an item of torch.linspace.
    value = value.item() if hasattr(value, "item") and not isinstance(value, type) else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real):
        return str(value)
    if name == "dtype":
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    raise UsageError(f"the option {name} cannot be {value!r}")


def _assignments(options: Mapping[str, object]) -> list[str]:
    """As the C library takes them. An option that is None is left out."""
    words = []
    for name, value in options.items():
        if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) and getattr(value, "ndim", 1) != 0:
            items = [_spell_value(name, item) for item in value]
            row = _native.options().get(name.replace("_", "-"))
            words += [f"{name}={item}" for item in (items if row and row.repeats else [",".join(items)])]
        elif value is not None:
            words.append(f"{name}={_spell_value(name, value)}")
    return words


@contextlib.contextmanager
def _refusals_of_the_program() -> Iterator[None]:
    try:
        yield
    except subprocess.CalledProcessError as error:
        message = respell(os.fsdecode(error.stderr or str(error)).strip().removeprefix("avgfs: "), _native.options())
        raise (UsageError if error.returncode == 2 else Refused)(message) from None


class _Making(NamedTuple):
    """How a view came about, so that a forked child can make it again."""

    folder: str
    sources: Sequence[str]
    assignments: Sequence[str]
    steps: Sequence[tuple[str | None, Sequence[str]]]  # the arguments of each at()

    def _from_here(self, source: str) -> str:
        path = os.path.join(self.folder, source)
        is_path = os.path.exists(path) or glob.has_magic(source)  # and no hub id
        return path if is_path and os.getcwd() != self.folder else source

    def repeat(self, last_step: Sequence[str]) -> Handle:
        handle = Handle.open([self._from_here(source) for source in self.sources], self.assignments)
        for path, assignments in [*self.steps, *([(None, last_step)] if last_step else [])]:
            handle = handle.at(path, assignments)
        return handle


class View:
    """A weighted average of checkpoints. It holds no tensor: each is computed when it is asked for."""

    def __init__(self, handle: Handle, framework: str, making: _Making) -> None:
        """Views come from avgfs.open and View.at."""
        self._handle: Handle | None = handle
        self._framework, self._making = framework, making
        self._sources, self._warnings = handle.sources(), handle.warnings()
        for warning in self._warnings:
            warnings.warn(warning, stacklevel=3)

    def _live(self) -> Handle:
        handle = self._handle
        if handle is None:
            raise UsageError("the view is closed")
        if handle.process != os.getpid():
            handle = self._handle = self._reopen()
        return handle

    def _has_sources_of(self, handle: Handle) -> bool:
        # As text, since a merge's weights are NaN.
        return repr(handle.sources()) == repr(self._sources)

    def _reopen(self) -> Handle:
        handle = self._making.repeat([])
        newest = max(source.step for source in self._sources)
        if not self._has_sources_of(handle) and newest >= 0:
            # The run has gone on.
            handle = self._making.repeat([f"max-step={newest}"])
        if not self._has_sources_of(handle):
            raise Refused("the sources have changed since the view was opened", "source-changed")
        return handle

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned DataLoader worker, opens the sources again."""
        self._live()
        return {**vars(self), "_handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._handle = self._reopen()

    def close(self) -> None:
        """Lets go of the sources. Tensors, and the views that at() gave, stay usable."""
        self._handle = None

    def __enter__(self) -> View:
        self._live()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        terms = [f"{source.weight:.4g} * {source.path!r}".removeprefix("nan * ") for source in self._sources]
        if len(terms) > LISTED_SOURCES:
            terms[LISTED_SOURCES // 2 : -LISTED_SOURCES // 2] = [f"{len(terms) - LISTED_SOURCES} more"]
        return f"<avgfs.View{'' if self._handle else ' (closed)'}: {' + '.join(terms)}>"

    def at(self, path: str | None = None, /, **options: object) -> View:
        """Another view of the same sources, with options on top of this one's: at(last=3), or at("@last:3")."""
        step = (path, _assignments(options))
        making = self._making._replace(steps=[*self._making.steps, step])
        return View(self._live().at(*step), self._framework, making)

    @property
    def recipe(self) -> dict[str, Any]:
        """What a mount's .avgfs/recipe.json holds. Saved as JSON, it is a source that gives this view again."""
        recipe: dict[str, Any] = json.loads(self._live().recipe())
        return recipe

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The recipe's sources: each has a path, a step, a weight and a fingerprint."""
        return list(self.recipe["sources"])

    @property
    def warnings(self) -> list[str]:
        self._live()
        return list(self._warnings)

    def keys(self) -> list[str]:
        """The names of the model's tensors. Training state is left out."""
        return [name for name, tensor in self._live().tensors.items() if tensor.is_weight]

    def _find(self, name: str) -> Tensor:
        tensor = self._live().tensors.get(name)
        if tensor is None:
            raise UsageError(f'the view has no tensor "{name}"')
        return tensor

    def _empty(self, tensor: Tensor, box: Box | None = None) -> Any:
        return _arrays.empty(self._framework, _arrays.readable_dtype(tensor), box.extent if box else tensor.shape)

    def _read(self, tensor: Tensor, box: Box | None = None) -> Any:
        array = self._empty(tensor, box)
        self._live().read([_arrays.request_into(array, tensor, box)])
        return array

    def get_tensor(self, name: str) -> Any:
        return self._read(self._find(name))

    def get_slice(self, name: str) -> Slice:
        tensor = self._find(name)
        return Slice(tensor, _arrays.readable_dtype(tensor), lambda box: self._read(tensor, box))

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each name with its tensor, computed one at a time."""
        return ((name, self.get_tensor(name)) for name in self.keys())

    def state_dict(self) -> dict[str, Any]:
        """All the model's tensors, for load_state_dict. Tied ones share their memory."""
        handle = self._live()
        tensors = [tensor for tensor in handle.tensors.values() if tensor.is_weight]
        distinct = {tensor.tied_to: tensor for tensor in tensors}
        arrays = {tie: self._empty(tensor) for tie, tensor in distinct.items()}
        handle.read([_arrays.request_into(arrays[tie], tensor, None) for tie, tensor in distinct.items()])
        return {tensor.name: arrays[tensor.tied_to] for tensor in tensors}

    def load_into(self, target: Any, strict: bool = True, *, prefix: str | None = None) -> _loading.Unmatched:
        """Overwrites the tensors of a module, or of a dict of tensors or arrays, in place.

        Names, shapes and dtypes are checked first, so a refusal for those leaves the target untouched. With strict,
        every name must be on both sides. With a prefix, only the view's names that start with it count, without it.
        """
        return _loading.load_into(self._live(), target, strict, prefix)

    def export(self, dest: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the view to disk, as `avgfs export` does."""
        for warning in self._live().export(os.fsdecode(dest), force):
            if warning not in self._warnings:
                warnings.warn(warning, stacklevel=2)

    @contextlib.contextmanager
    def path(self, via: Literal["auto", "fuse", "memory", "disk"] = "auto") -> Iterator[str]:
        """A path for any loader that wants files, as `avgfs exec` gives. It lasts until the block ends."""
        from ._held import held_path

        with contextlib.ExitStack() as stack:
            with _refusals_of_the_program():
                path = stack.enter_context(held_path(self._live().recipe(), via=via))
            try:
                yield path
            finally:
                with _refusals_of_the_program():
                    stack.close()

    def check(self) -> dict[str, Any]:
        """Reads every source, and gives the report of `avgfs check --json`."""
        report: dict[str, Any] = json.loads(self._live().check())
        return report


def open(*sources: str | os.PathLike[str], framework: Literal["pt", "np"] = "pt", **options: object) -> View:
    """Opens the average of checkpoints. Sources and options are those of the command line, with _ for -."""
    if framework not in ("pt", "np"):
        raise UsageError(f'framework is "pt" or "np", not {framework!r}')
    for source in sources:
        if not isinstance(source, (str, bytes, os.PathLike)):
            raise UsageError(f"a source is a string or a path, not {source!r}; for a list, write avgfs.open(*sources)")
    making = _Making(os.getcwd(), [os.fsdecode(source) for source in sources], _assignments(options), [])
    return View(Handle.open(making.sources, making.assignments), framework, making)
