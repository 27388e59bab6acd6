"""MobileNetV2: Sandler, Howard, Zhu, Zhmoginov and Chen, 2018, table 2."""

from collections.abc import Callable

from torch import Tensor, nn

# Expansion, filters, blocks, and the first block's stride.
STAGES = (
    (1, 16, 1, 1),  # 112 x 112
    (6, 24, 2, 2),  # 56 x 56
    (6, 32, 3, 2),  # 28 x 28
    (6, 64, 4, 2),  # 14 x 14
    (6, 96, 3, 1),  # 14 x 14
    (6, 160, 3, 2),  # 7 x 7
    (6, 320, 1, 1),  # 7 x 7
)


def convolution(
    channels: int,
    filters: int,
    activation: Callable[[], nn.Module],
    side: int = 1,
    stride: int = 1,
    groups: int = 1,
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, filters, side, stride, side // 2, groups=groups, bias=False),
        nn.BatchNorm2d(filters),
        activation(),
    )


class InvertedResidual(nn.Module):
    """A 1x1 expansion, a depthwise convolution, and a 1x1 projection with no activation."""

    def __init__(self, channels: int, expansion: int, filters: int, stride: int) -> None:
        super().__init__()
        wide = channels * expansion
        self.keeps_shape = stride == 1 and filters == channels
        self.conv = nn.Sequential(
            *([convolution(channels, wide, nn.ReLU6)] if expansion > 1 else []),
            convolution(wide, wide, nn.ReLU6, 3, stride, groups=wide),
            nn.Conv2d(wide, filters, 1, bias=False),
            nn.BatchNorm2d(filters),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x)
        return x + y if self.keeps_shape else y


class MobileNetV2(nn.Sequential):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        channels = 32
        self.features = nn.Sequential(convolution(3, channels, nn.ReLU6, 3, stride=2))
        for expansion, filters, blocks, stride in STAGES:
            for step in [stride] + [1] * (blocks - 1):
                self.features.append(InvertedResidual(channels, expansion, filters, step))
                channels = filters
        self.features.append(convolution(channels, 1280, nn.ReLU6))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))
