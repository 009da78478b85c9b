"""A forward that only Dynamo can capture keeps the promises of one that is traced."""

import copy
import gc
import inspect
import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from graphs import Capture, has_stock_layers, operator_counts
from networks import FAMILIES, assert_same_state, is_fused, lively, operators, train_step
from reference import assert_close
from test_fuse import EDITS, Block, replicated
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import torch_miconv as mc
from torch_miconv.rewrite import capturing
from torch_miconv.rewrite.capture.survey import trace_with_tensors

OFFSET = 1.0


class Checked(Block):
    """The tracer refuses its first line."""

    def forward(self, x, gain=1):
        if x.dim() != 4:
            raise ValueError("expected images")
        return self.body(x, gain)

    def body(self, x, gain=1):
        return self.act(self.norm(self.conv(self.stem(x))) + x).cos() * gain + OFFSET


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = nn.Conv2d(4, 4, 1), inner

    def forward(self, x):
        return self.inner(self.first(x).relu() if x.dim() == 4 else x)


def both(stock, device="cpu"):
    stock = lively(stock).to(device, torch.float64)
    return mc.fuse(copy.deepcopy(stock)), stock, torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)


def with_forward(forward):
    return type("Model", (Checked,), {"forward": forward})()


@pytest.fixture
def pair(device):
    return both(Checked(), device)


def assert_trains_alike(model, stock, x):
    assert_close(train_step(model, x), train_step(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)


def test_it_runs_what_a_traced_forward_would(pair, attempts):
    model, stock, x = pair
    traced = mc.fuse(with_forward(Checked.body).to(x))
    for training in (True, False):
        assert_trains_alike(model.train(training), stock.train(training), x)
        train_step(traced.train(training), x)
        assert operators(model, x) == operators(traced, x)
        stock(x)
    assert attempts == ["Checked"] * 2


def test_a_model_that_traces_never_meets_dynamo(attempts):
    model, _, x = both(Block())
    with model.norm.register_forward_hook(lambda *args: None):
        model(x)
    assert is_fused(model, x) and not attempts


QUICK_EDITS = ("new_parameter", "slope", "instance_forward", "forward_hook")


@pytest.mark.parametrize(
    "edit", [name if name in QUICK_EDITS else pytest.param(name, marks=pytest.mark.slow) for name in EDITS]
)
def test_results_follow_an_edit(pair, edit):
    assert_trains_alike(*pair)
    for each in pair[:2]:
        EDITS[edit](each)
    assert_trains_alike(*pair)
    assert_trains_alike(*pair)


@pytest.mark.parametrize(
    "edit", ["global", "code", "defaults", "class", "function", "storage", "global_hook"]
)
def test_results_follow_an_edit_from_outside(pair, edit, monkeypatch, request):
    assert_trains_alike(*pair)
    if edit == "global":
        monkeypatch.setitem(globals(), "OFFSET", 5.0)
    elif edit == "code":
        monkeypatch.setattr(Checked.forward, "__code__", (lambda self, x, gain: self.conv(x)).__code__)
    elif edit == "defaults":
        monkeypatch.setattr(Checked.forward, "__defaults__", (3,))
    elif edit == "class":
        monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, x: x * 3)
    elif edit == "function":
        monkeypatch.setattr(F, "leaky_relu", lambda x, *settings: x * 3)
    elif edit == "storage":
        for each in pair[:2]:
            each.conv.weight.data = each.conv.weight.data * 2
    else:
        hook = nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2)
        request.addfinalizer(hook.remove)
    assert_trains_alike(*pair)


def test_fusion_resumes_when_a_hook_goes(pair, attempts):
    model, _, x = pair
    seen = []
    model(x)
    with model.stem[1].register_forward_hook(lambda *args: seen.append(1)):
        model(x)
        assert seen == [1] and "Checked holds a module that has a hook" in mc.report(model)
    assert is_fused(model, x) and attempts == ["Checked"]


@torch.no_grad()
def test_a_frozen_model_follows_its_weights(pair):
    model, stock, x = mc.fuse(pair[0].eval(), freeze=True), pair[1].eval(), pair[2]
    for _ in range(4):
        assert_close(model(x), stock(x), 1e-10)
        for each in (model, stock):
            each.conv.weight.data.mul_(2)
    assert "; frozen" in mc.report(model)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_uses_its_own_modules(pair, duplicate):
    assert_trains_alike(*pair)
    model, stock = duplicate(pair[0]), duplicate(pair[1])
    model.act.negative_slope = stock.act.negative_slope = 0.7
    assert_trains_alike(model, stock, pair[2])
    assert is_fused(model, pair[2])


