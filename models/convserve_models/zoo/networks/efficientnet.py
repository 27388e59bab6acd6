"""EfficientNet-B0: Tan and Le, 2019, table 1."""

from torch import Tensor, nn

from convserve_models.zoo.networks.mobilenet import convolution

# Expansion, kernel size, filters, blocks, and the first block's stride.
STAGES = (
    (1, 3, 16, 1, 1),  # 112 x 112
    (6, 3, 24, 2, 2),  # 56 x 56
    (6, 5, 40, 2, 2),  # 28 x 28
    (6, 3, 80, 3, 2),  # 14 x 14
    (6, 5, 112, 3, 1),  # 14 x 14
    (6, 5, 192, 4, 2),  # 7 x 7
    (6, 3, 320, 1, 1),  # 7 x 7
)


class SqueezeExcite(nn.Module):
    """Scales each channel by a weight that is computed from the whole image."""

    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.activation = nn.SiLU()
        self.fc2 = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.fc2(self.activation(self.fc1(self.avgpool(x))))
        return x * scores.sigmoid()


class MBConv(nn.Module):
    """MobileNetV2's inverted residual, with SiLU and squeeze-and-excitation."""

    def __init__(self, channels: int, expansion: int, side: int, filters: int, stride: int) -> None:
        super().__init__()
        wide = channels * expansion
        self.keeps_shape = stride == 1 and filters == channels
        self.block = nn.Sequential(
            *([convolution(channels, wide, nn.SiLU)] if expansion > 1 else []),
            convolution(wide, wide, nn.SiLU, side, stride, groups=wide),
            SqueezeExcite(wide, channels // 4),
            convolution(wide, filters, nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.block(x)
        return x + y if self.keeps_shape else y


class EfficientNetB0(nn.Sequential):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        channels = 32
        self.features = nn.Sequential(convolution(3, channels, nn.SiLU, 3, stride=2))
        for expansion, side, filters, blocks, stride in STAGES:
            stage = nn.Sequential()
            for step in [stride] + [1] * (blocks - 1):
                stage.append(MBConv(channels, expansion, side, filters, step))
                channels = filters
            self.features.append(stage)
        self.features.append(convolution(channels, 1280, nn.SiLU))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))
