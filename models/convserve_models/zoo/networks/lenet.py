"""LeNet-5: LeCun, Bottou, Bengio and Haffner, 1998.

In its usual modern form: plain average pooling, C3 connected to every map, and a dense output.
"""

from torch import nn


class LeNet5(nn.Sequential):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        # fmt: off
        self.features = nn.Sequential(              # 32 x 32 x 1
            nn.Conv2d(1, 6, 5), nn.Tanh(),          # C1  28 x 28 x 6
            nn.AvgPool2d(2),                        # S2  14 x 14 x 6
            nn.Conv2d(6, 16, 5), nn.Tanh(),         # C3  10 x 10 x 16
            nn.AvgPool2d(2),                        # S4  5 x 5 x 16
            nn.Conv2d(16, 120, 5), nn.Tanh(),       # C5  1 x 1 x 120
        )
        self.flatten = nn.Flatten()
        self.classifier = nn.Sequential(
            nn.Linear(120, 84), nn.Tanh(),          # F6
            nn.Linear(84, classes),
        )
        # fmt: on
