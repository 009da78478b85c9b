"""The rest of PyTorch, on converted and fused models. Each feature must give what it gives on stock."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import assert_same_state, flattened, lively, operators, train_step
from reference import assert_close, reference
from test_fuse import Block
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torch_miconv as mc

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[mc.convert, mc.fuse])
def rewrite(request):
    return request.param


@pytest.fixture
def pair(device, rewrite):
    stock = lively(Block()).to(device, torch.float64)
    return rewrite(copy.deepcopy(stock)), stock, torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)


def loss_of(model):
    return lambda parameters, x: func.functional_call(model, parameters, (x,)).square().sum()


def parameters_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def ensemble(model, x):
    stacked = {name: torch.stack((value, 2 * value)) for name, value in parameters_of(model).items()}
    return func.vmap(loss_of(model), (0, None))(stacked, x)


def batched_backward(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x), x, torch.stack((x.cos(), x.sin())), is_grads_batched=True)


def transformed_backward(transform, model, x):
    """The forward pass is an ordinary one."""
    y = model(x := x.clone().requires_grad_())
    return transform(lambda v: torch.autograd.grad(y, (x, model.conv.weight), v)[0], y.detach())


TRANSFORMS = {
    "grad": lambda m, x: func.grad(loss_of(m))(parameters_of(m), x),
    "vmap": lambda m, x: func.vmap(m)(x[:, None]),
    "ensemble": ensemble,
    "per_sample": lambda m, x: func.vmap(func.grad(loss_of(m)), (None, 0))(parameters_of(m), x[:, None]),
    "jvp": lambda m, x: func.jvp(m, (x,), (x.cos(),))[1],
    "jvp_of_weights": lambda m, x: func.jvp(lambda p: loss_of(m)(p, x), *[(parameters_of(m),)] * 2)[1],
    "hessian_product": lambda m, x: func.jvp(func.grad(lambda x: m(x).sin().sum()), (x,), (x.cos(),))[1],
    "jacrev": lambda m, x: func.jacrev(m)(x[:1, :, :2, :2]),
    "dual": dual,
    "batched_backward": batched_backward,
    "vmap_of_backward": functools.partial(
        transformed_backward, lambda f, v: func.vmap(f)(torch.stack((v, -v)))
    ),
    "dual_backward": functools.partial(transformed_backward, dual),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_stock_values(pair, name):
    result, expected = (flattened(tree_leaves(TRANSFORMS[name](m.eval(), pair[2]))) for m in pair[:2])
    assert expected.abs().sum() > 0
    assert_close(result, expected, 1e-10)


def test_forward_mode_in_training_moves_the_statistics(pair):
    model, stock, x = pair
    assert_close(dual(model, x), dual(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)


SELECTIVE = functools.partial(
    create_selective_checkpoint_contexts, lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE
)


@pytest.mark.parametrize(
    "settings",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}],
    ids=["reentrant", "plain", "selective"],
)
def test_gradient_checkpointing(pair, settings):
    gradients = []
    for model in pair[:2]:
        x = pair[2].clone().requires_grad_()
        checkpoint(model, x, **settings).square().sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients, 1e-10)
    assert_close(*(flattened(p.grad for p in model.parameters()) for model in pair[:2]), 1e-10)


def test_the_gradient_scaler_skips_an_overflow_and_then_steps(device, rewrite):
    stock = lively(Block()).to(device)
    model, x = rewrite(copy.deepcopy(stock)), torch.randn(3, 4, 5, 5, device=device)
    start, scales = flattened(stock.parameters()), []
    for each in (model, stock):
        scaler, optimizer = (
            torch.GradScaler(device, 2.0**30, backoff_factor=2.0**-22),
            torch.optim.SGD(each.parameters(), 0.1),
        )
        for _ in range(2):
            with torch.autocast(device, torch.float16):
                loss = each(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scales.append(scaler.get_scale())
    assert scales == [256.0] * 4
    assert_close(flattened(model.parameters()) - start, flattened(stock.parameters()) - start, 5e-2)


def test_inference_mode_and_then_training(pair):
    model, stock, x = pair
    with torch.inference_mode():
        assert_close(y := model(x), stock(x), 1e-10)
    assert y.is_inference()
    assert_close(train_step(model, x), train_step(stock, x), 1e-10)
    assert_same_state(model, stock, 1e-10)


def test_a_model_made_on_the_meta_device(device, rewrite):
    with torch.device("meta"):
        model = rewrite(Block())
        y = train_step(model, torch.empty(2, 4, 5, 5))
    assert y.is_meta and y.shape == (2, 4, 5, 5) and model.conv.weight.grad.is_meta
    stock, x = lively(Block()).to(device), torch.randn(2, 4, 5, 5, device=device)
    model.to_empty(device=device).load_state_dict(stock.state_dict())
    with torch.device(device):
        assert any(name.startswith("miconv::") for name in operators(model.eval(), x))
        assert_close(model(x), reference(stock.eval(), x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "apply",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm,
     nn.utils.spectral_norm, functools.partial(prune.l1_unstructured, name="weight", amount=0.5)],
)  # fmt: skip
def test_reparametrized_weights_train(device, rewrite, apply):
    models, x = [], torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)
    for finish in (rewrite, lambda model: model):
        torch.manual_seed(0)
        models.append(model := lively(Block()).to(device, torch.float64))
        apply(model.stem[0])
        optimizer = torch.optim.SGD(finish(model).parameters(), 0.1)
        for _ in range(2):
            train_step(model, x, optimizer)
    assert_same_state(*models, 1e-10)
    assert not any("aten::conv" in name for name in operators(models[0], x))


def test_the_profiler_names_the_solver_and_direction(pair):
    model, _, x = pair
    with mc.options(solvers=["naive"]):
        names = operators(train_step, model, x)
    assert {f"miconv::naive.{way}" for way in ("forward", "backward_data", "backward_weights")} <= set(names)


def test_threads_share_a_model_from_its_first_call(pair):
    model, stock = pair[0].eval(), pair[1].eval()
    inputs = [torch.randn(1, 4, 3 + index % 5, 4).to(pair[2]).requires_grad_() for index in range(24)]

    def both_ways(each, x):
        return flattened([y := each(x), *torch.autograd.grad(y.square().sum(), x)])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(functools.partial(both_ways, model), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_close(result, both_ways(stock, x), 1e-10)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers_run_a_model_that_the_parent_has_run(rewrite):
    model, images = rewrite(lively(Block()).eval()).requires_grad_(False), torch.randn(4, 4, 32, 32)
    expected = model(images)
    loader = torch.utils.data.DataLoader(
        images, 2, num_workers=2, collate_fn=lambda batch: model(torch.stack(batch)),
        multiprocessing_context="fork", timeout=100,
    )  # fmt: skip
    assert_close(torch.cat(list(loader)), expected)


@needs_gpu
@pytest.mark.parametrize("rewrite", [mc.convert, mc.fuse, functools.partial(mc.fuse, freeze=True)])
@torch.no_grad()
def test_a_cuda_graph_captures_the_first_call(rewrite):
    stock = lively(Block()).cuda().eval()
    model, x = rewrite(copy.deepcopy(stock)), torch.zeros(3, 4, 11, 13, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), mc.options(find="measure"):
        y = model(x)
    assert_close(model(x.normal_()), reference(stock, x))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y, reference(stock, x))


@needs_gpu
def test_a_cuda_graph_captures_a_training_step():
    stock = lively(Block()).cuda()
    model, x = mc.fuse(copy.deepcopy(stock)), torch.zeros(3, 4, 9, 10, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (model(x) - 1).square().mean().backward()
    for _ in range(2):
        x.normal_()
        graph.replay()
        stock.zero_grad()
        train_step(stock, x)
        assert_same_state(model, stock, 1e-4)


@needs_gpu
def test_kernels_run_on_the_current_cuda_stream(rewrite):
    stock = lively(Block()).cuda()
    model, source = rewrite(copy.deepcopy(stock)), torch.randn(3, 4, 5, 5, device="cuda")
    x = torch.zeros_like(source)
    train_step(copy.deepcopy(model), x)  # builds the kernels, which would outlast the stall
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now find zeros
        y = train_step(model, x.copy_(source))
    torch.cuda.synchronize()
    assert_close(y, train_step(stock, source), 1e-4)
    assert_same_state(model, stock, 1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(rewrite):
    stock = lively(Block()).to("cuda:1")
    model, x = rewrite(copy.deepcopy(stock)), torch.randn(3, 4, 5, 5, device="cuda:1")
    assert_close(train_step(model, x), train_step(stock, x), 1e-4)
    assert_same_state(model, stock, 1e-4)
    assert torch.cuda.current_device() == 0
