"""PyTorch modules and optimisers: see `leantensor.torch.nn` and `leantensor.torch.optim`."""

# Programs that hold our operators, as older releases exported them, load once these are imported.
import leantensor.dispatch.torch_front_end
import leantensor.masked._declarations
import leantensor.segment.declarations  # noqa: F401
