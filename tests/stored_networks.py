"""Classes that the pickles in stored/ name. They stand for a user's code, and must stay as they are."""

from torch import nn
from torch.nn import functional as F


class Wide(nn.Conv2d):
    """A user's subclass, which `convert` derives a class from."""


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6())
        self.conv, self.norm = Wide(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, stride=2), nn.Conv2d(4, 2, 2, padding="same")

    def forward(self, x):
        x = F.leaky_relu(self.norm(self.conv(self.stem(x))) + x, 0.1)
        return self.head(F.silu(self.up(F.max_pool2d(x, 2))) + x)
