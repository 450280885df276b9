"""The GPU kernels' work in plain torch operations, a bounded chunk at a time, on any device."""
