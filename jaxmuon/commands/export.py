"""`jaxmuon export`: a checkpoint to a Hugging Face folder."""

from argparse import Namespace

import jax

from jaxmuon.commands.errors import checking, tidying_on_signals
from jaxmuon.training import export


def run(arguments: Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")  # The run itself may be using the accelerators.
    with checking(), tidying_on_signals():
        export(arguments.folder, arguments.out, dtype=arguments.dtype, step=arguments.step, ema=arguments.ema)
