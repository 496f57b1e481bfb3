"""Picks experts from scores that a ReLU has tied at zero."""

import torch


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.score = torch.nn.Linear(8, 16)
        torch.nn.init.constant_(self.score.bias, -0.5)

    def forward(self, x):
        return tuple(torch.topk(torch.relu(self.score(x)), 6))
