"""Running on an NVIDIA GPU. But for `plan`, these modules need the `cuda` extra to import."""
