"""The harness's own command, for a release of it that does not look for the models of other packages."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()
