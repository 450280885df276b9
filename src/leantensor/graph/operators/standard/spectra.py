"""The short-time Fourier transform."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.graph.operators.registry import operator
from leantensor.program.error_models import Call, ErrorModel
from leantensor.program.hard_cases import OUTLIER
from leantensor.program.manner import as_terms, sums_plainly


def rounded_angles(length: float) -> float:
    """Kernels compute each angle in the signal's type, where it is as large as the frame."""
    return length / 2


def _frame_length(call: Call) -> float:
    bins = call.results[0].shape[2]
    return rounded_angles(2 * bins if call.attributes["onesided"] else bins)


def _transformed(frames: Array) -> Array:
    """In the plain manner, the frames are turned in the complex plane and back again.

    Kernels for any length do that (Bluestein's), so their real bins have an imaginary part of
    the size of a rounding, whose sign moves the phase by 2π.
    """
    if not sums_plainly():
        return np.fft.fft(frames)
    turn = np.result_type(as_terms(frames.real).dtype, np.complex64).type(np.exp(1j))
    spectrum = np.fft.fft(frames.astype(turn.dtype) * turn) * turn.conjugate()
    return np.asarray(spectrum, np.result_type(frames, np.complex64))


def _frame_spread(call: Call) -> Array:
    """A wrong angle leaks a share of a frame's own size into each bin, however loud the others."""
    spectrum = call.results[0]
    size = np.sqrt(np.square(spectrum.astype(FLOAT64)).sum(3, keepdims=True).mean(2, keepdims=True))
    share = (
        np.pi
        * _frame_length(call)
        * np.finfo(np.float32 if spectrum.itemsize < 8 else float).eps
        / 2
    )
    return np.broadcast_to(share * size, spectrum.shape).astype(spectrum.dtype)


@operator(
    "STFT", ErrorModel(growth=_frame_length, sums=True, spread=_frame_spread, hard=(OUTLIER,))
)
def stft(
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    """Exporters leave out a real signal's last axis of 1, and runtimes accept that."""
    if signal.ndim == 3 and signal.shape[2] in (1, 2):
        signal = signal[..., 0] + 1j * signal[..., 1] if signal.shape[2] == 2 else signal[..., 0]
    if signal.ndim != 2:
        raise ValueError(f"the signal has shape {signal.shape}, not [batch, length, 1 or 2]")
    size = signal.shape[1] if window is None else len(window)
    size = size if length is None else int(length.item())
    if step.item() < 1:
        raise ValueError(f"frame_step is {step.item()}, but must be positive")
    frames = sliding_window_view(signal, size, axis=1)[:, :: int(step.item())]
    spectrum = _transformed(frames if window is None else frames * window)
    spectrum = spectrum[..., : size // 2 + 1] if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], axis=-1)
