"""Small blocks of present-day networks, spelt as their libraries spell them.

The activations are smooth: in 16 bits, a value that rounds across a kink would decide a gradient's error.
"""

import functools

import torch
from torch import nn
from torch.nn import functional as F


def conv(axes, cin, cout, size=3, **settings):
    return getattr(nn, f"Conv{axes}d")(cin, cout, size, **{"padding": size // 2} | settings)


def pixels(vector, axes):
    return vector[(..., *[None] * axes)]


class Block(nn.Module):
    """`body` lies between two convolutions, so that nothing outside sees its tensors."""

    width = out = 8
    gone = ()  # PyTorch's operators that must not run

    def __init__(self, axes):
        super().__init__()
        self.axes, self.stem, self.head = axes, conv(axes, 3, self.width), conv(axes, self.out, 5)
        self.a, self.b = conv(axes, self.width, self.width), conv(axes, self.width, self.width)
        self.build(axes, self.width)

    def build(self, axes, width):
        pass

    def vector(self, *shape):
        return nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x, code):
        return self.head(self.body(self.stem(x), code))


class Resnet(Block):
    gone = ("group_norm", "silu", "add", "div", "copy_")

    def build(self, axes, width):
        self.first, self.second, self.last = (nn.GroupNorm(groups, width, eps=1e-6) for groups in (2, 4, 1))

    def body(self, x, code):
        h = self.a(F.silu(self.first(x))) + pixels(code, self.axes)
        return F.silu(self.last((x + self.b(F.silu(self.second(h)))) / 1.5))


class Film(Block):
    gone = ("group_norm", "silu", "mul")

    def build(self, axes, width):
        self.norm, self.project = nn.GroupNorm(2, width), nn.Linear(width, 2 * width)

    def body(self, x, code):
        scale, shift = pixels(self.project(code), self.axes).chunk(2, 1)
        return self.a(F.silu(self.norm(x) * (1 + scale) + shift)) * scale + shift


class Instance(Block):
    gone = ("instance_norm", "elu_", "mish", "add_", "copy_")

    def build(self, axes, width):
        kind = getattr(nn, f"InstanceNorm{axes}d")
        self.plain, self.affine = kind(width), kind(width, affine=True)

    def body(self, x, code):
        h = self.affine(self.b(F.elu(self.plain(self.a(x)), inplace=True)))
        h += x
        return F.mish(h)


class Tracking(Block):
    gone = ("instance_norm", "tanh")

    def build(self, axes, width):
        self.norm = getattr(nn, f"InstanceNorm{axes}d")(width, affine=True, track_running_stats=True)

    def body(self, x, code):
        return self.norm(x).tanh()


class Next(Block):
    gone = ("layer_norm", "linear", "gelu", "permute", "add_")

    def build(self, axes, width):
        self.norm, self.gamma = nn.LayerNorm(width), self.vector(width)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def body(self, x, code):
        h = self.norm(self.a(x).permute(0, *range(2, self.axes + 2), 1))
        return (self.gamma * self.down(F.gelu(self.up(h)))).permute(
            0, -1 % (self.axes + 2), *range(1, self.axes + 1)
        ) + x


class Rms(Block):
    gone = ("rms_norm", "linalg_vector_norm", "silu", "mul")

    def build(self, axes, width):
        self.norm, self.gamma = nn.RMSNorm(width, 1e-6), self.vector(width, *[1] * axes)

    def body(self, x, code):
        h = self.a(F.silu(F.normalize(x, dim=1) * 8**0.5 * self.gamma + 0.0))
        return self.norm(h.movedim(1, -1)).movedim(-1, 1)


class Spelt(Block):
    gone = ("rsqrt", "sqrt", "silu", "mul", "add")

    def build(self, axes, width):
        self.gain, self.shift = self.vector(width), self.vector(width)

    def body(self, x, code):
        h = self.a(F.silu(x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-6)))
        h = h.permute(0, *range(2, self.axes + 2), 1)
        if self.gain.element_size() < 8:
            h = (h * torch.rsqrt(h.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)
        else:
            h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (h * self.gain + self.shift).permute(0, self.axes + 1, *range(1, self.axes + 1))


class Gated(Block):
    gone = ("copy_", "clone", "tanh", "sigmoid")

    def build(self, axes, width):
        self.wide = conv(axes, width, 2 * width, 1)

    def body(self, x, code):
        first, second = self.wide(x).chunk(2, dim=1)
        return torch.erf(self.a(first * second).tanh() * self.b(x).sigmoid())


class FrozenNorm(Block):
    gone = ("mul", "add", "silu", "sub")

    def build(self, axes, width):
        self.scale, self.shift = self.vector(1, width, *[1] * axes), self.vector(width, *[1] * axes)
        self.gate = self.vector()

    def body(self, x, code):
        return self.b(F.silu(self.a(x) * self.scale + self.shift)) * self.gate - 2 + x


class Excite(Block):
    gone = ("sigmoid", "mul", "silu")

    def build(self, axes, width):
        self.squeeze, self.expand = conv(axes, width, 2, 1), conv(axes, 2, width, 1)

    def body(self, x, code):
        x = F.silu(x)
        mean = getattr(F, f"adaptive_avg_pool{self.axes}d")(x, 1)
        return self.expand(F.silu(self.squeeze(mean))).sigmoid() * x


class Branches(Block):
    gone = ("elu", "add", "add_", "div", "copy_")

    def body(self, x, code):
        total = self.a(F.elu(x)) + x
        total += self.b(F.elu(x)) + x
        return F.elu(total / 2)


class Snakes(Block):
    gone = ("sin", "pow")

    def build(self, axes, width):
        self.alpha, self.other, self.beta = (
            self.vector(1, width, 1),
            *(self.vector(width, *[1] * axes) for _ in "ab"),
        )

    def body(self, x, code):
        h = self.a(x + torch.sin(x * self.other) ** 2 / (self.beta.exp() + 1e-9)) + x
        if self.axes > 1:
            return h
        shape = h.shape
        h = h.reshape(shape[0], shape[1], -1)
        return (h + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * h).pow(2)).reshape(shape)


