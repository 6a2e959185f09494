"""The callback for Lightning, under whichever of its two names the script has imported."""

import contextlib
import functools
import importlib
import inspect
import itertools
import sys
import time
import zipfile
from typing import Any

import fsspec

from elaunch.adapters import ownership
from elaunch.adapters.loop import FrameworkLoop

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_OURS = "elaunch-step-"
_FITS = itertools.count(1)


class ElaunchCallback:
    """Reports steps and phases, and saves on preemption.

    With it, `trainer.fit()` resumes from the newest whole checkpoint of its `ModelCheckpoint`s.
    """

    def __new__(cls: Any) -> "ElaunchCallback":
        """Only now is it known which package's `Callback` this has to be."""
        loaded = tuple(name for name in _PACKAGES if sys.modules.get(name)) or _PACKAGES[:1]
        made: ElaunchCallback = object.__new__(_as_callback_of(cls, loaded))
        return made

    def __init__(self) -> None:
        self._loop = FrameworkLoop()
        self._folder = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[0], ()

    def checkpoint_to_resume(self, trainer: Any, given: Any) -> Any:
        """A path that the script names is where the run begins, until it has a newer one."""
        run, depths = self._loop.run, {}
        if run:
            self._folder = f"{run.head_dir or run.dir}/lightning/fit-{next(_FITS)}"
            depths[self._folder] = 1
        for saver in trainer.checkpoint_callbacks:
            # Lightning's own choice is a new version's folder for each attempt.
            if folder := getattr(saver, "dirpath", None) or self._folder:
                saver.dirpath, name = folder, getattr(saver, "filename", None) or ""
                depths[str(folder)] = max(depths.get(str(folder), 1), 1 + name.count("/"))
        found = []
        for folder, depth in depths.items():
            whole = (it for it in _checkpoints(folder, depth) if _can_be_resumed(it[1]))
            newest = next(whole, None)
            ownership.claim(run, folder, newest[0] if newest else None)
            found += [newest] if newest else []
        return max(found)[1] if found else given

    def on_train_start(self, trainer: Any, module: Any) -> None:
        total = trainer.max_steps if trainer.max_steps > 0 else None
        source = str(trainer.ckpt_path) if trainer.ckpt_path else None
        self._loop.begin(trainer.global_step, total, source, own_sigterm=True)
        if self._loop.run:
            self._watch_saves(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._loop.enter_phase("")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        save = self._loop.finish_step(trainer.global_step)
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        self._loop.measure({} if loss is None else {"loss": loss})
        if save:
            trainer.save_checkpoint(f"{self._folder}/{_OURS}{trainer.global_step}.ckpt")

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._loop.enter_phase("eval")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._loop.enter_phase("")

    def on_train_end(self, trainer: Any, module: Any) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._loop.end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._loop.end(finished=False)

    def _watch_saves(self, trainer: Any) -> None:
        """No callback is told when a checkpoint has been written."""
        save = trainer.save_checkpoint

        def save_and_tell(filepath: Any, *args: Any, **kwargs: Any) -> None:
            began, url = time.monotonic(), str(filepath)
            self._loop.enter_phase("save")
            save(filepath, *args, **kwargs)
            size, resumable = 0, False
            with contextlib.suppress(OSError):  # a plug-in may still be writing it
                files, path = fsspec.url_to_fs(url)
                size, resumable = files.du(path), trainer.is_global_zero and _can_be_resumed(url)
                if resumable and f"/{_OURS}" in url:
                    for _, old in _checkpoints(self._folder, 1):
                        if f"/{_OURS}" in old and old != path:
                            files.rm(old, recursive=True)
            self._loop.saved(url if resumable else None, size, began)

        trainer.save_checkpoint = save_and_tell


def _checkpoints(folder: str, depth: int) -> list[tuple[float, str]]:
    """Each with the time at which it was written, the newest first."""
    files, path = fsspec.url_to_fs(folder)
    found = [each for each in files.find(path, depth, withdirs=True) if each.endswith(".ckpt")]
    named = files.unstrip_protocol if "://" in folder else str
    return sorted(((files.modified(each).timestamp(), named(each)) for each in found), reverse=True)


def _can_be_resumed(url: str) -> bool:
    """It is whole, and holds more than weights. Nothing is unpickled."""
    files, path = fsspec.url_to_fs(url)
    if files.isdir(path):  # sharded: these are FSDP's and DeepSpeed's last files
        return any(files.exists(f"{path}/{name}") for name in ("meta.pt", "latest"))
    try:
        with files.open(path) as file, zipfile.ZipFile(file) as archive:
            outline = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return b"optimizer_states" in archive.read(outline)
    except (zipfile.BadZipFile, StopIteration):
        return False


@functools.cache
def _as_callback_of(cls: type, names: tuple[str, ...]) -> Any:
    packages = [importlib.import_module(name) for name in names]
    for package in packages:
        _resume_unasked(package.Trainer)
    return type(cls.__name__, (cls, *(package.Callback for package in packages)), {})


@functools.cache
def _resume_unasked(trainer: Any) -> None:
    """No callback is called before the trainer has decided where to begin."""
    fit = trainer.fit

    @functools.wraps(fit)
    def resume_and_fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(fit).bind(self, *args, **kwargs)
        for callback in self.callbacks:
            if isinstance(callback, ElaunchCallback) and not self.global_step:
                given = call.arguments.get("ckpt_path")
                call.arguments["ckpt_path"] = callback.checkpoint_to_resume(self, given)
        return fit(*call.args, **call.kwargs)

    trainer.fit = resume_and_fit
