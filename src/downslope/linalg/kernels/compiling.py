"""What the Numba kernels need: their decorators, raw addresses and prefetching."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from downslope.linalg.kernels.caching import KernelCache

CACHE_LINE_BYTES = 64


class _Dispatcher(CPUDispatcher):
    """Compiles even under NUMBA_DISABLE_JIT, since kernels use LLVM intrinsics that the interpreter cannot run."""

    def __init__(self, py_func: Callable[..., Any], locals: Any = None, targetoptions: Any = None) -> None:
        super().__init__(py_func, locals or {}, {"nopython": True} | targetoptions)
        self._cache = KernelCache(self)

    @global_compiler_lock
    def compile(self, signature: Any) -> Any:
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            return super().compile(signature)
        finally:
            config.DISABLE_JIT = was_disabled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile without the GIL. Sums may be reordered, but NaN and infinity still spread."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    return _Dispatcher(function, targetoptions=options)


def strict_kernel(function: Callable[..., Any]) -> Any:
    """Likewise, but each operation rounds as it is written."""
    return _Dispatcher(function, targetoptions={"nogil": True, "error_model": "numpy"})


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel, pasted into it: a call that passes arrays costs as much as a hundred sums."""
    return _Dispatcher(function, targetoptions={"inline": "always"})


def needs_compiling(dispatcher: Any) -> bool:
    """Whether the kernel is neither loaded nor cached, and another process could cache it."""
    return not dispatcher.signatures and dispatcher._cache.cache_path is not None and not dispatcher._cache.has_entry()


@intrinsic
def pointer(_context: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return types.voidptr(types.intp), generate


@intrinsic
def prefetch(_context: Any, _address: Any) -> Any:
    """Start loading an address into the cache. An address that is not ours is ignored."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        byte_pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [byte_pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], signature)
        for_reading, keep_close, as_data = flag(0), flag(3), flag(1)
        builder.call(function, [builder.inttoptr(arguments[0], byte_pointer), for_reading, keep_close, as_data])

    return types.void(types.intp), generate
