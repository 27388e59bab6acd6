"""ResNet: He, Zhang, Ren and Sun, 2015, table 1.

A bottleneck has its stride in the 3x3 convolution ("v1.5"), as the published weights expect.
"""

from collections.abc import Sequence

from torch import Tensor, nn

Block = Sequence[tuple[int, int]]  # Each convolution's kernel size and number of filters.


class Residual(nn.Module):
    """relu(F(x) + x), where x is projected if F changes its shape."""

    def __init__(self, channels: int, block: Block, stride: int) -> None:
        super().__init__()
        self.depth = len(block)
        strided = [side for side, _ in block].index(3) + 1
        width = channels
        for n, (side, filters) in enumerate(block, start=1):
            step = stride if n == strided else 1
            self.add_module(
                f"conv{n}", nn.Conv2d(width, filters, side, step, side // 2, bias=False)
            )
            self.add_module(f"bn{n}", nn.BatchNorm2d(filters))
            width = filters
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or width != channels:
            self.downsample = nn.Sequential(
                nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for n in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{n}")(self.get_submodule(f"conv{n}")(y))
            y = y.relu() if n < self.depth else y + self.downsample(x)
        return y.relu()


class ResNet(nn.Sequential):
    STAGES: Sequence[tuple[Block, int]]  # Each stage's block, and how often it is repeated.

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)  # 112 x 112
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)  # 56 x 56
        channels = 64
        for n, (block, repeats) in enumerate(self.STAGES, start=1):
            stage = nn.Sequential()
            for repeat in range(repeats):
                stage.append(Residual(channels, block, stride=2 if n > 1 and repeat == 0 else 1))
                _, channels = block[-1]
            self.add_module(f"layer{n}", stage)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(channels, classes)


class ResNet18(ResNet):
    STAGES = (
        ([(3, 64), (3, 64)], 2),  # 56 x 56
        ([(3, 128), (3, 128)], 2),  # 28 x 28
        ([(3, 256), (3, 256)], 2),  # 14 x 14
        ([(3, 512), (3, 512)], 2),  # 7 x 7
    )


class ResNet50(ResNet):
    STAGES = (
        ([(1, 64), (3, 64), (1, 256)], 3),  # 56 x 56
        ([(1, 128), (3, 128), (1, 512)], 4),  # 28 x 28
        ([(1, 256), (3, 256), (1, 1024)], 6),  # 14 x 14
        ([(1, 512), (3, 512), (1, 2048)], 3),  # 7 x 7
    )
