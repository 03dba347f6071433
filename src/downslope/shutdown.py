"""Lets a thread that outlives the main thread fit a model.

SciPy and Numba are imported on first use, and import `concurrent.futures.thread`, which raises once the main thread
has ended because it can no longer register its shutdown callback. Importing it up front would add 10 ms to every
start, so it is imported at shutdown, and only if another thread is still running.
"""

import sys
import threading
from importlib import import_module

_EXECUTOR_MODULE = "concurrent.futures.thread"


def _import_executor_module() -> None:
    has_other_threads = any(
        not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()
    )
    if has_other_threads and _EXECUTOR_MODULE not in sys.modules:
        namespace = vars(threading)
        register_callback = namespace["_register_atexit"]
        namespace["_register_atexit"] = lambda callback: callback()  # it is due already
        try:
            import_module(_EXECUTOR_MODULE)
        finally:
            namespace["_register_atexit"] = register_callback


def install_shutdown_hook() -> None:
    if register_callback := getattr(threading, "_register_atexit", None):
        try:
            register_callback(_import_executor_module)
        except RuntimeError:  # the main thread has ended
            _import_executor_module()
