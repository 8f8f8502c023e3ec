"""What can be logged besides numbers and text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Image:
    """A picture for `Log`. Its pixels may stay on the device: logging them causes no sync.

    Args:
        pixels: A tensor or array of shape (H, W), (C, H, W) or (H, W, C), with 1, 3 or 4 channels.
            A batch (N, C, H, W) is laid out as a grid. Floats run from 0 to 1, and integers to 255.

    Example:
        >>> import torch
        >>> trainer.on(EpochEnd)(lambda event: Log({"sample": Image(torch.rand(3, 8, 8))}))
    """

    pixels: Any

    def __post_init__(self) -> None:
        if not isinstance(self.pixels, Tensor):
            object.__setattr__(self, "pixels", np.asarray(self.pixels))
        shape = tuple(self.pixels.shape)
        channels = {2: (1,), 3: (shape[:1] + shape[-1:]), 4: shape[1:2] + shape[-1:]}
        if 0 in shape or not {1, 3, 4}.intersection(channels.get(len(shape), ())):
            raise ValueError(
                f"An Image has the shape (H, W), (C, H, W), (H, W, C) or (N, C, H, W), with 1, 3 "
                f"or 4 channels; got {shape}. For a matplotlib figure, call figure.canvas.draw() "
                "and pass figure.canvas.buffer_rgba()."
            )

    def to_array(self) -> NDArray[np.uint8]:
        """The picture as bytes of shape (H, W, C). Values out of range are clipped."""
        pixels = self.pixels
        pixels = (
            pixels.detach().cpu() if isinstance(pixels, Tensor) else torch.tensor(pixels.copy())
        )
        if pixels.is_floating_point() or pixels.dtype is torch.bool:
            pixels = pixels.float().nan_to_num() * 255
        pixels = pixels.float().round().clamp(0, 255).to(torch.uint8)
        batch = pixels.reshape((1,) * (4 - pixels.ndim) + tuple(pixels.shape))
        if batch.shape[1] in (1, 3, 4):
            batch = batch.permute(0, 2, 3, 1)
        count, height, width, channels = batch.shape
        columns = int(np.ceil(count**0.5))
        rows = -(-count // columns)
        cells = batch.new_zeros(rows * columns, height, width, channels)
        cells[:count] = batch
        grid = cells.view(rows, columns, height, width, channels).permute(0, 2, 1, 3, 4)
        array: NDArray[np.uint8] = grid.reshape(rows * height, columns * width, channels).numpy()
        return array
