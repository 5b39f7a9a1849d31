"""Looking for every declared name now, where a job would miss it only on use."""

import importlib
import importlib.util

from narrowgauge.runtime.compat.lookup import MissingName, missing_names

_MODULES = {
    "torch": ("attention", "compiler", "dispatcher", "distributed", "eager", "modules", "views"),
    "triton": ("gluon", "launcher"),
}


def audit() -> list[MissingName]:
    for library, modules in _MODULES.items():
        for module in modules if importlib.util.find_spec(library) else ():
            importlib.import_module(f"{__package__}.{module}")
    return missing_names()
