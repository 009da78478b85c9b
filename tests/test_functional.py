"""The functions against torch.nn.functional, on the kinds of input that have broken other libraries."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import TF32_BOUND, assert_close, in_float64, reference, relative_error
from torch.testing._internal.two_tensor import TwoTensor

import torch_miconv as mc
from torch_miconv.support import notices

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
conv2d = mc.functional.conv2d


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def check(name, x, w, b=None, view=lambda gradient: gradient, **settings):
    """The result and all gradients against float64."""
    tensors = [t.detach().requires_grad_() for t in (x, w, b) if t is not None]
    exact = [in_float64(t).cpu().detach().requires_grad_() for t in tensors]
    result, expected = (
        getattr(mc.functional, name)(*tensors, **settings),
        getattr(F, name)(*exact, **settings),
    )
    assert result.dtype == x.dtype
    assert_close(result, expected)
    gradient = view(torch.randn_like(result))
    wanted = torch.autograd.grad(expected, exact, gradient.double().cpu())
    for got, one in zip(torch.autograd.grad(result, tensors, gradient), wanted, strict=True):
        assert_close(got, one)
    return result


@pytest.fixture
def randn(device):
    return lambda *sizes, **options: torch.randn(*sizes, device=device, **options)


SHAPES = {
    "no batch axis": ("conv2d", (4, 7, 6), (6, 4, 3, 3), {}),
    "no batch axis, transposed": ("conv_transpose1d", (4, 7), (4, 3, 3), {"stride": 2}),
    "empty batch": ("conv3d", (0, 4, 5, 5, 5), (6, 4, 3, 3, 3), {}),
    "empty batch, transposed": ("conv_transpose2d", (0, 4, 5, 5), (4, 6, 3, 3), {}),
    "same, even filter": ("conv2d", (2, 4, 9, 8), (6, 4, 2, 4), {"padding": "same", "dilation": (3, 1)}),
    "valid": ("conv1d", (2, 4, 9), (6, 4, 3), {"padding": "valid", "stride": 2}),
    "padding over the filter": ("conv2d", (2, 4, 3, 3), (6, 4, 2, 2), {"padding": 5}),
    "stride over the filter": ("conv2d", (2, 4, 13, 12), (6, 4, 2, 2), {"stride": 5}),
    "stride over the input": ("conv2d", (2, 8, 4, 4), (8, 8, 3, 3), {"stride": 2**31}),
    "output padding by dilation": (
        "conv_transpose2d",
        (2, 4, 5, 5),
        (4, 3, 3, 3),
        {"dilation": 3, "output_padding": 2},
    ),
    "cropped transposed": ("conv_transpose2d", (2, 8, 6, 6), (8, 8, 2, 2), {"stride": 3, "padding": 4}),
    "dilated groups": ("conv2d", (2, 9, 9, 9), (15, 3, 3, 3), {"dilation": 2, "groups": 3}),
    "transposed groups": ("conv_transpose3d", (1, 6, 3, 3, 3), (6, 5, 2, 2, 2), {"stride": 2, "groups": 3}),
    "multiplier": ("conv2d", (2, 5, 8, 8), (15, 1, 3, 3), {"groups": 5}),
    "large filter": ("conv2d", (1, 2, 20, 19), (3, 2, 17, 18), {"padding": 2}),
    "large batch": ("conv1d", (65_537, 2, 2), (2, 2, 2), {}),
    "many channels": ("conv1d", (1, 65_537, 2), (2, 65_537, 2), {}),
    "lists and numpy ints": (
        "conv2d",
        (2, 4, 8, 8),
        (6, 2, 3, 3),
        {"stride": np.int64(2), "padding": [1], "dilation": [np.int32(2), 1], "groups": np.int8(2)},
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", SHAPES)
def test_shapes(randn, case, dtype):
    name, x_shape, w_shape, settings = SHAPES[case]
    channels = w_shape[1] * settings.get("groups", 1) if "transpose" in name else w_shape[0]
    check(name, *(randn(shape, dtype=dtype) for shape in (x_shape, w_shape, (channels,))), **settings)


def test_zero_channels(randn):
    arguments = randn(2, 0, 5, 5), randn(6, 0, 3, 3), randn(6)
    assert conv2d(*arguments).shape == F.conv2d(*arguments).shape


VIEWS = {
    "sliced": lambda t: torch.stack([t, t], -1)[..., 1],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
    "reversed axes": lambda t: (
        t.permute(*reversed(range(t.dim()))).contiguous().permute(*reversed(range(t.dim())))
    ),
    "size-1 strides": lambda t: t.as_strided(
        t.shape, [3 if n == 1 else s for n, s in zip(t.shape, t.stride(), strict=True)]
    ),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "zero": lambda t: torch._efficientzerotensor(t.shape, device=t.device),
}


@pytest.mark.parametrize("which", ["input", "weight", "bias", "gradient"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(randn, view, which):
    tensors = {"input": randn(2, 8, 1, 9), "weight": randn(8, 8, 1, 3), "bias": randn(8)}
    viewed = [VIEWS[view](t) if name == which else t for name, t in tensors.items()]
    for name in ("conv2d", "conv_transpose2d"):
        check(name, *viewed, **({"view": VIEWS[view]} if which == "gradient" else {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
@pytest.mark.parametrize(("channels", "filter_"), [(8, 3), (8, 1), (1, 3)])
def test_memory_format_is_stocks(randn, name, channels, filter_, dtype):
    axes = int(name[-2])
    x, w = (
        randn(2, channels, *[5] * axes, dtype=dtype),
        randn(channels, channels, *[filter_] * axes, dtype=dtype),
    )
    format_ = torch.channels_last if axes == 2 else torch.channels_last_3d
    for pair in ((x, w), (x.to(memory_format=format_), w), (x, w.to(memory_format=format_))):
        ours, stock = check(name, *pair), getattr(F, name)(*pair)
        assert ours.is_contiguous() == stock.is_contiguous()
        assert ours.is_contiguous(memory_format=format_) == stock.is_contiguous(memory_format=format_)


def test_sums_are_wider_than_the_dtype(randn):
    x = torch.ones_like(randn(1, 512, 3, 3, dtype=torch.float16)) * 30
    w = torch.cat([x[:, :256], -x[:, 256:]], 1)  # the partial sums pass 65,504, and then cancel
    assert conv2d(x, w).item() == 0
    assert not mc.functional.conv_transpose2d(x[..., :1, :1], w.transpose(0, 1)).any()
    bias = randn(8, dtype=torch.bfloat16).requires_grad_()
    conv2d(randn(4, 8, 32, 32, dtype=bias.dtype), randn(8, 8, 1, 1, dtype=bias.dtype), bias).sum().backward()
    assert bias.grad.tolist() == [4096] * 8


def test_values_near_the_largest_float(randn):
    x, w = randn(1, 64, 24, 24).sign() * 1e36, randn(64, 64, 3, 3) / 8
    assert_close(conv2d(x, w, padding=1), reference(F.conv2d, x, w, padding=1))


@pytest.mark.parametrize("name", mc.functional.__all__)
def test_gradcheck_and_gradgradcheck(randn, name):
    axes = int(name[-2])
    shapes = (2, 4, *[3] * axes), (4, 2, *[2] * axes), (4,)
    tensors = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*tensors):
        return getattr(mc.functional, name)(*tensors, stride=2, padding=1, groups=2)

    assert torch.autograd.gradcheck(
        function, tensors, fast_mode=True, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(
        function, tensors, fast_mode=True, check_batched_grad=True, check_fwd_over_rev=True
    )


def test_torch_func(randn):
    x, w = randn(3, 2, 4, 5, 5), randn(6, 4, 3, 3)

    def per_sample_gradients(function):
        return torch.func.vmap(torch.func.grad(lambda w, x: function(x, w).square().sum()), (None, 0))(w, x)

    torch.testing.assert_close(per_sample_gradients(conv2d), per_sample_gradients(F.conv2d))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(randn, device, dtype):
    x, w = randn(2, 8, 6, 6), randn(8, 8, 3, 3, requires_grad=True)
    with torch.autocast(device, dtype):
        with torch.no_grad():
            conv2d(x, w)
        y = conv2d(x, w)
        assert conv2d(x.double(), w.double()).dtype == torch.float64
    assert y.dtype == dtype
    assert_close(y, reference(F.conv2d, x.to(dtype), w.to(dtype)))
    y.sum().backward()
    assert w.grad.dtype == torch.float32


def test_tf32_follows_either_of_pytorchs_switches(randn, device):
    x, w = channels_last(randn(4, 64, 16, 16)), channels_last(randn(64, 64, 3, 3))
    expected = reference(F.conv2d, x, w)
    for owner, name, on, off in (
        (torch.backends.cudnn.conv, "fp32_precision", "tf32", "ieee"),
        (torch.backends.cudnn, "allow_tf32", True, False),
    ):
        setattr(owner, name, on)
        assert mc.Problem.from_tensors(x, w).tf32 == (device == "cuda")
        assert relative_error(conv2d(x, w), expected) <= TF32_BOUND
        setattr(owner, name, off)
        assert_close(conv2d(x, w), expected)


X, W = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
INVALID = {
    "float stride": (X, W, None, 1.5),
    "bool stride": (X, W, None, True),
    "no stride": (X, W, None, None),
    "empty stride": (X, W, None, ()),
    "nested stride": (X, W, None, [[1], [1]]),
    "zero stride": (X, W, None, 0),
    "three strides": (X, W, None, (1, 1, 1)),
    "negative padding": (X, W, None, 1, -1),
    "unknown padding": (X, W, None, 1, "SAME"),
    "None for the sixth": (X, W, None, 1, 0, None),
    "zero groups": (X, W, None, 1, 0, 1, 0),
    "wrong groups": (X, W, None, 2, 0, 1, 3),
    "no input": (None, W),
    "no weight": (X, None),
    "array input": (X.numpy(), W),
    "number for a bias": (X, W, 1.0),
    "short bias": (X, W, torch.ones(1)),
    "2-D bias": (X, W, torch.ones(1, 4)),
    "bias of another dtype": (X, W, torch.ones(4).double()),
    "weight of another dtype": (X, W.double()),
    "2-D input": (X[0, 0], W),
    "3-D weight": (X, W[0]),
    "wrong channels": (X[:, :3], W),
    "no rows": (X[:, :, :0], W, None, 1, 2),
    "no taps": (X, W[:, :, :0]),
    "sparse input": (X.to_sparse(), W),
    "sparse weight": (X, W.to_sparse()),
    "sparse bias": (X, W, torch.ones(4).to_sparse()),
}


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("case", INVALID)
def test_invalid_arguments_raise_what_stock_raises(name, case):
    with pytest.raises((TypeError, RuntimeError)) as stock:
        getattr(F, name)(*INVALID[case])
    with pytest.raises(TypeError if stock.type is TypeError else RuntimeError):
        getattr(mc.functional, name)(*INVALID[case])


@pytest.mark.parametrize("settings", [{"padding": 2**61}, {"padding": 2**31}, {"stride": 2**70}], ids=str)
def test_sizes_that_overflow_are_refused(settings):
    with pytest.raises(RuntimeError, match="overflow"):
        conv2d(X, W, **settings)


@pytest.mark.parametrize("offset", [0, 16])
def test_freed_storage_is_refused(randn, offset):
    w = randn(offset + 144)[offset:].view(4, 4, 3, 3)
    y = conv2d(randn(2, 4, 5, 5, requires_grad=True), w)
    w.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        conv2d(randn(2, 4, 5, 5), w)
    with pytest.raises(RuntimeError, match="not allocated"):
        y.sum().backward()


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda w: w[:1].clone()])
def test_weight_swapped_before_backward_is_refused(randn, change):
    w = randn(4, 4, 3, 3, requires_grad=True)
    y = conv2d(randn(2, 4, 5, 5, requires_grad=True), w)
    w.data = change(w.data)
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        y.sum().backward()


def test_meta_tensors():
    assert conv2d(X.to("meta"), W.to("meta")).shape == (2, 4, 3, 3)
    with pytest.raises(RuntimeError, match="should be the same"):
        conv2d(X, W.to("meta"))


@pytest.mark.parametrize(
    "wrap", [lambda t: (t * 3).long(), torch.Tensor.cfloat, lambda t: TwoTensor(t, t + 1)]
)
def test_tensors_without_kernels_go_to_stock_with_one_warning(wrap):
    notices.warn_once.cache_clear()
    x, w = wrap(X), wrap(W)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = conv2d(x, w), conv2d(x, w)
    assert len(caught) == 1
    assert "uses PyTorch's convolution" in str(caught[0].message)
    assert repr(results[0]) == repr(F.conv2d(x, w))


def test_subclass_keeps_its_type_and_runs_our_kernels(randn):
    class Image(torch.Tensor):
        pass

    x, w = randn(2, 4, 5, 5), randn(4, 4, 3, 3, requires_grad=True)
    with mc.options(solvers=["pointwise"]), pytest.raises(mc.NotApplicableError):
        conv2d(x.as_subclass(Image), w)
    y = conv2d(x.as_subclass(Image), w)
    assert type(y) is Image
    assert torch.equal(y, conv2d(x, w))
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), w)[0] for out in (y, conv2d(x, w))))


def test_default_device_and_inference_mode(device):
    with torch.device(device), torch.inference_mode():
        x, w = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
        assert_close(conv2d(x, w), reference(F.conv2d, x, w))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("find", ["heuristic", "measure"])
def test_first_call_during_cuda_graph_capture(find):
    x = channels_last(torch.zeros(3, 40, 11, 13 + len(find), device="cuda", dtype=torch.bfloat16))
    w = channels_last(torch.randn(24, 40, 3, 3, device="cuda", dtype=torch.bfloat16))
    graph = torch.cuda.CUDAGraph()
    with mc.options(find=find), torch.cuda.graph(graph):
        y = conv2d(x, w)
    x.normal_()
    graph.replay()
    assert_close(y, reference(F.conv2d, x, w))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_sample_of_over_two_billion_elements(device, layout):
    """Its memory is reserved but barely touched: the stride skips nearly all of it."""
    shape, stride = (1, 8, 2**14 + 1, 2**14 + 1), 2**13
    assert math.prod(shape) > 2**31
    try:
        x = torch.empty(shape, dtype=torch.bfloat16, device=device, memory_format=layout)
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    seen = x[..., ::stride, ::stride].normal_()
    w = torch.randn(8, 8, 1, 1, dtype=x.dtype, device=device)
    assert_close(conv2d(x, w, stride=stride), reference(F.conv2d, seen, w))
