"""The callback for Lightning, whether it is imported as `lightning` or `pytorch_lightning`."""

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
_PREFIX = "elaunch-step-"
_FIT_NUMBERS = itertools.count(1)


class ElaunchCallback:
    """Makes a Lightning `Trainer` resume after a failure and save on preemption.

    Example::

        trainer = Trainer(callbacks=[ElaunchCallback(), ModelCheckpoint(every_n_train_steps=500)])
        trainer.fit(model)

    `trainer.fit()` resumes from the newest complete checkpoint that a `ModelCheckpoint` or a
    preemption saved. A `ckpt_path` that you pass is used only if there is no such checkpoint.
    The callback also reports steps, the loss, validation and saves to the launcher.
    """

    def __new__(cls: Any) -> "ElaunchCallback":
        """Subclass the `Callback` of whichever Lightning package the script has imported."""
        loaded = tuple(name for name in _PACKAGES if sys.modules.get(name)) or _PACKAGES[:1]
        made: ElaunchCallback = object.__new__(_as_callback_of(cls, loaded))
        return made

    def __init__(self) -> None:
        self._loop = FrameworkLoop()
        self._folder = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[0], ()

    def checkpoint_to_resume(self, trainer: Any, given: Any) -> Any:
        """Return the run's newest complete checkpoint, or else the script's `given` path."""
        run, depths = self._loop.run, {}
        if run:
            self._folder = f"{run.head_dir or run.dir}/lightning/fit-{next(_FIT_NUMBERS)}"
            depths[self._folder] = 1
        for saver in trainer.checkpoint_callbacks:
            # By default Lightning would use a new `version_N` folder in each attempt.
            if folder := getattr(saver, "dirpath", None) or self._folder:
                saver.dirpath, name = folder, getattr(saver, "filename", None) or ""
                depths[str(folder)] = max(depths.get(str(folder), 1), 1 + name.count("/"))
        found = []
        for folder, depth in depths.items():
            complete = (it for it in _checkpoints(folder, depth) if _can_be_resumed(it[1]))
            newest = next(complete, None)
            ownership.claim(run, folder, newest[0] if newest else None)
            found += [newest] if newest else []
        return max(found)[1] if found else given

    def on_train_start(self, trainer: Any, module: Any) -> None:
        total = trainer.max_steps if trainer.max_steps > 0 else None
        source = str(trainer.ckpt_path) if trainer.ckpt_path else None
        self._loop.begin(trainer.global_step, total, source, replace_sigterm=True)
        if self._loop.run:
            self._wrap_save_checkpoint(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._loop.enter_phase("")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        save = self._loop.finish_step(trainer.global_step)
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        self._loop.report_metrics({} if loss is None else {"loss": loss})
        if save:
            trainer.save_checkpoint(f"{self._folder}/{_PREFIX}{trainer.global_step}.ckpt")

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

    def _wrap_save_checkpoint(self, trainer: Any) -> None:
        """Lightning calls no callback after it has written a checkpoint."""
        save = trainer.save_checkpoint

        def save_and_report(filepath: Any, *args: Any, **kwargs: Any) -> None:
            began, url = time.monotonic(), str(filepath)
            self._loop.enter_phase("save")
            save(filepath, *args, **kwargs)
            size, resumable = 0, False
            with contextlib.suppress(OSError):  # a plug-in may still be writing it
                files, path = fsspec.url_to_fs(url)
                size, resumable = files.du(path), trainer.is_global_zero and _can_be_resumed(url)
                if resumable and f"/{_PREFIX}" in url:
                    for _, old in _checkpoints(self._folder, 1):
                        if f"/{_PREFIX}" in old and old != path:
                            files.rm(old, recursive=True)
            self._loop.saved(url if resumable else None, size, began)

        trainer.save_checkpoint = save_and_report


def _checkpoints(folder: str, depth: int) -> list[tuple[float, str]]:
    """List the checkpoints as (time written, URL), the newest first."""
    files, path = fsspec.url_to_fs(folder)
    found = [each for each in files.find(path, depth, withdirs=True) if each.endswith(".ckpt")]
    named = files.unstrip_protocol if "://" in folder else str
    return sorted(((files.modified(each).timestamp(), named(each)) for each in found), reverse=True)


def _can_be_resumed(url: str) -> bool:
    """Whether the checkpoint is complete and holds more than weights. Nothing is unpickled."""
    files, path = fsspec.url_to_fs(url)
    if files.isdir(path):  # a sharded checkpoint; FSDP and DeepSpeed write these files last
        return any(files.exists(f"{path}/{name}") for name in ("meta.pt", "latest"))
    try:
        with files.open(path) as file, zipfile.ZipFile(file) as archive:
            pickled = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return b"optimizer_states" in archive.read(pickled)
    except (zipfile.BadZipFile, StopIteration):
        return False


@functools.cache
def _as_callback_of(cls: type, names: tuple[str, ...]) -> Any:
    packages = [importlib.import_module(name) for name in names]
    for package in packages:
        _patch_fit_to_resume(package.Trainer)
    return type(cls.__name__, (cls, *(package.Callback for package in packages)), {})


@functools.cache
def _patch_fit_to_resume(trainer: Any) -> None:
    """Patch `fit`, since no callback runs before the trainer has chosen its checkpoint."""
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
