"""Runs one solver with one config, with every byte around its tensors and in its workspace poisoned."""

import contextlib
import functools
import itertools

import torch
from torch.overrides import TorchFunctionMode

from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.layout import dense_strides, extent

GUARD_BYTES = 1024
POISON = 0xFF  # a NaN in every floating-point type


def exact(direction, g, first, second):
    """One direction in float64, from the definition: a matrix product for each filter tap."""
    result = first.new_zeros(direction.by_role(g.x_shape, g.w_shape, g.y_shape)[2], dtype=torch.float64)
    x, w, y = direction.by_name(first.double(), second.double(), result)
    amounts = [(low, max(high, 0)) for low, high in zip(g.pad_low, g.pad_high, strict=True)]
    padded = torch.nn.functional.pad(x, [amount for pair in reversed(amounts) for amount in pair])
    x, w, y = (
        padded.unflatten(1, (g.groups, -1)),
        w.unflatten(0, (g.groups, -1)),
        y.unflatten(1, (g.groups, -1)),
    )
    for tap in itertools.product(*map(range, g.filter)):
        axes = zip(tap, g.dilation, g.output, g.stride, strict=True)
        window = x[..., *(slice(r * d, r * d + (p - 1) * u + 1, u) for r, d, p, u in axes)]
        if direction is Direction.FORWARD:
            y += torch.einsum("ngc...,gkc->ngk...", window, w[..., *tap])
        elif direction is Direction.BACKWARD_DATA:
            window += torch.einsum("ngk...,gkc->ngc...", y, w[..., *tap])
        else:
            w[..., *tap] = torch.einsum("ngc...,ngk...->gkc", window, y)
    if direction is Direction.BACKWARD_DATA:
        return padded[..., *(slice(low, low + h) for low, h in zip(g.pad_low, g.input, strict=True))]
    return result


@functools.lru_cache(400)
def sample(direction, geometry, device, integers=True):
    """Two operands that every dtype holds exactly, and their result in float64."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = direction.by_role(geometry.x_shape, geometry.w_shape, geometry.y_shape)[:2]
    if integers:
        operands = [
            torch.randint(-2, 3, s, generator=generator, device=device, dtype=torch.int8) for s in shapes
        ]
    else:
        operands = [torch.randn(s, generator=generator, device=device).bfloat16().half() for s in shapes]
    return *operands, exact(direction, geometry, *operands)


def strides_of(sizes, layout):
    """A layout is "first" or "last", for where the channels are, and perhaps a kind of view after a colon."""
    order, _, view = layout.partition(":")
    parent = list(sizes)
    if view in ("channels", "odd_channels"):  # a slice of a wider tensor
        parent[1] += 8 if view == "channels" else 3
    elif view == "time":  # or of a longer one
        parent[2:3] = [size + 8 for size in sizes[2:3]]
    elif view in ("crop", "step"):
        parent[2:] = [2 * size for size in sizes[2:]]
    strides = list(dense_strides(tuple(parent), order == "last"))
    if view == "step":
        strides[2:] = [2 * stride for stride in strides[2:]]
    elif view == "expanded":
        strides = [0] * len(sizes)
    elif view == "loose":  # the stride of an axis of size 1 means nothing
        strides = [7 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
    return tuple(strides)


def make_problem(direction, geometry, precision, device, layouts, **fields):
    """`precision` is the name of a dtype or "tf32". `layouts` are those of x, w and y."""
    shapes = direction.by_role(geometry.x_shape, geometry.w_shape, geometry.y_shape)
    first, second, result = direction.by_role(*layouts)
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    strides = strides_of(shapes[0], first), strides_of(shapes[1], second)
    last = result.startswith("last")
    return Problem(direction, geometry, dtype, device, *strides, last, tf32=precision == "tf32", **fields)


def all_configs(solver, problem):
    return list(dict.fromkeys([*solver.primary_configs(problem), *solver.spare_configs(problem)]))


def guarded(sizes, strides, dtype, device, offset=0):
    """A poisoned tensor in the middle of a poisoned buffer, and that buffer."""
    size_bytes = (offset + extent(sizes, strides)) * dtype.itemsize
    buffer = torch.full((size_bytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
    return buffer.view(dtype).as_strided(sizes, strides, GUARD_BYTES // dtype.itemsize + offset), buffer


def place(values, strides, problem):
    """The values laid out as the problem says, with NaN in every gap."""
    tensor, _ = guarded(values.shape, strides, problem.dtype, values.device, offset=int(not problem.aligned))
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    tensor[distinct] = values[distinct]
    return tensor


def operands(problem, first, second):
    return place(first, problem.first_strides, problem), place(second, problem.second_strides, problem)


class _PoisonedAllocations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "empty" in func.__name__:
            result, buffer = guarded(result.shape, result.stride(), result.dtype, result.device)
            self.buffers.append(buffer)
        return result


def run_guarded(launch, inputs, *scalars):
    with _PoisonedAllocations() as allocations:
        outputs = launch(inputs, *scalars)
    for buffer in allocations.buffers:
        guards = torch.cat((buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]))
        assert bool((guards == POISON).all()), "wrote outside an output or the workspace"
    return outputs


def run(solver, problem, config, inputs, *scalars):
    outputs = run_guarded(solver.prepare(problem, config), inputs, *scalars)
    if not problem.epilogue.destination_strides:
        result = outputs[0]
        assert (result.shape, result.stride(), result.dtype) == (
            problem.shapes[2],
            problem.result_strides,
            problem.dtype,
        )
    return outputs


def taken_out(tensor, buffer):
    """A copy of a guarded tensor that a launch has filled. Poisons it again, and checks all around it."""
    values = tensor.clone()
    tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]).fill_(-1)
    assert bool((buffer == POISON).all()), "wrote outside the destination"
    return values


def assert_equal(result, expected):
    """Says where the differences lie, which usually names the loop or tile at fault."""
    expected = expected.to(result.dtype)
    if not torch.equal(result, expected):
        wrong = (result != expected).nonzero()
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {list(result.shape)} differ ({int(result.isnan().sum())} NaN), within "
            f"{wrong.amin(0).tolist()}..{wrong.amax(0).tolist()}; "
            f"{at} is {result[at].item()}, not {expected[at].item()}"
        )


class Trials:
    """Many runs in one test. A wrong result does not stop the rest, and each failure names its run."""

    def __init__(self):
        self.count = 0
        self.failures = []

    @contextlib.contextmanager
    def __call__(self, solver, problem, config):
        self.count += 1
        name = f"{solver.name} {config}: {problem} strides={problem.first_strides},{problem.second_strides}"
        name += (
            " unaligned" * (not problem.aligned) + " tf32" * problem.tf32 + f" cores={problem.device.cores}"
        )
        if problem.epilogue != type(problem.epilogue)():
            name += f" {problem.epilogue}"
        try:
            yield
        except AssertionError as error:
            self.failures.append(f"{name}\n    {str(error).splitlines()[0]}")
        except Exception as error:
            error.add_note("\n".join([f"while running {name}", *self.failures[:5]]))
            raise

    def verdict(self):
        shown = self.failures[:: len(self.failures) // 8 + 1]
        if shown:
            raise AssertionError("\n".join([f"{len(self.failures)} of {self.count} runs failed:", *shown]))
        assert self.count, "nothing ran"
