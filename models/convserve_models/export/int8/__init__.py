"""Static int8 quantization: uint8 activations, and int8 weights with a scale per filter."""
