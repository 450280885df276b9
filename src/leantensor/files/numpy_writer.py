"""Write an `.npz` archive with nothing pickled in it."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from leantensor.files.destinations import replacing


def write_npz(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    # `np.savez` would take a tensor named "file" for its own argument.
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, value in tensors.items():
            # NumPy's header names only its built-in types; a registered one has `isbuiltin` 2.
            if not isinstance(value, np.ndarray) or value.dtype.isbuiltin == 2:
                what = value.dtype if isinstance(value, np.ndarray) else "not a tensor"
                raise ValueError(f"{name!r} is {what}, which .npz cannot hold; use .safetensors")
            array = value.astype(str) if value.dtype.hasobject else value
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
