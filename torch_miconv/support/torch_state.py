"""PyTorch's ambient state. Its private names stand in this folder's torch_*.py, and nowhere else."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = TypeVar("Function", bound=Callable[..., Any])

TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__

any_autocast_enabled = torch._C._is_any_autocast_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
without_autocast = torch._C._DisableAutocast
without_transforms = temporarily_clear_interpreter_stack
has_storage = torch._C._has_storage
has_bf16_dot = torch.cpu._is_avx512_bf16_supported
request_amx = torch.cpu._init_amx  # asks Linux for the use of the tiles; False if it or the processor says no
check_that = torch._assert
multiply_each, add_to_each, copy_each = torch._foreach_mul_, torch._foreach_add_, torch._foreach_copy_
stall_gpu = torch.cuda._sleep
cudnn_benchmark = torch._C._get_cudnn_benchmark
deterministic = torch._C._get_deterministic_algorithms
# The copy-on-write flag of its storage, which falls when anything asks for a pointer to write through.
is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def profiling() -> bool:
    return profiler._is_profiler_enabled


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """After the block, the bytes that it took and gave back, in order.

    The older profiler prints nothing, leaves GPUs alone, and does not count as `profiling`.
    """
    changes: list[int] = []
    native: Any = torch._C._profiler
    shapes = stack = flops = modules = False
    settings = (native.ProfilerState.CPU, shapes, True, stack, flops, modules, native._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(native.ProfilerConfig(*settings))
    try:
        yield changes
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    changes += (event.cpu_memory_usage() for event in sorted(events, key=lambda event: event.start_us()))


def lowering_for_compiler(tensor: torch.Tensor) -> bool:
    """Whether torch.compile is tracing the graph that its backend will get."""
    compiling = torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_exporting()
    return compiling and isinstance(tensor, FunctionalTensor)


def layout_check(tensors: Sequence[torch.Tensor], free: Iterable[int] = ()) -> Callable[..., bool]:
    """A native test that others have the same types, devices, dtypes, dispatch keys, sizes and strides.

    Those at the `free` places need only have the same rank.
    """
    sizes: list[Any] = [list(t.shape) for t in tensors]
    strides: list[Any] = [list(t.stride()) for t in tensors]
    for at in free:
        sizes[at] = strides[at] = [None] * tensors[at].dim()
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def allocator(like: torch.Tensor) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Makes uninitialised tensors beside `like`. Where it can, it skips the dispatcher, as Inductor does."""
    guards: Any = torch._C._dynamo.guards
    if not torch._C._is_torch_function_mode_enabled():
        if like.is_cpu:
            return guards._empty_strided_cpu
        if like.get_device() == torch._C._cuda_getDevice():
            return guards._empty_strided_cuda
    return lambda sizes, strides, dtype: like.new_empty_strided(sizes, strides, dtype=dtype)


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def constant_under_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


_listeners: dict[int, Callable[[], None]] = {}  # by thread


@contextlib.contextmanager
def capture_heard_by(listener: Callable[[], None]) -> Iterator[None]:
    _listeners[threading.get_ident()] = listener
    try:
        yield
    finally:
        del _listeners[threading.get_ident()]


@constant_under_dynamo
def capturing() -> bool:
    """Whether Dynamo is tracing for `fuse`, which wants to see stock code."""
    if listener := _listeners.get(threading.get_ident()):
        listener()
    return listener is not None


def may_capture() -> bool:
    """Whether nothing compiles, traces or watches this thread's calls."""
    return not (
        torch.compiler.is_compiling()
        or recording()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def records_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_be_checkpointed() -> bool:
    """A recomputation must save what its first run saved, so no plan may come or go between the two."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which fails if some are in use
            return False
    except RuntimeError:
        return True


def running_flop_registries() -> list[dict[Any, Any]]:
    """Each flop counter copies the table of formulas when it is made."""
    counters: Any = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


def under_transform() -> bool:
    """Whether forward-mode AD or a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def exporting_onnx() -> bool:
    """Dynamo hides this from the code that it traces, so our operators ask again as they decompose."""
    if torch.compiler.is_dynamo_compiling() or not recording():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def needs_stock_operators() -> bool:
    """Transforms would drop their tangents in ours, and ONNX has no form of them."""
    return under_transform() or exporting_onnx()


def compiling_ahead_of_time() -> bool:
    """Whether AOTInductor is running."""
    state = sys.modules.get("torch._inductor.virtualized")
    return state is not None and state.V.aot_compilation is True


def tf32_switched_on() -> bool:
    """`cudnn.allow_tf32` writes through to this setting, whereas reading it fails once both APIs are used."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def tf32_overridden() -> bool:
    """NVIDIA's libraries obey this variable, whatever the program asks of them."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def tf32_allowed() -> bool:
    return tf32_switched_on() and not tf32_overridden()


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def recording() -> bool:
    """Whether torch.jit.trace or a dispatch mode is watching. They see registered operators alone."""
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory is not its values: it is marked as negated or as all zero. A clone is not."""
    return tensor.is_neg() or tensor._is_zerotensor()


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a sparse or batched tensor, and for a subclass that computes by rules of its own."""
    return has_storage(tensor) and not dispatches_itself(tensor)


def is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and has_memory(value) and not value.is_nested


def dispatches_itself(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is not _NO_DISPATCH


def result_counts(name: str) -> set[int]:
    """How many results the overloads of an ATen operator have, an optional one counting as none."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return {
        sum(not isinstance(result.type, torch.OptionalType) for result in schema.returns)
        for schema in schemas
        if not any(argument.is_out for argument in schema.arguments)
    }


def hint(size: Any) -> int:
    """The value that a symbolic size had when it was traced, or 0 if it depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_native(function: Any) -> bool:
    """Whether it is the binding of an ATen operator."""
    spaces = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
    return (
        function is getattr(torch._C._VariableFunctions, function.__name__, None)
        or function.__module__ in spaces
    )


def flag_unwritten(tensor: torch.Tensor) -> None:
    """Raises RuntimeError for memory that PyTorch does not own alone: shared, mapped or NumPy's."""
    torch._lazy_clone(tensor)


def tensors_in(nested: object) -> list[torch.Tensor]:
    """Those in tuples, lists, dictionaries and whatever else is registered with PyTorch as a container."""
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, nested)


def skip_dispatcher(operator: Any, kernel: Callable[..., Any]) -> None:
    """Send Python's calls of an operator straight to its kernel, unless something watches or fakes them."""
    dispatched = operator._op
    operator._op = lambda *arguments: (dispatched if recording() else kernel)(*arguments)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preamble for torch.func, for callers that have ruled out a transform."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
