"""Run the experts of a transformers model through narrowgauge.

`enable(model)` switches a model, `load(path)` opens a checkpoint in its own narrow format, and `export`
writes one. Importing this also registers the names in `IMPLEMENTATIONS`, for `set_experts_implementation` and
`from_pretrained`.
"""

from narrowgauge.integrations.transformers.exporting import export
from narrowgauge.integrations.transformers.layers import IMPLEMENTATIONS as IMPLEMENTATIONS
from narrowgauge.integrations.transformers.loading import load
from narrowgauge.integrations.transformers.muon import MuonFactory
from narrowgauge.integrations.transformers.splitting import split_experts
from narrowgauge.integrations.transformers.switching import enable

__all__ = ["MuonFactory", "enable", "export", "load", "split_experts"]
