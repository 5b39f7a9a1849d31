"""The one place where kernels are launched."""

import torch
import triton


def launch(
    kernel: triton.KernelInterface, programs: int, device: torch.device, *args: object, **options: object
) -> None:
    """Run a kernel on `device`'s current stream. Grids are flat, since the other axes stop at 65,535."""
    if programs == 0:
        return
    if device.type != "cuda":
        kernel[(programs,)](*args, **options)
        return
    previous = torch.cuda.current_device()
    # Set even when it is current: a new thread has no CUDA context, and encoding a TMA descriptor needs one.
    torch.cuda.set_device(device.index)
    try:
        kernel[(programs,)](*args, **options)
    finally:
        if previous != device.index:
            torch.cuda.set_device(previous)
