"""Looks for cliffs: times random layers on the CPU, awkward ones included, against stock PyTorch.

Each figure is stock's least time over ours. With one thread the clock is the thread's own, which other work
on the machine disturbs less. The exit status is 1 if a result is wrong or a figure stays under --least.
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from layer_list import describe

from torch_miconv.conv.autograd import Call, compute
from torch_miconv.problem import Direction, Problem
from torch_miconv.problem.device import Device
from torch_miconv.problem.edge_shapes import conv
from torch_miconv.problem.geometry import Geometry
from torch_miconv.selection import database
from torch_miconv.selection.candidates import offers
from torch_miconv.selection.options import current_options
from torch_miconv.selection.timing import random_inputs
from torch_miconv.solvers.stock import stock_sums
from torch_miconv.support.accuracy import error_bound, relative_error

KINDS = ("dense", "pointwise", "one_pixel", "stem", "head", "grouped", "depthwise", "blur", "long_stride")
CPU = torch.device("cpu")
_MOST_FLOPS, _MOST_ELEMENTS = 6e8, 3e6


def _spread(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())


def _draw(rng: random.Random, kind: str) -> Geometry:
    axes = rng.choice((1, 2, 2, 3))
    c, k = (rng.choice((8 * _spread(rng, 1, 64), _spread(rng, 5, 300))) for _ in range(2))
    size = [_spread(rng, 4, (60000, 400, 48)[axes - 1])] * axes
    size[-1] += rng.choice((0, 0, 1, 5))
    filter_ = (rng.choice(((3, 3, 4, 5, 7, 11, 31), (2, 3, 3, 3, 4, 5, 7), (2, 3, 3, 5))[axes - 1]),) * axes
    groups, stride = 1, rng.choice((1, 1, 1, 2, 2, 3))
    dilation = rng.choice((1, 1, 1, 2, 3, 6)) if stride == 1 else 1
    if kind in ("pointwise", "one_pixel") or (kind == "head" and rng.random() < 0.4):
        filter_, stride = (1,) * axes, rng.choice((1, 1, 1, 2))
    if kind == "one_pixel":
        size, c, k, stride = [1] * axes, _spread(rng, 4, 2048), _spread(rng, 4, 2048), 1
    elif kind == "stem":
        c = rng.randint(1, 4)
    elif kind == "head":
        k = rng.randint(1, 6)
    elif kind == "grouped":
        groups = _spread(rng, 2, 32)
        c, k = (groups * _spread(rng, 2, 32) for _ in range(2))
    elif kind == "depthwise":
        groups, k = c, c * rng.choice((1, 1, 1, 2))
    elif kind == "blur":
        groups = c = k = rng.randint(1, 4)
        taps, along = _spread(rng, 3, (255, 65, 9)[axes - 1]), rng.randrange(axes + 1)
        filter_ = tuple(taps if along in (axis, axes) else 1 for axis in range(axes))
    elif kind == "long_stride":
        c, stride, dilation = rng.choice((1, 2, 3, c)), _spread(rng, 4, (512, 32, 8)[axes - 1]), 1
        filter_ = (stride * rng.choice((1, 2, 4 if axes == 1 else 1)),) * axes
    padding = tuple(rng.choice((1, 1, 0)) * (r - 1) * dilation // 2 for r in filter_)
    size = [max(h, (r - 1) * dilation + 1) for h, r in zip(size, filter_, strict=True)]
    return conv(rng.choice((1, 1, 2, 4, 8, 32)), c, k, size, filter_, stride, padding, dilation, groups)


def problems(count: int, seed: int, dtype: torch.dtype) -> Iterator[tuple[str, Problem]]:
    """Each of `count` shapes in one layout and all three directions."""
    rng = random.Random(seed)
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        while True:
            g = _draw(rng, kind)
            largest = max(map(math.prod, (g.x_shape, g.w_shape, g.y_shape)))
            if g.flops <= _MOST_FLOPS and largest <= _MOST_ELEMENTS:
                break
        last = rng.random() < 0.5
        for direction in Direction:
            yield kind, Problem.dense(direction, g, dtype, Device.of(CPU), last)


def _speed(stock: Callable[[], object], ours: Callable[[], object], rounds: int) -> tuple[float, float]:
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    least = [math.inf, math.inf]
    for _ in range(rounds):
        for index, side in enumerate((stock, ours)):
            start = clock()
            side()
            least[index] = min(least[index], clock() - start)
    return least[0] / least[1], least[1]


def measure(problem: Problem, least: float) -> tuple[float, float]:
    """The figure and our seconds. A wrong result has the figure 0."""
    operands = random_inputs(problem, CPU)
    call = Call(problem.direction, problem.geometry, problem.channels_last, current_options())
    like = torch.empty_strided(problem.shapes[2], problem.result_strides, dtype=problem.dtype)
    stock = stock_sums(*call[:3], like=like)
    sides = (lambda: stock(*operands), lambda: compute(call, *operands))
    result, bound = sides[1](), error_bound(problem.dtype, False)
    if not relative_error(result, sides[0]()) <= bound:  # either may be at fault: float64 decides
        exact = stock_sums(*call[:3])(*(operand.double() for operand in operands))
        if not relative_error(result, exact) <= bound:
            return 0.0, 0.0
    speed, seconds = _speed(*sides, rounds=2)
    return (speed, seconds) if speed > 1.5 * least else _speed(*sides, rounds=15)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--least", type=float, default=0.7, help="list the layers under this figure")
    arguments = parser.parse_args()
    if arguments.shapes < 1:
        parser.error("--shapes must be at least 1")
    speeds: dict[str, list[float]] = {}
    with database.ignored():
        for kind, problem in problems(arguments.shapes, arguments.seed, getattr(torch, arguments.dtype)):
            speed, seconds = measure(problem, arguments.least)
            speeds.setdefault(kind, []).append(speed)
            if not speed or speed < arguments.least:
                g, layout = problem.geometry, "last" if problem.channels_last else "first"
                figure = f"{speed:.2f}x {seconds * 1e6:7.0f} us" if speed else "WRONG"
                layer = f"{describe(g)} p{max(g.pad_low)} {layout} {problem.direction}"
                print(f"{figure}  {layer}  {offers(problem, current_options())[0]}", flush=True)
    for kind, each in speeds.items():
        under = f"{sum(speed < arguments.least for speed in each)} of {len(each)} under"
        print(f"{kind:12} median {statistics.median(each):.2f}x, worst {min(each):.2f}x, {under}")
    return int(any(not speed or speed < arguments.least for each in speeds.values() for speed in each))


if __name__ == "__main__":
    sys.exit(main())
