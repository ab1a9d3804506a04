"""`jaxmuon export`: a checkpoint to a Hugging Face folder."""

from argparse import Namespace

import jax

from jaxmuon.commands.errors import checking, tidying_on_signals
from jaxmuon.training import export


def run(arguments: Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")  # The run itself may be using the accelerators.
    with checking(), tidying_on_signals():
        options = {name: getattr(arguments, name) for name in ("dtype", "step", "ema", "adapter")}
        export(arguments.folder, arguments.out, **options)
