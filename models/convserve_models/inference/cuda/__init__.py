"""Running on an NVIDIA GPU. `graphs` and `stage` need the `cuda` extra to import."""
