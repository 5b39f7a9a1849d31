"""`MuonFactory`: our Muon for transformers' Trainer."""

from typing import TYPE_CHECKING, Any

from torch import nn

from narrowgauge.optim import Muon, param_groups

if TYPE_CHECKING:
    from transformers import TrainingArguments


class MuonFactory:
    """Pass `optimizer_cls_and_kwargs=(MuonFactory, {"args": args})` to Trainer, or to a trainer of TRL's.

    Trainer calls it with the model, and then shards, schedules, saves and restores the result.
    """

    def __call__(self, model: nn.Module, *, args: "TrainingArguments | None" = None, **options: Any) -> Muon:
        """A Muon over `ng.optim.param_groups(model)`, with steps of the size of AdamW's.

        Args:
            args: The TrainingArguments, which Trainer does not pass by itself. They give the learning rate
                and weight decay, and the betas and epsilon of the parameters that go to AdamW.
            options: Keywords of `ng.optim.Muon`, which override those.
        """
        defaults: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.0}
        for_adamw: dict[str, Any] = {}
        if args is not None:
            defaults |= {"lr": args.learning_rate, "weight_decay": args.weight_decay}
            for_adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        elif "lr" not in options:
            raise TypeError(
                "Trainer does not tell MuonFactory its learning rate; "
                'pass optimizer_cls_and_kwargs=(MuonFactory, {"args": args}), with its TrainingArguments'
            )
        options = defaults | options
        return Muon(param_groups(model, weight_decay=options["weight_decay"], **for_adamw), **options)
