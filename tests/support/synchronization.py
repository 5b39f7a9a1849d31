import contextlib

import torch


@contextlib.contextmanager
def forbidding_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
