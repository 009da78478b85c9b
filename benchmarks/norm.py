"""The bandwidth of each norm's passes, as a share of a kernel copy measured in the same run.

    python benchmarks/norm.py [--device cpu] [--dtype float32] [--activation silu] [--shape 128,64,56,56]

Each figure counts the bytes that the passes must move, and includes their finishing kernels. Runs rotate
through input sets that together exceed the cache; on a GPU they replay as one CUDA graph.
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torch_miconv.chain import compute
from torch_miconv.chain.pooling import max_pool2d
from torch_miconv.chain.staging import Stage
from torch_miconv.passes.frame import Frame, is_channels_last
from torch_miconv.passes.norm import channel_sum, statistics_launch
from torch_miconv.problem.epilogue import Scalars

SHAPES = ((128, 256, 56, 56), (128, 64, 56, 56), (128, 1024, 14, 14), (128, 2048, 7, 7), (128, 512, 7, 7))
CPU_BATCH_DIVISOR = 16
ROTATED_BYTES = 200 << 20
REPEATS = 7

Job = Callable[[], object]


def seconds(jobs: Sequence[Job], on_gpu: bool) -> float:
    """The median time of one job."""

    def run_all() -> None:
        for job in jobs:
            job()

    run_all()
    times: list[float] = []
    if on_gpu:
        graph, rounds = torch.cuda.CUDAGraph(), max(1, 8 // len(jobs))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for _ in range(rounds):
                run_all()
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = [a.elapsed_time(b) / 1e3 / rounds for a, b in itertools.pairwise(events)]
    else:
        for _ in range(REPEATS):
            start = time.perf_counter()
            run_all()
            times.append(time.perf_counter() - start)
    return statistics.median(times) / len(jobs)


def cases(x: Tensor, residual: Tensor, dy: Tensor, mode: str) -> Iterator[tuple[str, int, Job]]:
    """Each case's name, how many full-size tensors it reads and writes, and its job."""
    vector = torch.ones(x.shape[1], device=x.device)
    scalars = Scalars(eps=1e-5)
    frame = Frame.of(x, is_channels_last(x))
    yield "sum", 1, functools.partial(channel_sum, x)
    yield "moments", 1, functools.partial(statistics_launch(frame), (x,), scalars)
    for suffix, added in (("", None), ("+add", residual)):
        extra = added is not None
        tail, settings = ["Add"] * extra + ["Activation"], {"mode": mode, "eps": scalars.eps}
        tensors = {"x": x, "scale": vector, "shift": vector} | ({"residual": residual} if extra else {})
        stage = Stage.of(["BatchNormInference", *tail], settings, None, frame.channels_last)
        given = tensors | {"mean": vector, "variance": vector}
        yield "apply" + suffix, 2 + extra, functools.partial(compute.forward, stage, given)
        stage, wanted = (
            Stage.of(["BatchNormTraining", *tail], settings, None, frame.channels_last),
            list(tensors),
        )
        forward = functools.partial(compute.forward, stage, tensors, wanted)
        yield "train" + suffix, 3 + extra, forward
        given = tensors | forward()
        saved = {name: given[name] for name in compute.kept(stage, given, wanted)}
        moved = 5 + extra + ("y" in saved) + ("residual" in saved)
        yield "back" + suffix, moved, functools.partial(compute.tail_backward, stage, saved, dy, wanted)
    own = {"mode": mode, "eps": scalars.eps, "norm_groups": math.gcd(32, x.shape[1]), "kind": "layer"}
    tensors = {"x": x, "scale": vector, "shift": vector}
    for name, op, ahead, back in (("group", "GroupNorm", 3, 5), ("layer", "ChannelNorm", 2, 3)):
        stage, wanted = Stage.of([op, "Activation"], own, None, frame.channels_last), list(tensors)
        yield name, ahead, (forward := functools.partial(compute.forward, stage, tensors, wanted))
        saved = tensors | {key: made for key, made in forward().items() if key != "y"}
        yield f"{name} back", back, functools.partial(compute.tail_backward, stage, saved, dy, wanted)