@torch.no_grad()
def test_replicas_use_their_own_weights_and_share_a_capture(pair, attempts):
    model, stock, x = pair[0].eval(), pair[1].eval(), pair[2]
    for _ in range(4):
        assert_close(replicated(model)(x), replicated(stock)(x), 1e-10)
        for each in (model, stock):
            each.conv.weight.mul_(2)
    assert len(attempts) == 1


@pytest.mark.parametrize("grad", [False, True])
def test_a_capture_keeps_neither_model_nor_input_alive(grad):
    model, _, x = both(Checked())
    with torch.set_grad_enabled(grad):
        model(x)
    references = list(map(weakref.ref, (x, model, model.conv.weight)))
    del x
    gc.collect()
    assert references[0]() is None
    del model
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_threads_share_captures(pair, attempts):
    model, stock, x = pair[0].eval(), pair[1].eval(), pair[2]
    inputs = [torch.randn(2, 4, 5, 5 + turn % 3).to(x) for turn in range(24)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(model.__call__), inputs))
    for given, y in zip(inputs, outputs, strict=True):
        assert_close(y, stock(given), 1e-10)
    assert attempts == ["Checked"] * 2


def test_new_sizes_need_one_more_capture(pair, attempts):
    model, stock, x = pair
    for sizes in ((3, 5, 5), (2, 6, 6), (7, 4, 9), (4, 8, 3), (3, 5, 5)):
        assert_trains_alike(model, stock, torch.randn(sizes[0], 4, *sizes[1:]).to(x))
    assert attempts == ["Checked"] * 2


@torch.no_grad()
def test_each_path_is_captured_for_all_sizes_at_the_second(monkeypatch):
    from torch_miconv.rewrite.capture import dynamo

    for_all, capture = [], dynamo.capture
    monkeypatch.setattr(dynamo, "capture", lambda *given: for_all.append(given[1]) or capture(*given))
    model, stock, _ = both(
        with_forward(lambda self, x, path: self.conv(x) * len(path) if x.dim() == 4 else x)
    )
    for side in (5, 6, 7, 8):
        for path in ("a", "bb", "ccc"):
            x = torch.randn(2, 4, side, side).double()
            assert_close(model(x, path), stock(x, path), 1e-10)
    assert for_all == [False] * 3 + [True] * 3 and gc.isenabled()


def test_the_size_at_which_stock_changes_its_kernel_needs_no_capture(device, attempts):
    model, stock, _ = (each.float() for each in both(Checked().eval(), device))
    for size in (4, 8, 80):
        x = torch.randn(1, 4, size, size, device=device)
        assert_close(model(x), stock(x), 1e-5)
    assert attempts == ["Checked"] * 2


def test_reading_a_shape_ends_no_chain(device, attempts):
    def forward(self, x, parts):
        y = self.stem(x)
        y = F.avg_pool2d(y, 2) if x.dim() == 4 else y
        z = self.conv(y)
        shape, count = z.shape, z.numel()
        return z.relu().flatten(2).reshape(shape) / count + max(shape[3], 3) % parts, shape

    model, stock, x = both(with_forward(forward), device)
    for height, width, parts in ((5, 5, 2), (8, 10, 3), (12, 14, 4)):
        given = torch.randn(2, 4, height, width).to(x)
        (y, shape), expected = model(given, parts), stock(given, parts)
        assert_close(y, expected[0], 1e-10)
        assert shape == expected[1] and "aten::relu" not in operators(model, given, parts)
        stock(given, parts)
    assert attempts == ["Model"] * 2


@pytest.mark.parametrize(("gains", "fused"), [(range(2, 9), True), ([0.5, 1.5, 2.5, 3.5, 4.5], False)])
def test_a_number_that_always_changes_is_not_captured_each_time(pair, attempts, gains, fused):
    model, stock, x = pair
    for gain in gains:
        assert_close(model(x, gain), stock(x, gain), 1e-10)
    assert attempts == ["Checked"] * 2
    assert ("keeps changing" not in mc.report(model)) == fused


