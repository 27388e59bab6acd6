"""Measures a model's accuracy on a set of images, and compares it with another model."""
