"""PyTorch modules and optimisers: see `leantensor.torch.nn` and `leantensor.torch.optim`."""
