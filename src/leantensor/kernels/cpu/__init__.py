"""CPU kernels, written in the small vector language of `base`."""
