"""Recognizing a DTensor without importing its module, which is slow."""


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "to_local")
