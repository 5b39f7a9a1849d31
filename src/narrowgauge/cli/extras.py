"""The check for what only some commands need."""

import importlib.util

from narrowgauge.core.errors import UserError


def require_transformers(purpose: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{purpose} needs transformers; install it with: pip install 'transformers>=5.17'")


def require_peft(purpose: str) -> None:
    if importlib.util.find_spec("peft") is None:
        raise UserError(f"{purpose} needs PEFT; install it with: pip install 'peft>=0.21'")
