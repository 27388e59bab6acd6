"""AlexNet: Krizhevsky, Sutskever and Hinton, 2012, in the one-tower form of Krizhevsky, 2014."""

from torch import nn


class AlexNet(nn.Sequential):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        # fmt: off
        self.features = nn.Sequential(                              # 224 x 224 x 3
            nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU(),   # 55 x 55 x 64
            nn.MaxPool2d(3, stride=2),                              # 27 x 27 x 64
            nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(),            # 27 x 27 x 192
            nn.MaxPool2d(3, stride=2),                              # 13 x 13 x 192
            nn.Conv2d(192, 384, 3, padding=1), nn.ReLU(),           # 13 x 13 x 384
            nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(),           # 13 x 13 x 256
            nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(),           # 13 x 13 x 256
            nn.MaxPool2d(3, stride=2),                              # 6 x 6 x 256
        )
        self.flatten = nn.Flatten()
        self.classifier = nn.Sequential(
            nn.Dropout(), nn.Linear(6 * 6 * 256, 4096), nn.ReLU(),
            nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(),
            nn.Linear(4096, classes),
        )
        # fmt: on
