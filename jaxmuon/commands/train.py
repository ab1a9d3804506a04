"""`jaxmuon train`: starts a run, or resumes it."""

import contextlib
import sys
from argparse import Namespace

from jaxmuon.commands.errors import checking
from jaxmuon.commands.processes import load_config_together
from jaxmuon.training.trainer import open_trainer


def run(arguments: Namespace) -> None:
    with contextlib.ExitStack() as stack:
        with checking():
            config, processes = load_config_together(arguments.config, arguments.overrides, arguments)
            trainer = stack.enter_context(open_trainer(config, processes))
        stop = trainer.train(profile=arguments.profile)
    if stop:
        sys.exit(128 + stop)