def check(x: Tensor, residual: Tensor, dy: Tensor, mode: str) -> None:
    """Compare the chain with a residual to PyTorch's operators in float32."""
    jobs = {name: job for name, _, job in cases(x, residual, dy, mode)}
    wide = x.detach().float().requires_grad_()
    vector = torch.ones(x.shape[1], device=x.device)
    normalized = torch.nn.functional.batch_norm(wide, None, None, vector, vector, training=True)
    y = getattr(torch.nn.functional, mode)(normalized + residual)
    (dx,) = torch.autograd.grad(y, wide, dy.float())
    for name, expected in (("train+add", y), ("back+add", dx)):
        error = (next(iter(jobs[name]().values())) - expected).norm() / expected.norm()
        if not error < 5e-3:
            raise SystemExit(f"{name} on {list(x.shape)} is wrong: relative error {error:.3g}")


def pooling(x: Tensor) -> Iterator[str]:
    """The times of a stem's max pooling, ours and PyTorch's."""

    def both_ways(pool: Callable[..., Tensor]) -> Tensor:
        leaf = x.detach().requires_grad_()
        y = pool(leaf, 3, 2, 1)
        return torch.autograd.grad(y, leaf, y)[0]

    pools = (max_pool2d, torch.nn.functional.max_pool2d)
    torch.testing.assert_close(*map(both_ways, pools))
    for name, run in (("forward", lambda pool: pool(x, 3, 2, 1)), ("with backward", both_ways)):
        ours, stock = (1e6 * seconds([functools.partial(run, pool)], x.is_cuda) for pool in pools)
        yield f"{name} {ours:.0f} (stock {stock:.0f})"


def copy_rate(device: str) -> float:
    """Bytes per second, read and written."""
    source = torch.ones(ROTATED_BYTES // (2 if device == "cuda" else 8), device=device)
    job = functools.partial(torch.neg, source, out=torch.empty_like(source))
    return 2 * source.nbytes / seconds([job], source.is_cuda)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--activation", choices=("relu", "silu", "hardswish", "gelu"), default="relu")
    parser.add_argument(
        "--shape", action="append", type=lambda text: tuple(map(int, text.split(","))), help="N,C,H,W"
    )
    given = parser.parse_args()
    on_gpu = given.device == "cuda"
    dtype = getattr(torch, given.dtype or ("bfloat16" if on_gpu else "float32"))
    shapes = given.shape or [(n if on_gpu else n // CPU_BATCH_DIVISOR, *rest) for n, *rest in SHAPES]
    ceiling = copy_rate(given.device)
    print(f"{given.device} {dtype} {given.activation}: µs, and share of a {ceiling / 1e9:.0f} GB/s copy")
    for row, (layout, shape) in enumerate(itertools.product(("NHWC", "NCHW"), shapes)):
        memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
        like = torch.empty(shape, device=given.device, dtype=dtype, memory_format=memory_format)
        first = [torch.randn_like(like) for _ in range(3)]
        copies = ([tensor.clone() for tensor in first] for _ in range(min(ROTATED_BYTES // like.nbytes, 63)))
        check(*first, given.activation)
        columns = list(zip(*(cases(*tensors, given.activation) for tensors in (first, *copies)), strict=True))
        if row == 0:
            print(" " * 20 + "".join(f"{column[0][0]:>13}" for column in columns))
        cells = []
        for column in columns:
            taken = seconds([job for _, _, job in column], on_gpu)
            cells.append(f"{taken * 1e6:8.1f} {column[0][1] * like.nbytes / taken / ceiling:4.0%}")
        print(f"{layout} {'x'.join(map(str, shape)):15}" + "".join(cells), flush=True)
    if not given.shape:
        stem = torch.randn(shapes[0][0], 112, 112, 64, device=given.device, dtype=dtype).movedim(-1, 1)
        print(f"max pool of {list(stem.shape)}: {', '.join(pooling(stem))}")


if __name__ == "__main__":
    main()
