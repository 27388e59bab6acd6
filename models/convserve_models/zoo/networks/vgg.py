"""VGG-16: Simonyan and Zisserman, 2014, column D of table 1."""

from torch import nn

# The filters of each 3x3 convolution. Every stage ends in a 2x2 max pool, which halves the side.
STAGES = (
    (64, 64),  # 224 x 224
    (128, 128),  # 112 x 112
    (256, 256, 256),  # 56 x 56
    (512, 512, 512),  # 28 x 28
    (512, 512, 512),  # 14 x 14
)


class VGG16(nn.Sequential):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential()
        channels = 3
        for stage in STAGES:
            for filters in stage:
                self.features.append(nn.Conv2d(channels, filters, 3, padding=1))
                self.features.append(nn.ReLU())
                channels = filters
            self.features.append(nn.MaxPool2d(2))
        self.flatten = nn.Flatten()
        # fmt: off
        self.classifier = nn.Sequential(
            nn.Linear(7 * 7 * 512, 4096), nn.ReLU(), nn.Dropout(),
            nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(),
            nn.Linear(4096, classes),
        )
        # fmt: on
