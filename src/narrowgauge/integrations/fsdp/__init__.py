"""For FSDP2. The names below are public, and the submodules are not."""

from narrowgauge.integrations.fsdp.collectives import use_narrow_collectives
from narrowgauge.integrations.fsdp.experts import gather_experts_in_fp8
from narrowgauge.integrations.fsdp.sharding import placement

__all__ = ["gather_experts_in_fp8", "placement", "use_narrow_collectives"]
