"""PyTorch's twins of the models in examples/ and models.h, with the same tensor names. Images are NCHW."""

import torch
from torch import Tensor, nn
from torch.nn import functional as f


def encoder_layers(width: int, heads: int, depth: int, dropout: float) -> nn.ModuleList:
    return nn.ModuleList(
        nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
        for _ in range(depth)
    )


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, context: int, width: int, heads: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = encoder_layers(width, heads, depth, dropout)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(context), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, self.mask[:length, :length], is_causal=True)
        logits: Tensor = self.head(self.norm(x))
        return logits


class VisionTransformer(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token, self.positions = nn.Embedding(1, width), nn.Embedding(1 + 14 * 14, width)
        self.blocks = encoder_layers(width, 6, 12, 0)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = torch.cat([self.token.weight.expand(len(images), 1, -1), self.patches(images).flatten(2).mT], 1)
        x = x + self.positions.weight
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x[:, 0]))
        return logits


class BatchNormRelu(nn.BatchNorm2d):  # type: ignore[misc, unused-ignore]
    """One layer, as in Berth, so that the layers after it have the same numbers."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu_()


def normalized_conv(channels: int, out: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, out, 3, padding=1, bias=False), BatchNormRelu(out)]


def double_conv(channels: int, out: int) -> nn.Module:
    return nn.Sequential(*normalized_conv(channels, out), *normalized_conv(out, out))


class UNet(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, channels: int, classes: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [width << level for level in range(depth)]
        self.stem, self.head = double_conv(channels, width), nn.Conv2d(width, classes, 1)
        self.down = nn.ModuleList(double_conv(each, 2 * each) for each in widths)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths)
        self.merge = nn.ModuleList(double_conv(2 * each, each) for each in widths)

    def forward(self, images: Tensor) -> Tensor:
        """The logits have the classes last, as Berth's have."""
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(f.max_pool2d(x, 2))
        for level in reversed(range(len(skips))):
            x = self.merge[level](torch.cat([skips.pop(), self.up[level](x)], 1))
        logits: Tensor = self.head(x).permute(0, 2, 3, 1)
        return logits


def classifier() -> nn.Module:
    stages = [*normalized_conv(1, 16), nn.MaxPool2d(2), *normalized_conv(16, 32), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(128, 10)]
    return nn.Sequential(*stages, *head)


class Gan(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            *(nn.ConvTranspose2d(8, 2 * width, 4, bias=False), BatchNormRelu(2 * width)),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False), BatchNormRelu(width)),
            *(nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Tanh()),
        )
        self.discriminator = nn.Sequential(
            *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)),
            nn.Conv2d(2 * width, 1, 4),
        )

    def loss(self, images: Tensor, label: float) -> Tensor:
        logits = self.discriminator(images)
        return f.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.loss(real, 1) + self.loss(fake.detach(), 0)

    def generator_loss(self, fake: Tensor) -> Tensor:
        self.discriminator.requires_grad_(False)
        loss = self.loss(fake, 1)
        self.discriminator.requires_grad_(True)
        return loss


class LstmModel(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, after = self.lstm(self.tokens(tokens), state)
        return self.head(outputs), after


class StatelessLstm(LstmModel):
    """Starts from zeros, as a step of op_timer.cc does."""

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return super().forward(tokens, None)[0]


def quadrant_model(width: int) -> nn.Module:
    norm = nn.BatchNorm1d(width)
    norm.register_forward_hook(lambda _layer, _inputs, y: y.relu())
    return nn.Sequential(nn.Linear(2, width, bias=False), norm, nn.Linear(width, 4))
