"""From a picture as a user sends it to the uint8 pixels that a network takes."""

from convserve_models.imaging.digit import digit_view, frame_digit
from convserve_models.imaging.picture import ImageSource, Pixels, RawImage, open_picture
from convserve_models.imaging.view import render, view_of
from convserve_models.manifest import Preprocessing

__all__ = ["ImageSource", "Pixels", "RawImage", "prepare"]


def prepare(source: ImageSource, recipe: Preprocessing) -> Pixels:
    """Pixels of `recipe.shape`. Raises ImageError. The heavy steps release the GIL."""
    picture = open_picture(source, recipe.channels)
    if recipe.fit == "digit":
        return frame_digit(render(picture, digit_view(*picture.upright_size)), recipe)
    return render(picture, view_of(*picture.upright_size, recipe))
