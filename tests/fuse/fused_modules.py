"""Small modules with pairwise values, which another process can import."""

import torch
from torch import nn

import lazyops


class Attention(nn.Module):
    """Its `gain` is read by a formula that still waits when it returns."""

    def __init__(self):
        super().__init__()
        self.projection, self.gain = nn.Linear(4, 4), nn.Parameter(torch.rand(4) + 0.5)
        self.sharpness = 0.5

    def weights(self, x):
        return (self.sharpness * (self.projection(x) * self.gain) @ x.T).softmax(-1)

    def forward(self, x, residual=1.0):
        return residual * x + self.weights(x) @ x * self.gain

    def doubled(self, module, arguments, result):
        return 2 * result


class Decorated(Attention):
    @lazyops.fuse
    def forward(self, x, residual=1.0):
        return super().forward(x, residual)


class WithWeights(Attention):
    def forward(self, x):
        weights = self.weights(x)
        return x + weights @ x * self.gain, weights


class Stack(nn.Module):
    def __init__(self, kind=Attention):
        super().__init__()
        self.layers, self.gain = nn.ModuleList([kind(), kind()]), nn.Parameter(torch.rand(4))

    def forward(self, x, run=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = run(layer, x)
            x = x[0] if isinstance(x, tuple) else x
        return x * self.gain
