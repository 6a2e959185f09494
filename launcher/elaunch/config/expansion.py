"""Holding Hydra's `defaults` lists and OmegaConf's interpolations to `limits`.

Neither library has a limit or a hook, and only they know what a name refers to. So while a config
is composed, their own functions are wrapped. Both are pinned to one minor version.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import omegaconf
from hydra._internal import defaults_list
from omegaconf import Container, Node, OmegaConf
from omegaconf.errors import InterpolationResolutionError
from omegaconf.grammar_visitor import GrammarVisitor

from elaunch.config import limits
from elaunch.config.limits import LimitError, Size

SCHEME = "elaunch"  # of the config folders on Hydra's search path
_TOO_MANY_DEFAULTS = f"`defaults` includes more than {limits.MAX_DEFAULTS} files, counting repeats"


@contextlib.contextmanager
def limited() -> Iterator[None]:
    with (
        _wrapped(defaults_list, "_create_defaults_tree_impl", _limit_defaults),
        _wrapped(GrammarVisitor, "visitInterpolation", _limit_interpolations),
        # Parsing a value anew at each reference to it would be most of the time to a refusal.
        _wrapped(omegaconf.base, "parse", functools.cache),
        # `oc.create` reads YAML from a string.
        _wrapped(omegaconf._utils, "get_yaml_loader", lambda get: lambda: limits.limited(get())),
    ):
        yield


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _limit_interpolations(visit: Any) -> Any:
    """Each result counts, before it is joined to others."""
    total = Size()

    def visit_and_count(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal total
        try:
            total += Size(interpolations=1)
            result = visit(visitor, context)
            size = limits.measure(_plain(result))
            total += Size(size.values, size.characters)
        except LimitError as error:
            raise InterpolationResolutionError(str(error)) from None
        return result

    return visit_and_count


def _plain(result: Any) -> Any:
    if isinstance(result, Container):
        return OmegaConf.to_container(result)
    return result._value() if isinstance(result, Node) else result


def _limit_defaults(expand: Any) -> Any:
    """A file counts each time that it is included."""
    total, included = Size(), 0

    def expand_and_count(repo: Any, root: Any, **options: Any) -> Any:
        nonlocal total, included
        _refuse_cycle(root.parent)
        tree = expand(repo=repo, root=root, **options)
        default = root.node
        if default.is_virtual() or default.is_deleted() or default.get_name() is None:
            return tree
        loaded = repo.load_config(default.get_config_path())
        if loaded and loaded.path.startswith(f"{SCHEME}://"):
            included += 1
            total += limits.measure(_plain(loaded.config))
        if included > limits.MAX_DEFAULTS:
            raise LimitError(_TOO_MANY_DEFAULTS)
        return tree

    return expand_and_count


def _refuse_cycle(tree: Any) -> None:
    chain: list[str] = []  # this file, then the one that includes it, and so on
    while tree and not tree.node.is_virtual():
        chain.append(f"{tree.node.get_config_path().removesuffix('.yaml')}.yaml")
        tree = tree.parent
    if chain and chain[0] in chain[1:]:
        cycle = " -> ".join(reversed(chain[: chain.index(chain[0], 1) + 1]))
        raise LimitError(
            f"`defaults` includes a file in itself: {cycle}. Remove that entry; to build on a "
            "packaged recipe, give your own file another name"
        )
    if len(chain) > limits.MAX_DEFAULTS:
        raise LimitError(_TOO_MANY_DEFAULTS)
