"""Reading PyTorch weights, published or the user's, into a network."""
