"""Static quantization to int8, with a step for each channel that is folded into the weights."""
