"""Loads PyTorch weights, either published ones or the user's, into a network."""
