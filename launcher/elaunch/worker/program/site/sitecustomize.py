"""Attaches elaunch to each Python that a worker starts. Its folder is on PYTHONPATH.

Any Python may load this file, even an old one that has no elaunch, and must then run as it would
without it. So it uses only the standard library and old syntax.
"""

import os
import sys


def _restore_path():
    # type: () -> None
    here, given = os.path.dirname(__file__), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # If PYTHONPATH was empty, the program's `$PYTHONPATH:src` would have had an empty entry, which
    # means the working directory.
    if here + os.sep in given and len(given) > 1:
        sys.path[:] = [os.getcwd() if folder == here else folder for folder in sys.path]
    sys.path[:] = [folder for folder in sys.path if folder != here]


def _run_users_sitecustomize():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _attach(address):
    # type: (str) -> bool
    try:
        from elaunch.worker.program import attaching
    except Exception as error:
        for name in [name for name in sys.modules if name.split(".")[0] == "elaunch"]:
            del sys.modules[name]
        if address:
            _report_missing_elaunch(address, str(error))
        return True
    return bool(attaching.attach() if address else attaching.attach_as_descendant())


class _AttachWithFramework:
    """Attaches at the first import of a framework, so that a helper starts as fast as before."""

    has_tried = False

    def find_spec(self, name, *_):
        # type: (str, object) -> object
        if self.has_tried or name not in ("torch", "jax"):
            return None
        self.has_tried = True
        _attach("")
        import importlib.util

        return importlib.util.find_spec(name)


def _attach_now_or_later():
    # type: () -> None
    address = os.environ.get("ELAUNCH_PROGRAM")
    if "ELAUNCH_JOB" in os.environ or (address and _attach(address)):
        return
    if os.environ.get("ELAUNCH_WORKER") and sys.version_info[0] > 2:
        sys.meta_path.insert(0, _AttachWithFramework())  # type: ignore[arg-type]


def _report_missing_elaunch(address, reason):
    # type: (str, str) -> None
    import json
    import socket

    rank, path = address.split(":", 1)
    request = {"type": "ElaunchMissing", "rank": int(rank), "python": sys.executable}
    request["reason"] = reason
    packages = [os.path.join(folder, name) for folder in sys.path for name in ("torch", "jax")]
    request["has_framework"] = any(map(os.path.isdir, packages))
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall((json.dumps(request) + "\n").encode())
    except Exception:  # the socket is out of reach, as in a container
        pass
    finally:
        connection.close()


try:
    _restore_path()
    _run_users_sitecustomize()
finally:
    _attach_now_or_later()
