"""Hides any real `cuda` package."""