def test_an_attribute_that_always_changes_is_not_captured_each_time(pair, attempts, monkeypatch):
    monkeypatch.setattr(capturing, "CAPTURES_PER_KIND", 2)
    for slope in (0.1, 0.2, 0.3, 0.4):
        pair[0].act.negative_slope = pair[1].act.negative_slope = slope
        assert_trains_alike(*pair)
    assert attempts == ["Checked"] * 2 and "keeps changing" in mc.report(pair[0])


def test_a_cache_by_size_ends_the_captures_of_all_that_hold_it(attempts):
    def forward(self, x):
        if self.size != x.shape:
            self.size, self.grid = x.shape, torch.arange(x.shape[-1])
        return self.stem(x) + self.grid

    inner = with_forward(forward)
    inner.size = None
    model, stock, x = both(Outer(inner))
    for width in (5, 5, 5, 4, 4, 3, 2, 5):
        assert_trains_alike(model, stock, x[..., :width].clone())
    assert attempts == ["Outer"] * 2 and "changes its own settings" in mc.report(model)


@torch.no_grad()
@pytest.mark.parametrize("by_size", [pytest.param(False, marks=pytest.mark.slow), True])
def test_no_capture_is_wasted_on_a_cache_that_each_size_refills(attempts, by_size):
    class Caching(Outer):
        key = None

        def forward(self, x):
            if self.key != (key := x.shape if by_size else x.dtype):
                self.key = key
            return self.inner(self.first(x))

    model, stock, x = both(Caching(Checked()).eval())
    for width in (5, 5, 4, 4, 3, 2):
        assert_close(model(x[..., :width].clone()), stock(x[..., :width].clone()), 1e-10)
    assert attempts == ["Caching", "Caching", "Checked" if by_size else "Caching"]


def test_a_failure_is_not_repeated_where_it_happened(attempts, capsys):
    def forward(self, x):
        print("called")
        return self.act(self.norm(self.conv(x)))

    model, stock, x = both(Outer(Outer(with_forward(forward))))
    for _ in range(3):
        assert_trains_alike(model, stock, x)
    assert capsys.readouterr().out == "called\n" * 6
    assert attempts == ["Outer"] and "Model stops Dynamo, in forward" in mc.report(model)


@torch.no_grad()
def test_a_large_child_in_a_loop_is_captured_once(attempts):
    class Tiled(Outer):
        def forward(self, x):
            return torch.cat([self.inner(x[at : at + 1].clone()) for at in range(len(x))])

    model, stock, x = both(Tiled(Outer(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(8))))))
    for _ in range(2):
        assert_close(model(x), stock(x), 1e-10)
    assert attempts == ["Tiled", "Outer"]


@torch.no_grad()
def test_a_loop_is_known_before_its_second_turn_unless_it_picks_other_children(attempts):
    class Frames(Outer):
        def forward(self, x):
            return torch.cat([self.inner(x[at : at + 1].clone()) for at in range(len(x))])

    class Levels(nn.ModuleList):
        def forward(self, x):
            for at in range(x.dim() - 2):
                x = self[at].inner(x)
            return x

    def large():
        return Outer(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(7))))

    for root in (Frames(large()), Levels([Outer(large()), Outer(large())])):
        model, stock, x = both(root)
        assert_close(model(x[:1]), stock(x[:1]), 1e-10)
    assert attempts == ["Frames", "Outer", "Levels"]


@torch.no_grad()
def test_like_calls_in_a_capture_are_told_apart_by_mode_and_by_type(device):
    def forward(self, x):
        first, second = self.conv(x), self.conv(x)
        first.transpose_(0, 1)
        with torch.autocast(device, torch.bfloat16):
            third = self.conv(x)
        whole = x.int()
        results = first, second, self.conv(x), third, whole * 2, whole * 2.0, x[x > 0], x[x < 0]
        return [torch.zeros(each.shape, dtype=each.dtype) for each in results[1:-2]], first, results[-2:]

    model, stock, x = (each.float() for each in both(with_forward(forward), device))
    torch.testing.assert_close(model(x), stock(x))
    assert "branches" not in mc.report(model) and "Dynamo" not in mc.report(model)


def test_a_rank_that_changes_in_place_is_seen():
    def forward(self, x):
        (y := self.stem(x)).unsqueeze_(0)
        return y * y.dim() if x.dim() == 4 else y

    model, stock, x = both(with_forward(forward))
    assert_trains_alike(model, stock, x)
    assert "rank in place" in mc.report(model)


