"""How good a model is on a set of pictures, and how it compares with another."""