class Upsampling(Block):
    gone = ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact2d")

    def build(self, axes, width):
        self.up, self.b = nn.Upsample(scale_factor=2), conv(axes, width, width, 2, groups=2, padding=0)

    def body(self, x, code):
        h = F.elu(self.a(self.up(x)))
        return self.b(F.interpolate(h, scale_factor=(1.0, 1.0, 3.0)[-self.axes :], mode="nearest-exact"))


class Padding(Block):
    gone = ("constant_pad_nd",)

    def build(self, axes, width):
        self.a, self.b = conv(axes, width, width, padding=0, dilation=2), conv(axes, width, width, stride=2)

    def body(self, x, code):
        h = self.a(F.pad(F.silu(x + 1), (1, 3, 0, 4, 4, 0)[-2 * self.axes :]))
        return self.b(F.pad(F.pad(h, (1, 1) * self.axes, "replicate"), (0, 5)))


class Dense(Block):
    gone = ("elu", "mul", "add")

    def build(self, axes, width):
        self.inner = nn.ModuleList(conv(axes, width + 3 * i, 3) for i in range(3))
        self.b = conv(axes, width + 9, width)

    def body(self, x, code):
        for _ in range(2):
            features = [x]
            for layer in self.inner:
                features.append(F.elu(layer(torch.cat(features, 1))))
            x = self.b(torch.cat(features, dim=1)) * 0.2 + x
        return x


class Partial(Block):
    width, out, gone = 16, 32, ("silu", "add")

    def build(self, axes, width):
        self.a, self.b = conv(axes, 8, 8), conv(axes, 8, 8, groups=8)

    def body(self, x, code):
        parts = list(F.silu(x).chunk(2, 1))
        for layer in (self.a, self.b):
            parts.append(parts[-1] + F.silu(layer(parts[-1])))
        return torch.cat(parts, 1)


class Skip(Block):
    out, gone = 16, ("group_norm", "tanh")

    def build(self, axes, width):
        self.norm, self.joined = nn.GroupNorm(4, width), nn.GroupNorm(4, 2 * width)

    def body(self, x, code):
        x = self.norm(x).tanh()
        low = self.a(getattr(F, f"avg_pool{self.axes}d")(x, 2))
        return self.joined(torch.cat((F.interpolate(low, scale_factor=2), x), 1)).contiguous()


class Neck(Block):
    """Upsamplings as the parts of a `cat`."""

    out, gone = 16, ("silu",)

    def body(self, x, code):
        up = F.interpolate(F.silu(self.a(x)), scale_factor=2)
        same = F.interpolate(x, scale_factor=2.0, mode="nearest-exact")
        return torch.cat([up, F.silu(self.b(same))], 1)


class Widened(Block):
    """Casts to float32 and back."""

    def build(self, axes, width):
        self.gamma = self.vector(width, *[1] * axes)

    def body(self, x, code):
        wide = torch.float64 if self.gamma.dtype is torch.float64 else torch.float32
        h = self.a(F.silu(F.normalize(x.to(wide), dim=1).to(x.dtype) * 8**0.5 * self.gamma))
        return self.b(F.interpolate(h.to(dtype=wide), scale_factor=2).type_as(h))


class Cached(Block):
    """Earlier frames before a causal layer."""

    gone = ("silu",)

    def body(self, x, code):
        x = F.silu(x)
        return self.a(torch.cat([self.b(x)[:, :, -2:], x], dim=2))


BLOCKS = {
    kind.__name__.lower(): kind
    for kind in (
        Resnet, Film, Instance, Tracking, Next, Rms, FrozenNorm, Excite, Branches, Snakes, Upsampling,
        Padding, Dense, Partial, Skip, Neck, Widened, Cached, Spelt, Gated,
    )
}  # fmt: skip


def build(name, axes=2, device="cpu", dtype=torch.float32, samples=2, channels_last=False):
    """A block whose every tensor matters, and its inputs."""
    block = BLOCKS[name](axes)
    for key, tensor in block.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point() and not key.endswith("bias"):
            tensor.uniform_(0.5, 1.5)
        elif key.endswith("bias"):
            tensor.normal_(std=0.3)
    make = functools.partial(torch.randn, device=device, dtype=dtype)
    x = make(samples, 3, *((14,), (6, 10), (4, 2, 6))[axes - 1])
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return block.to(device, dtype), (x, make(samples, block.width))
