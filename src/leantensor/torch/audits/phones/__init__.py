"""The audit of a module on ExecuTorch or LiteRT."""
