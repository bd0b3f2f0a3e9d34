"""Writes optimizers.safetensors, which rules_test.cc compares with.

It has a network's first weights, its inputs, and its weights after four steps of each optimizer. It also has the rates
that PyTorch's schedules give.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim

SCORES = [5, 4, 4, 4.5, 3.9999, 6, 6, 6, 6, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]


def train(name: str, make: Callable[[nn.Sequential], list[optim.Optimizer]], steps: int = 4) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 9), nn.Tanh(), nn.Linear(9, 12))
    x, y = torch.randn(40, 6), torch.randn(40, 12)
    optimizers = make(model)
    for _ in range(steps):
        model.zero_grad()
        (model(x) - y).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return {"x": x, "y": y} | {f"{name}/{key}": value for key, value in model.state_dict().items()}


def by_role(layers: nn.Module, **options: Any) -> list[dict[str, Any]]:
    """Berth's default, in which biases do not decay."""
    weights, biases = ([each for each in layers.parameters() if each.dim() == rank] for rank in (2, 1))
    return [{"params": weights, **options}, {"params": biases, **options, "weight_decay": 0}]


def groups(model: nn.Sequential) -> list[optim.Optimizer]:
    last = {"params": model[4].parameters(), "lr": 0.03, "weight_decay": 2}
    return [optim.AdamW([*by_role(model[0], lr=0.001), *by_role(model[2]), last], 0.01, weight_decay=0.5)]


def muon(scale: str) -> Callable[[nn.Sequential], list[optim.Optimizer]]:
    return lambda model: [
        optim.Muon([model[0].weight, model[2].weight], 0.02, weight_decay=0.5, adjust_lr_fn=scale),
        optim.AdamW(
            [*by_role(model[4], weight_decay=0.5), {"params": [model[0].bias, model[2].bias]}], 0.02, weight_decay=0
        ),
    ]


def schedules() -> dict[str, Tensor]:
    cycled, lowered = (optim.SGD([torch.zeros(1)], 1, momentum=0.9) for _ in range(2))
    cycle = optim.lr_scheduler.OneCycleLR(cycled, 2, total_steps=21, pct_start=1 / 3)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(lowered, factor=0.5, patience=1, cooldown=2, min_lr=0.1)
    one_cycle, rates = [], []
    for _ in range(21):
        one_cycle.append([cycled.param_groups[0][key] for key in ("lr", "momentum")])
        cycled.step()
        cycle.step()
    for score in SCORES:
        plateau.step(score)
        rates.append(lowered.param_groups[0]["lr"])
    return {"one_cycle": torch.tensor(one_cycle), "scores": torch.tensor(SCORES), "plateau": torch.tensor(rates)}


if __name__ == "__main__":
    # Muon then iterates in float32, so that its rounding hides no mistake.
    patch("torch.optim._muon.torch", SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})).start()
    tensors = (
        train("first", lambda model: [], steps=0)
        | train("rmsprop", lambda model: [optim.RMSprop(by_role(model), 0.002)])
        | train("centered", lambda m: [optim.RMSprop(by_role(m), 0.002, 0.9, 1e-3, 0.1, 0.8, centered=True)])
        | train("groups", groups)
        | train("muon", muon("match_rms_adamw"))
        | train("original_muon", muon("original"))
    )
    save_file(tensors | schedules(), Path(__file__).with_name("optimizers.safetensors"))