def test_bad_input_raises_as_in_stock_and_leaves_no_mark(pair, caplog):
    model, stock, x = pair
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    try:
        with pytest.raises(ValueError, match="expected images"):
            model(x[0])
        with pytest.raises(RuntimeError, match="channels"):
            model(x[:, :3])
    finally:
        logger.removeHandler(caplog.handler)
    assert_trains_alike(model, stock, x)
    assert is_fused(model, x) and not any(each.levelno >= logging.WARNING for each in caplog.records)


def test_an_error_in_a_graph_leaves_its_modes():
    def forward(self, x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.act(self.norm(self.conv(x)))[index]

    model, _, x = both(with_forward(forward))
    assert is_fused(model, x, torch.tensor([0]))
    with pytest.raises(IndexError):
        model(x, torch.tensor([9]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_handler_catches_an_error_that_depends_on_values():
    def forward(self, x, index):
        y = self.act(self.norm(self.conv(x)))
        try:
            with torch.no_grad():
                return y[index]
        except IndexError:
            return y

    model, stock, x = both(with_forward(forward))
    for index in map(torch.tensor, ([0], [9])):
        assert_close(model(x, index), stock(x, index), 1e-10)
    assert "inside a `try`" in mc.report(model)


def test_an_assertion_on_values_raises_its_own_error():
    def forward(self, x):
        assert x.min() >= 0, "negative"
        return self.stem(x)

    forward.__code__ = compile(inspect.getsource(forward).strip(), __file__, "exec").co_consts[
        0
    ]  # not pytest's
    model, _, x = both(with_forward(forward))
    model(x.abs())
    with pytest.raises(AssertionError, match="negative"):
        model(x)


def test_a_list_that_forward_edits_is_edited(device):
    def forward(self, x, cache):
        y = self.act(self.norm(self.conv(x if cache[0] is None else x + cache[0])))
        cache[0] = self.latest = y
        return y

    (model, stock, x), caches = both(with_forward(forward), device), ([None], [None])
    for _ in range(4):
        y = model(x, caches[0])
        assert_close(y, stock(x, caches[1]), 1e-10)
        assert y is caches[0][0] is model.latest
    assert is_fused(model, x, caches[0])


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpoints_around_and_inside_a_capture(device, reentrant):
    class Saving(Outer):
        def forward(self, x):
            return checkpoint(self.inner, self.first(x), use_reentrant=reentrant)

    model, stock, x = both(Saving(Checked()), device)
    for width in (5, 4):
        assert_trains_alike(model, stock, x[..., :width].clone())
    assert is_fused(train_step, model, x)


def test_autocast_and_inference_mode_are_followed(device):
    model, stock, x = (each.float() for each in both(Checked().eval(), device))
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast(device, torch.bfloat16)):
        with mode:
            y, expected = model(x), stock(x)
            assert is_fused(model, x)
        assert (y.dtype, y.requires_grad, y.is_inference()) == (
            expected.dtype, expected.requires_grad, expected.is_inference()
        )  # fmt: skip
        assert_close(y, expected, 2e-2 if y.requires_grad else 1e-5)


@pytest.mark.parametrize("route", ["compile", "export", "strict export", "jit.trace", "vmap"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_other_tools_take_a_model_that_has_been_captured(pair, route, attempts):
    model, stock, x = pair[0].eval(), pair[1].eval(), pair[2]
    model(x)
    if route == "compile":
        torch.compiler.reset()
        run = torch.compile(model, backend=(backend := Capture(lower=True)), fullgraph=True)
    elif route == "jit.trace":
        run = torch.jit.trace(model, x, check_trace=False)
    elif route == "vmap":
        run = lambda x: torch.vmap(model)(x[None])[0]  # noqa: E731
    else:
        program = torch.export.export(model, (x,), strict=route != "export")
        assert operator_counts(program.graph)["miconv.chain"]
        run = program.module()
    assert_close(run(x.cos()), stock(x.cos()), 1e-10)
    assert route != "compile" or not has_stock_layers(backend.counts())
    assert is_fused(model, x) and attempts == ["Checked"]


def test_it_trains_under_ddp(tmp_path):
    model, stock, x = both(Checked())
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            assert_trains_alike(parallel, stock, x)
        assert is_fused(parallel, x)
    finally:
        torch.distributed.destroy_process_group()


def test_layers_are_traced_into_functions():
    layers = (
        parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), nn.GroupNorm(2, 4), nn.LayerNorm(5), nn.RMSNorm(5),
        nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Linear(12, 3), nn.Identity(), nn.Dropout(),
    )  # fmt: skip
    model, stock, x = both(nn.Sequential(*layers))
    calls = [node.target for node in trace_with_tensors(model).graph.nodes if node.op == "call_function"]
    assert calls == [
        torch._weight_norm, F.conv2d, F.group_norm, F.layer_norm, F.rms_norm, F.interpolate, F.pad, F.linear,
        F.dropout,
    ]  # fmt: skip
    assert_trains_alike(model, stock, x)
    with parametrize.cached(), torch.no_grad():
        before = model.eval()(x)
        model[0].parametrizations.weight.original1.neg_()
        assert torch.equal(model(x), before)


@pytest.mark.parametrize("tracking", [False, True])
def test_an_instance_norm_is_captured_with_its_neighbours(device, attempts, tracking):
    norm = nn.InstanceNorm2d(4, affine=True, track_running_stats=tracking)
    model, stock, x = both(nn.Sequential(nn.Conv2d(4, 4, 1), norm, nn.ReLU()), device)
    assert_trains_alike(model, stock, x)
    assert attempts == ["Sequential"] and "branches" not in mc.report(model)
    assert_trains_alike(model, stock, x[0])


def test_a_graph_module_is_fused_with_its_copies_and_follows_its_graph(device):
    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)

    model, stock, x = both(fx.symbolic_trace(with_forward(forward)), device)
    assert_trains_alike(model, stock, x)
    for each in (model, stock):
        each.graph.find_nodes(op="call_module", target="act")[0].target = "norm"
        each.recompile()
    assert_trains_alike(model, stock, x)
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each(x), stock(x), 1e-10)
        assert is_fused(each, x) and isinstance(each, fx.GraphModule)
    with mc.reverted(model):
        assert b"miconv" not in pickle.dumps(model)
    assert is_fused(model, x) and not is_fused(mc.revert(model), x)


def test_a_feature_extractor_is_fused_in_both_modes():
    extract = torchvision.models.feature_extraction.create_feature_extractor
    stock = extract(lively(FAMILIES["resnet"]()).double(), ["layer1"])
    model, x = mc.fuse(copy.deepcopy(stock)), torch.randn(2, 3, 16, 16).double()
    for training in (False, True):
        assert_close(model.train(training)(x)["layer1"], stock.train(training)(x)["layer1"], 1e-10)
        assert is_fused(model, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_through_a_hook_is_captured_until_another_hook_comes(device, attempts):
    model, stock, x = both(Block(), device)
    for each in (model, stock):
        nn.utils.weight_norm(each.conv)
    for _ in range(3):
        assert_trains_alike(model, stock, x)
        assert_close(model.conv.weight, stock.conv.weight, 1e-12)
        for each in (model, stock):
            each.conv.weight_g.data.mul_(1.5)
    assert is_fused(model, x) and attempts == ["Block"]
    stock(x)
    for each in (model, stock):
        each.conv.register_forward_pre_hook(lambda module, args: args[0].sin())
    assert_trains_alike(model, stock, x)


def test_a_scriptable_type_check_is_captured_for_each_answer(device, attempts):
    def forward(self, x, skip=None):
        is_image = torch.jit.isinstance(skip, torch.Tensor) and skip.dim() == x.dim()
        return self.body(x + skip if is_image else x)

    model, stock, x = both(with_forward(forward), device)
    for skip in (x.sin(), None, 3):
        assert_close(model(x, skip), stock(x, skip), 1e-10)
        assert is_fused(model, x, skip) and "stops Dynamo" not in mc.report(model)
    assert set(attempts) == {"Model"}


def test_instance_norms_are_captured_below_a_forward_that_dynamo_cannot_take(device):
    inner = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU()))
    model, stock, x = both(nn.Sequential(inner, nn.Conv2d(4, 4, 1)), device)
    model[1].register_forward_hook(lambda *args: None)
    assert_trains_alike(model, stock, x)
    assert not {"aten::instance_norm", "aten::relu"} & set(operators(model, x))
