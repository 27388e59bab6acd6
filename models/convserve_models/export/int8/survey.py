"""Measures the minimum, maximum and mean of each channel over the calibration images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convserve_models.errors import ModelError
from convserve_models.inference.session import Floats, Outputs

_FEW_POSITIONS = 100


class Channels(NamedTuple):
    lows: Floats
    highs: Floats
    means: Floats
    positions: int  # The number of values in each channel, for one image.

    @property
    def is_coarse(self) -> bool:
        """Whether the tensor has few positions, in which case it is not equalized or clipped.

        Such a tensor is late in the network, where a channel may fire for only one class. A few
        images don't show its peaks, and its largest values carry the prediction.
        """
        return self.positions < _FEW_POSITIONS

    def scaled(self, gains: Floats) -> "Channels":
        return Channels(self.lows * gains, self.highs * gains, self.means * gains, self.positions)


def by_channel(values: Floats) -> Floats:
    """Reshapes to [channels, positions]. A tensor's channels are its second axis."""
    values = np.atleast_2d(values)
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)


def survey(observed: Iterable[Outputs]) -> dict[str, Channels]:
    """`observed` has the tensors of one image after another."""
    found: dict[str, Channels] = {}
    for count, tensors in enumerate(observed, 1):
        for name, values in tensors.items():
            rows = by_channel(values)
            new = Channels(rows.min(axis=1), rows.max(axis=1), rows.mean(axis=1), rows.shape[1])
            if not np.isfinite(new.means).all():
                raise ModelError(
                    "The network gives NaN or infinity on these images. Check its weights."
                )
            old = found.get(name, new)
            found[name] = new._replace(
                lows=np.minimum(old.lows, new.lows),
                highs=np.maximum(old.highs, new.highs),
                means=old.means + (new.means - old.means) / np.float32(count),
            )
    return found
