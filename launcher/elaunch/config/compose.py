"""Composes the settings with Hydra: the typed defaults, then a recipe, then the overrides.

It uses `compose`, because `@hydra.main` would own argv, the exit code and an `outputs/` folder.
"""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import msgspec
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from elaunch.config import limits, monitoring, overrides, parsing, recipes, settings, yaml_files
from elaunch.config.recipes import Recipe, RecipeEntry
from elaunch.config.settings import Settings
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import shorten
from elaunch.system.redaction import scrubbed

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Config:
    settings: Settings  # as they were given
    parsed: parsing.ParsedSettings
    recipe: Recipe | None
    overridden: frozenset[str]  # the keys on the command line


class _YamlFileSource(FileConfigSource):
    """A Hydra file source that also reads files with a byte-order mark, or in UTF-16."""

    @staticmethod
    def scheme() -> str:
        return limits.SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        text = yaml_files.read_yaml_text(file)
        content = yaml_files.parse_yaml(file, text, get_yaml_loader())
        if not isinstance(content, dict | None):
            found = "a list" if isinstance(content, list) else "a single value"
            raise UsageError(f"{file} must hold `key: value` lines, not {found}")
        try:
            config = OmegaConf.create(content or {})
        except (OmegaConfBaseException, RecursionError) as error:
            raise _explain(error, file) from None
        header = self._get_header_dict(text[:512])
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


def compose(words: list[str], config_dirs: list[Path]) -> Config:
    for folder in config_dirs:
        if not folder.is_dir():
            raise UsageError(f"--config-dir {folder} is not a folder")
    names = [word.partition("=")[2] for word in words if overrides.key_of(word) == "recipe"]
    file = recipes.find(names[-1], config_dirs) if names else None
    folders = [
        f"{limits.SCHEME}://{folder.resolve()}" for folder in [*config_dirs, recipes.PACKAGED]
    ]
    SourcesRegistry.instance().register(_YamlFileSource)
    root = {"defaults": ["elaunch_settings", "_self_"], "hydra": {"searchpath": folders}}
    ConfigStore.instance().store("elaunch_settings", Settings)
    ConfigStore.instance().store("elaunch", root)

    with hydra.initialize(version_base="1.3", config_path=None):
        chosen = [overrides.quote(f"+recipe={file.stem}", is_text=True)] if file else []
        config = _compose(chosen, file)
        defaults = dict(_flatten(OmegaConf.to_container(config)))
        if rest := [word for word in words if overrides.key_of(word) != "recipe"]:
            config = _compose(
                [*chosen, *(overrides.checked(word, defaults) for word in rest)], None
            )
    overridden = frozenset(map(overrides.key_of, words))
    composed = _resolve(config, file, overridden)
    parsed = parsing.parse(composed, overridden)
    recipe = _recipe(file, composed.recipe, defaults) if file else None
    return Config(composed, parsed, recipe, overridden)


def to_yaml(composed: Settings) -> str:
    return yaml.safe_dump(_to_show(composed), sort_keys=False, allow_unicode=True)


def to_flat(composed: Settings) -> dict[str, Any]:
    """The settings by dotted key, as JSON values with secrets masked."""
    flat = {key: it for key, it in _flatten(_to_show(composed)) if not isinstance(it, dict)}
    return dict(json.loads(json.dumps(flat, default=str)))


def _to_show(composed: Settings) -> Any:
    shown = dataclasses.replace(composed, monitor=monitoring.to_show(composed.monitor))
    return scrubbed(dataclasses.asdict(shown))


def _compose(words: list[str], file: Path | None) -> DictConfig:
    try:
        with limits.limited_composition(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Hydra's advice on defaults lists
            return hydra.compose("elaunch", words)
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError, OSError) as error:
        raise _explain(error, file) from None
    except AssertionError:  # how Hydra checks the names in a defaults list
        raise UsageError(f"{file}: `defaults` takes names, or `group: name` pairs") from None


def _resolve(config: DictConfig, file: Path | None, overridden: frozenset[str]) -> Settings:
    try:
        with limits.limited_composition():
            composed = OmegaConf.to_object(config)
        assert isinstance(composed, Settings)
        limits.measure(composed.recipe)
    except (OmegaConfBaseException, TypeError, ValueError, RecursionError) as error:
        was_typed = getattr(error, "full_key", None) in overridden
        raise _explain(error, None if was_typed else file) from None
    return composed


def _explain(error: BaseException, file: Path | None) -> UsageError:
    while not isinstance(error, OmegaConfBaseException) and error.__context__:
        error = error.__context__
    prefix = f"{file}: " if file else ""
    key, known = getattr(error, "full_key", None), dict(settings.fields())
    if key and isinstance(error, KeyError | AttributeError) and key not in known:
        return UsageError(prefix + str(overrides.unknown_setting(key, list(known))))
    value = getattr(error, "value", None)
    if key in known and type(error).__name__ == "ValidationError":
        return UsageError(prefix + str(settings.invalid(key, "null" if value is None else value)))
    reason = str(error).strip().splitlines()[0]
    if "maximum recursion depth" in reason:  # OmegaConf passes on only the text of that error
        reason = "values or interpolations are nested too deeply, or refer to each other"
        key = key and shorten(key, overrides.LONGEST_KEY)
    return UsageError(f"{prefix}{f'{key}: ' if key else ''}{reason}")


def _recipe(file: Path, values: dict[str, Any], defaults: dict[str, Any]) -> Recipe:
    values = dict(values)
    try:
        entry = msgspec.convert(values.pop("entry", {}), RecipeEntry)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file}: bad `entry`: {error}") from None
    if entry.schema is None:
        for key, value in _flatten({"recipe": values}):
            _require_type_of(defaults.get(key), key, value)
    return Recipe(file.stem, file, entry, values)


def _require_type_of(default: object, key: str, value: object) -> None:
    """With no schema, a recipe's defaults give its settings their types."""
    allowed = {type(default), type(None), *([int, float] if isinstance(default, float) else [])}
    if type(default) in _SCALARS and type(value) not in allowed:
        raise UsageError(f"{key}={value} is not valid: it takes {_SCALARS[type(default)]}")


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
