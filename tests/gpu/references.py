"""The operations in plain float64 torch. Unlike our CPU kernels, these need no compiling."""

import torch


def reduce_segments(mode, rows, ids, segments, weights=None):
    """Of tied extremes, the first gets the gradient."""
    weights = rows.new_ones(len(rows)) if weights is None else weights
    results = []
    for segment in range(segments):
        values, factors = rows[ids == segment], weights[ids == segment]
        if not len(values):
            results.append(values.sum(0))
        elif mode in ("max", "min"):
            results.append(getattr(values, mode)(0).values)
        else:
            divisor = {"sum": 1, "mean": factors.sum(), "sqrt_n": factors.norm()}[mode]
            results.append((values.movedim(0, -1) * factors).sum(-1) / divisor)
    return torch.stack(results)


def masked(name, x, mask, weight, axes):
    axes = (0, 1) if name == "batch_norm" else tuple(range(x.ndim)) if axes is None else axes
    mask = mask.expand_as(x)

    def total(values):
        return values.where(mask, 0).sum(axes, keepdim=True)

    x, count = x.where(mask, 0), total(torch.ones_like(x))
    mean = total(x) / count.clamp(min=1)
    variance = total((x - mean) ** 2) / count.clamp(min=1)
    largest = x.where(mask, -torch.inf).amax(axes, keepdim=True).where(count > 0, 0)
    powers = (x - largest.detach()).where(mask, -torch.inf).exp()
    return {
        "sum": lambda: total(x).squeeze(axes),
        "mean": lambda: mean.squeeze(axes),
        "max": lambda: largest.squeeze(axes),
        "softmax": lambda: powers / total(powers).where(count > 0, 1),
        "apply": lambda: x.where(mask, -2),
        "moments": lambda: torch.stack([mean.squeeze(axes), variance.squeeze(axes)]),
        "batch_norm": lambda: ((x - mean) / (variance + 1e-5).sqrt() * weight + weight).where(
            mask, 0
        ),
        "loss": lambda: (x * weight).sum() / (mask * weight).sum(),
    }[name]()


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    def step(self):
        (parameter,), state = self.param_groups[0]["params"], self.state
        slope = (parameter.grad + self.defaults["weight_decay"] * parameter).view(
            len(parameter), -1
        )
        total = state[parameter].get("sum", 0) + slope.square().mean(1)
        parameter -= self.defaults["lr"] * (slope / (total.sqrt()[:, None] + 1e-10)).view_as(
            parameter
        )
        state[parameter].update(sum=total, step=state[parameter].get("step", torch.tensor(0.0)) + 1)


def train(name, options, start, gradients, lazy):
    """The parameter and its state. A lazy step leaves the rows that have no gradient alone."""
    parameter = start.to(torch.float64, copy=True)
    make = RowwiseAdagrad if name == "RowwiseAdagrad" else getattr(torch.optim, name)
    optimiser = make([parameter], **options)
    for gradient in gradients:
        state = optimiser.state[parameter]
        before = {key: x.clone() for key, x in (state | {"parameter": parameter}).items()}
        parameter.grad = gradient.double().to_dense()
        optimiser.step()
        parameter.copy_(parameter.to(start.dtype))
        if lazy:
            absent = torch.ones(len(start), dtype=torch.bool).index_fill(
                0, gradient._indices()[0], 0
            )
            for key, x in (state | {"parameter": parameter}).items():
                if x.ndim:
                    x[absent] = before[key][absent] if key in before else 0
    return parameter, state
