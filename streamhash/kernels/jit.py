"""How kernels are compiled: on first call, for one signature, without the GIL, cached on disk.

The signature comes from the annotations. `Floats2` is a C-ordered, two-dimensional float32 array
that the kernel only reads (so it may be mapped from a file); `OutFloats2` is one that it writes.

Kernels are serial, because Numba's own thread pools abort or hang under threads and fork.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from copy import copy
from functools import cache, cached_property, update_wrapper
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import caching, codegen, compiler
from xxhash import xxh3_64_hexdigest

from streamhash.runtime.progress import show_status
from streamhash.runtime.threads import fork_lock


def reads(dtype: str, dimensions: int) -> Any:
    return numba.types.Array(getattr(numba.types, dtype), dimensions, "C", readonly=True)


def writes(dtype: str, dimensions: int) -> Any:
    return numba.types.Array(getattr(numba.types, dtype), dimensions, "C")


Bytes1 = Annotated[np.ndarray, reads("uint8", 1)]
Bytes2 = Annotated[np.ndarray, reads("uint8", 2)]
Floats1 = Annotated[np.ndarray, reads("float32", 1)]
Floats2 = Annotated[np.ndarray, reads("float32", 2)]
Ints1 = Annotated[np.ndarray, reads("int32", 1)]
Ints2 = Annotated[np.ndarray, reads("int32", 2)]
Longs1 = Annotated[np.ndarray, reads("int64", 1)]
Longs2 = Annotated[np.ndarray, reads("int64", 2)]
Words2 = Annotated[np.ndarray, reads("uint64", 2)]
OutBytes1 = Annotated[np.ndarray, writes("uint8", 1)]
OutBytes2 = Annotated[np.ndarray, writes("uint8", 2)]
OutFloats1 = Annotated[np.ndarray, writes("float32", 1)]
OutFloats2 = Annotated[np.ndarray, writes("float32", 2)]
OutInts1 = Annotated[np.ndarray, writes("int32", 1)]
OutInts2 = Annotated[np.ndarray, writes("int32", 2)]
OutLongs1 = Annotated[np.ndarray, writes("int64", 1)]
OutWords1 = Annotated[np.ndarray, writes("uint64", 1)]
OutLongs2 = Annotated[np.ndarray, writes("int64", 2)]

_logger = logging.getLogger("streamhash")
_KERNEL_IMPORT = re.compile(r"^from (streamhash\.kernels[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_SCALAR_TYPES = {int: numba.types.int64, float: numba.types.float64, bool: numba.types.boolean}
# Sums may be reordered, which lets them vectorize; infinity and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


@cache
def _compute_module_digest(module_name: str) -> str:
    """Hash a module's source, its numeric globals and, recursively, the kernel modules that it imports.

    Numba freezes globals into machine code, so imported constants are part of a kernel.
    """
    module = import_module(module_name)
    source = Path(inspect.getfile(module)).read_text(encoding="utf-8")
    constants = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
    dependencies = set()
    for package, names in _KERNEL_IMPORT.findall(source):
        dependencies |= {package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))}
    digests = map(_compute_module_digest, sorted(dependencies & sys.modules.keys()))
    return xxh3_64_hexdigest("".join([source, repr(constants), *digests]).encode())


@cache
def _compute_target_digest() -> str:
    """Hash the processor and the Numba settings that change the generated code."""
    config = numba.config
    host = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    settings = (config.CPU_NAME, config.CPU_FEATURES, config.ENABLE_AVX, config.BOUNDSCHECK)
    return xxh3_64_hexdigest(repr((host, settings)).encode())


class _SharedCacheLocator(caching.UserProvidedCacheLocator):
    """Under NUMBA_CACHE_DIR, all installs share one directory, since file names identify their content."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return "streamhash"


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_SharedCacheLocator, caching.InTreeCacheLocator, caching.UserWideCacheLocator)


class _KernelCache(caching.FunctionCache):
    """A disk cache in which a corrupt or unwritable entry costs only a compilation."""

    _impl_class = _KernelCacheImpl

    def load_overload(self, signature: object, target_context: object) -> object:
        # The base method first imports all of Numba's compiler, which doubles the start-up of a search.
        numba.core.runtime.rtsys.initialize(target_context)
        try:
            return self._load_overload(signature, target_context)
        except Exception as error:  # a truncated entry can fail in any way
            _logger.debug("Recompiling %s: its cache entry failed to load: %r", self._name, error)
            self._cache_file._load_index = dict  # so that saving replaces the index without reading it
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _logger.debug("Could not cache %s: %r", self._name, error)


def _load_or_compile(function: Callable[..., object]) -> Callable[..., object]:
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    signature = tuple(_SCALAR_TYPES.get(hint) or hint.__metadata__[0] for hint in annotations)
    # Numba names cache files after the function, takes no lock on them and does not notice a changed
    # callee. With both digests in the name, one file can only ever hold one kernel.
    digests = _compute_module_digest(function.__module__), _compute_target_digest()
    function.__qualname__ = "_".join([function.__name__, *digests])
    dispatcher = numba.njit(**_OPTIONS)(function)
    try:
        dispatcher._cache = _KernelCache(function)
    except RuntimeError as error:
        _logger.debug("No writable cache directory: %s", error)
    with numba.core.compiler_lock.global_compiler_lock:
        if (compiled := dispatcher._cache.load_overload(signature, dispatcher.targetctx)) is not None:
            dispatcher.add_overload(compiled)
        else:
            with show_status("Compiling kernels for this processor (first use only)"):
                dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


class _Kernel:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *arguments: object) -> object:
        return self.dispatcher(*arguments)

    def __reduce__(self) -> str:
        return self._function.__name__

    @cached_property
    def dispatcher(self) -> Callable[..., object]:
        """The compiled function. Calling it directly saves a Python frame."""
        with fork_lock:
            return _load_or_compile(self._function)


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """An entry point, called from Python with positional arguments."""
    return cast(Function, _Kernel(function))


def kernel_variant[Function: Callable[..., object]](function: Function, constant: int) -> Function:
    """A kernel that closes over a constant, with a cache file of its own for each value."""
    function.__name__ += f"_{constant}"
    return kernel(function)


class _HelperLibrary(codegen.JITCodeLibrary):
    """Holds a helper as LLVM IR for its callers to link.

    The base class also optimizes it and generates machine code, with that of everything that it calls. That
    code never runs, and would take most of a kernel's compilation time.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _HelperCompiler(compiler.Compiler):
    def define_pipelines(self) -> list[object]:
        # The copy has no environments to register, since no machine code is loaded.
        helper_codegen = copy(self.state.targetctx.codegen())
        helper_codegen.set_env = lambda _name, _environment: None
        self.state.library = _HelperLibrary(helper_codegen, self.state.func_id.func_qualname)
        return super().define_pipelines()


def _compile_helper[Function: Callable[..., object]](function: Function, **options: bool) -> Function:
    return cast(
        Function,
        numba.njit(
            pipeline_class=_HelperCompiler,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            **options,
            **_OPTIONS,
        )(function),
    )


def inline[Function: Callable[..., object]](function: Function) -> Function:
    """A helper of a kernel, called only from compiled code. It must not allocate arrays."""
    return _compile_helper(function, forceinline=True, _nrt=False)


def outline[Function: Callable[..., object]](function: Function) -> Function:
    """Like `inline`, for a large helper with several callers."""
    return _compile_helper(function, forceinline=False, _nrt=False)  # unset, it is inherited from the caller


def allocating[Function: Callable[..., object]](function: Function) -> Function:
    """A helper of a kernel that makes arrays."""
    return _compile_helper(function)
