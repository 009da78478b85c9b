"""A decoder in the style of latent diffusion: wide 3×3 convolutions between group norms, with upsampling."""

from torch import Tensor, nn

LATENT_SHAPE = (4, 32, 32)
_WIDTHS = (512, 512, 256, 128)


def _layer(c: int, k: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, c), nn.SiLU(), nn.Conv2d(c, k, 3, padding=1))


class _Block(nn.Module):
    def __init__(self, c: int, k: int) -> None:
        super().__init__()
        self.skip = nn.Identity() if c == k else nn.Conv2d(c, k, 1)
        self.body = nn.Sequential(_layer(c, k), _layer(k, k))

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def decoder() -> nn.Module:
    c = _WIDTHS[0]
    layers: list[nn.Module] = [nn.Conv2d(LATENT_SHAPE[0], c, 3, padding=1)]
    for level, k in enumerate(_WIDTHS):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(c, c, 3, padding=1)]
        layers += [_Block(c, k), _Block(k, k)]
        c = k
    return nn.Sequential(*layers, _layer(c, 3))
