"""Check that the examples' models and the sequence layers have PyTorch's gradients, to 1e-5.

PyTorch computes in float64 from float32 weights and inputs, and writes them all to a file. The tests `Models.*` of
train_test then load the weights under PyTorch's names, and compare the loss, the running statistics and every gradient.
An error is relative to the largest value of its tensor.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import model_twins as twins
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as f
from torch.nn.utils import rnn

GOLDEN = Path(__file__).parents[2] / "tests/train/golden/models.safetensors"


def record(name: str, model: nn.Module, loss_of: Callable[..., Tensor], **inputs: Tensor) -> dict[str, Tensor]:
    """The inputs are in Berth's layout. Floating ones get a gradient too."""
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Or the norms' scales and biases would all be alike.
            parameter.data += 0.2 * torch.randn_like(parameter)
    tensors = inputs | {f"weights/{key}": value.clone() for key, value in model.state_dict().items()}
    exact = {key: x.double().requires_grad_() if x.is_floating_point() else x for key, x in inputs.items()}
    tensors["loss"] = loss_of(model.double(), **exact)
    torch.autograd.backward(tensors["loss"])
    leaves = dict(model.named_parameters()) | exact
    tensors |= {f"gradient/{key}": x.grad for key, x in leaves.items() if x.grad is not None}
    tensors |= {f"moved/{key}": x for key, x in model.named_buffers() if "running_" in key}
    return {
        f"{name}/{key}": x.detach().to(torch.float32 if x.is_floating_point() else torch.int32).contiguous()
        for key, x in tensors.items()
    }


def nchw(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def entropy(logits: Tensor, classes: Tensor) -> Tensor:
    return f.cross_entropy(logits.flatten(0, -2), classes.flatten())


def gan_loss(gan: nn.Module, real: Tensor, noise: Tensor) -> Tensor:
    fake = gan.generator(nchw(noise))
    loss: Tensor = gan.discriminator_loss(nchw(real), fake) + gan.generator_loss(fake)
    return loss


def lstm_loss(model: nn.Module, text: Tensor) -> Tensor:
    """In two pieces, with the gradient going through the state between them."""
    first, state = model(text[:, :5], None)
    second, _ = model(text[:, 5:-1], state)
    return entropy(torch.cat([first, second], 1), text[:, 1:])


def towers_loss(model: nn.Module, points: Tensor, classes: Tensor) -> Tensor:
    return torch.stack([entropy(model(x), y) for x, y in zip(points.chunk(2), classes.chunk(2), strict=True)]).mean()


def sequence_layers(width: int) -> nn.Module:
    return nn.ModuleDict(
        {
            "conv": nn.Conv1d(4, 2 * width, 3, stride=2, padding=2, dilation=2, groups=2),
            "norm": nn.InstanceNorm1d(2 * width, affine=True),
            "rms": nn.RMSNorm(2 * width, 0.01),
            "gru": nn.GRU(2 * width, width, 2, batch_first=True, bidirectional=True),
            "lstm": nn.LSTM(2 * width, width, bias=False, batch_first=True, bidirectional=True),
        }
    )


def sequence_loss(layers: nn.Module, x: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
    x = layers["norm"](layers["conv"](x.mT).tanh()).mT
    packed, hidden = layers["gru"](rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), hidden)
    packed, (last, cell) = layers["lstm"](packed, (hidden[2:], cell))
    y = rnn.pad_packed_sequence(packed, True, total_length=x.shape[1])[0]
    loss: Tensor = (layers["rms"](y) * x).sum() + hidden.square().sum() + last.exp().sum() + cell.square().sum()
    return loss


def make_cases(width: int, seed: int) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    text = torch.randint(256, (3, 13))
    return {
        "width": torch.tensor(width, dtype=torch.int32),
        **record(
            "unet",
            twins.UNet(3, 3, width // 2, 2),
            lambda model, images, classes: entropy(model(nchw(images)), classes),
            images=torch.randn(2, 8, 12, 3),
            classes=torch.randint(3, (2, 8, 12)),
        ),
        **record("gan", twins.Gan(width), gan_loss, real=torch.randn(4, 16, 16, 1), noise=torch.randn(4, 1, 1, 8)),
        **record("lstm", twins.LstmModel(width), lstm_loss, text=text),
        **record(
            "gpt",
            twins.Transformer(12, 2 * width, 2, 2, 0),
            lambda model, text: entropy(model(text[:, :-1]), text[:, 1:]),
            text=text,
        ),
        **record(
            "towers",
            twins.quadrant_model(width),
            towers_loss,
            points=torch.randn(12, 2),
            classes=torch.randint(4, (12,)),
        ),
        **record(
            "sequences",
            sequence_layers(width),
            sequence_loss,
            x=torch.randn(3, 11, 4),
            lengths=torch.tensor([4, 6, 1]),
            hidden=torch.randn(4, 3, width),
            cell=torch.randn(2, 3, width),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", default="build/release/bin/train_test")
    parser.add_argument("--width", type=int, default=32, help="an even number, which scales every model")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--golden", action="store_true", help="only write the small file that the tests read by default"
    )
    args = parser.parse_args()
    if args.golden:
        save_file(make_cases(4, 0), GOLDEN)
        return
    with tempfile.NamedTemporaryFile() as file:
        save_file(make_cases(args.width, args.seed), file.name)
        command = [args.test, "--gtest_filter=Models.*", "--gtest_brief=1"]
        sys.exit(subprocess.run(command, env=os.environ | {"BERTH_TEST_MODELS": file.name}, check=False).returncode)


if __name__ == "__main__":
    main()
