"""Reseeds the unseeded random generators that libraries create at import.

A cold rank gets its own random state from each. A forked rank would inherit the template's, so the
template tracks these generators, and each rank reseeds them.
"""

import contextlib
import functools
import gc
import os
import random
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from elaunch import frameworks

_python: "weakref.WeakValueDictionary[int, random.Random]" = weakref.WeakValueDictionary()  # by id
_numpy: list[Any] = []  # seed sequences and bit generators
_LEAST_SEED_BYTES = 4  # fewer could equal a fixed seed by chance


class UnseededRngUse(Exception):
    """The import has used an unseeded NumPy generator, and may have kept what it drew."""


@contextlib.contextmanager
def track_unseeded() -> Iterator[None]:
    """Remember the generators that are seeded from the system's entropy within this block."""
    kind: Any = random.Random
    module: Any = random
    seed, setstate, urandom = kind.seed, kind.setstate, module._urandom
    entropy: set[int] = set()
    is_noting = True

    # A library may keep a reference to these three, so they must still work after the block.
    @functools.wraps(seed)
    def note_seed(self: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
        seed(self, a, *args, **kwargs)
        _python.pop(id(self), None)
        number = int.from_bytes(a) if isinstance(a, bytes) else a
        if a is None or (isinstance(number, int) and number in entropy):
            _python[id(self)] = self

    @functools.wraps(setstate)
    def note_state(self: random.Random, state: Any) -> None:
        setstate(self, state)
        _python.pop(id(self), None)

    def note_entropy(size: int) -> bytes:
        """NumPy gets its entropy from `secrets`, which calls this. A library may call it too."""
        drawn: bytes = urandom(size)
        if is_noting and size >= _LEAST_SEED_BYTES:
            entropy.update((int.from_bytes(drawn), int.from_bytes(drawn, "little")))
        return drawn

    kind.seed, kind.setstate, module._urandom = note_seed, note_state, note_entropy
    vars(os)["urandom"] = note_entropy
    try:
        yield
    finally:
        kind.seed, kind.setstate, module._urandom = seed, setstate, urandom
        vars(os)["urandom"], is_noting = urandom, False
    if entropy and (numpy_random := sys.modules.get("numpy.random")):
        _numpy.extend(_made_from(entropy, numpy_random))


def _made_from(entropy: set[int], numpy_random: Any) -> Iterator[Any]:
    # Test `type`, because `isinstance` would ask proxies and lazy modules for their class.
    for each in gc.get_objects():
        is_generator = issubclass(type(each), numpy_random.BitGenerator)
        seeds = each.seed_seq if is_generator else each
        if type(seeds) is not numpy_random.SeedSequence or each is numpy_random.get_bit_generator():
            continue
        if isinstance(seeds.entropy, int) and seeds.entropy in entropy:
            if is_generator and repr(each.state) != repr(type(each)(seeds).state):
                raise UnseededRngUse
            yield each


def reseed() -> None:
    """Call this in a forked rank. Python reseeds its own global generator at a fork."""
    for generator in list(_python.values()):
        random.Random.seed(generator)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
        _reseed_numpy(numpy_random)
    for framework in frameworks.imported():
        framework.reseed()


def _reseed_numpy(numpy_random: Any) -> None:
    """Reseed in place, keeping the relation between generators that were spawned from one seed."""
    salt = secrets.randbits(128)
    generators = [each for each in _numpy if isinstance(each, numpy_random.BitGenerator)]
    for seeds in (each for each in _numpy if isinstance(each, numpy_random.SeedSequence)):
        seeds.__init__(**seeds.state | {"entropy": seeds.entropy ^ salt})
    for generator in generators:
        if generator.seed_seq is not None:  # otherwise a later import has seeded it
            generator.state = type(generator)(generator.seed_seq).state
