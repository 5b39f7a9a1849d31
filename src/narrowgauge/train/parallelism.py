"""How a run is spread over its ranks. Unlike its settings, this may change each time it resumes."""

from dataclasses import dataclass, field

from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import UserError
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.settings import Settings


@dataclass(frozen=True)
class Parallelism:
    ranks: Ranks = field(default_factory=Ranks)
    # The consecutive ranks that hold one set of the experts between them.
    expert_ranks: int = 1
    fsdp_wire: str | None = None

    def __post_init__(self) -> None:
        size, split = self.ranks.size, self.expert_ranks
        if split < 1:
            raise UserError(f"--expert-parallel must be at least 1; got {split}")
        if self.fsdp_wire is not None and self.fsdp_wire not in WIRES:
            raise UserError(f"--fsdp-wire must be one of {', '.join(WIRES)}; got {self.fsdp_wire!r}")
        if size == 1 and (split > 1 or self.fsdp_wire):
            raise UserError(
                f"{' '.join(self.options)} needs several ranks; start them with: "
                f"torchrun --nproc-per-node {max(split, 2)} -m narrowgauge train ..."
            )
        if size % split:
            raise UserError(f"--expert-parallel must divide the {size} ranks; got {split}")

    @property
    def options(self) -> list[str]:
        """As they are given to the command."""
        split = [f"--expert-parallel {self.expert_ranks}"] if self.expert_ranks > 1 else []
        return [*split, f"--fsdp-wire {self.fsdp_wire}"] if self.fsdp_wire else split

    def describe(self, device_name: str) -> str:
        if self.ranks.size == 1:
            return device_name
        return " ".join([f"{device_name}, {self.ranks.size} ranks", *self.options])

    def check_suits(self, settings: Settings) -> None:
        config, size, split = settings.config, self.ranks.size, self.expert_ranks
        if config.num_experts % split:
            raise UserError(
                f"--expert-parallel must divide the {settings.preset} preset's {config.num_experts} experts; "
                f"got {split}"
            )
        if split > 1 and settings.experts != "narrowgauge":
            raise UserError(
                f"--expert-parallel needs --experts narrowgauge; got --experts {settings.experts}"
            )
        if size > config.batch_size:
            raise UserError(
                f"the {settings.preset} preset's batch is enough for {config.batch_size} ranks; got {size}"
            )


ONE_PROCESS = Parallelism()
