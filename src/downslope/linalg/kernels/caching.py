"""The disk cache of compiled kernels.

Numba's own cache is keyed on the kernel's source file only, and raises if an entry is damaged or cannot be written.
This one is keyed on everything that the machine code depends on, and treats any failure as a cache miss.

An entry is the file `module.kernel-BUILD-TARGET-SIGNATURE.nbc`: a checksum, then the pickled compile result.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps
from numba.extending import _Intrinsic

CHECKSUM_BYTES = 32
_PACKAGE_NAME = __name__.partition(".")[0]


class KernelCache(NullCache):
    """The cache of one kernel, in the directory that Numba would choose for it."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher, self._function = dispatcher, dispatcher.py_func
        self._package_name, _, module_name = self._function.__module__.rpartition(".")
        self._kernel_name = f"{module_name}.{self._function.__name__}"

    @cached_property
    def _serializer(self) -> Any:
        return CompileResultCacheImpl(self._function)

    @cached_property
    def cache_path(self) -> Path | None:
        """The cache directory, or None if no directory is writable."""
        with suppress(Exception):
            self._serializer.locator.ensure_cache_path()
            return Path(self._serializer.locator.get_cache_path())
        return None

    @cached_property
    def _build_prefix(self) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        return f"{self._kernel_name}-{_compute_digest([versions, *_describe_dependencies(self._dispatcher)])}-"

    @cached_property
    def _target_prefix(self) -> str:
        cpu = self._dispatcher.targetctx.codegen().magic_tuple()
        return f"{self._build_prefix}{_compute_digest([cpu, numba.config.BOUNDSCHECK, int(numba.config.OPT)])}-"

    def _get_entry_path(self, directory: Path, signature: Any) -> Path:
        return directory / f"{self._target_prefix}{_compute_digest(signature)}.nbc"

    def has_entry(self) -> bool:
        """Whether an undamaged entry exists for this build and CPU, with any signature."""
        return self.cache_path is not None and any(
            map(_read_entry, self.cache_path.glob(f"{self._target_prefix}*.nbc"))
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(Exception):
            if self.cache_path and (payload := _read_entry(self._get_entry_path(self.cache_path, signature))):
                return self._serializer.rebuild(target_context, pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            if self.cache_path and self._serializer.check_cachable(result):
                for path in filter(self._is_obsolete, list(self.cache_path.glob("*.nb[ci]*"))):
                    with suppress(OSError):
                        path.unlink()
                _write_entry(self._get_entry_path(self.cache_path, signature), dumps(self._serializer.reduce(result)))

    def _is_obsolete(self, path: Path) -> bool:
        """Whether the file belongs to another build of this kernel, or to a kernel that no longer exists."""
        kernel_name = path.name.partition("-")[0]
        if kernel_name == self._kernel_name:
            return not path.name.startswith(self._build_prefix)
        module_name, _, function_name = kernel_name.partition(".")
        if module := sys.modules.get(f"{self._package_name}.{module_name}"):
            return not hasattr(module, function_name)
        return find_spec(f"{self._package_name}.{module_name}") is None


def _read_entry(path: Path) -> bytes | None:
    """The payload, or None if the file is missing or damaged. Damaged machine code could crash the interpreter."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(payload := content[CHECKSUM_BYTES:]).digest() == content[:CHECKSUM_BYTES]:
            return payload
    return None


def _write_entry(path: Path, payload: bytes) -> None:
    temporary_path = path.with_name(f"{path.name}.{os.urandom(6).hex()}")
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _describe_dependencies(dispatcher: Any) -> Iterator[object]:
    """The options, bytecode, constants and source files of the kernel and of all that it inlines or calls.

    The source covers module-level statements. The bytecode covers a process that outlives an upgrade, whose source
    files no longer hold the code that it compiles.
    """
    pending, visited = [dispatcher], {}
    while pending:
        value = pending.pop()
        if isinstance(value, int | float | str | slice | np.generic | np.dtype):
            yield value
        elif isinstance(value, np.ndarray):
            yield value.dtype, value.tolist()
        elif isinstance(value, tuple):
            pending += value
        elif id(value) not in visited:
            visited[id(value)] = value
            if isinstance(value, numba.core.dispatcher.Dispatcher):
                options = value.targetoptions.items()
                yield sorted((name, sorted(option) if isinstance(option, set) else option) for name, option in options)
                pending.append(value.py_func)
            elif isinstance(value, _Intrinsic):  # its module may also register operators, which no kernel names
                namespace = value._defn.__globals__
                pending += [value._defn, *(item for item in namespace.values() if isinstance(item, FunctionType))]
            elif isinstance(value, FunctionType | type) and _is_in_package(value.__module__):
                yield _hash_source(value.__module__)
                if isinstance(value, FunctionType):
                    yield from ((code.co_code, code.co_names) for code in _walk_code(value.__code__))
                    pending += _find_references(value)


def _find_references(function: FunctionType) -> list[object]:
    """The literals, defaults, closure variables, globals and attributes of this package's modules that it uses."""
    codes = list(_walk_code(function.__code__))
    names = [name for code in codes for name in code.co_names]
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in values if isinstance(value, ModuleType) and _is_in_package(value.__name__)]
    attributes = [vars(module)[name] for module in modules for name in names if name in vars(module)]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*(code.co_consts for code in codes), function.__defaults__, *closure, *values, *attributes]


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _is_in_package(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] == _PACKAGE_NAME


@cache
def _hash_source(module_name: str) -> bytes:
    """Read through the module's loader, which also serves zip archives. A frozen program has only its bytecode."""
    specification: Any = sys.modules[module_name].__spec__
    with suppress(OSError, AttributeError):
        return hashlib.sha256(specification.loader.get_data(specification.origin)).digest()
    return b""
