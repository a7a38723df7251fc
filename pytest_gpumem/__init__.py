"""Keep GPU memory regressions out of PyTorch code."""
