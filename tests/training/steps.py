"""The parts of a run, straight from a config."""

from jaxmuon.training.cluster.layout import Layout
from jaxmuon.training.cluster.mesh import abstract_mesh, build_mesh
from jaxmuon.training.config.specs import Schedule, step_spec
from jaxmuon.training.run_folder import RunFolder
from jaxmuon.training.step.model import PipelinedModel
from jaxmuon.training.step.schedules import build_schedule
from jaxmuon.training.step.train_step import TrainStep


def step_of(config, processes=1, **options):
    return TrainStep(step_spec(config), *build_mesh(config.layout, processes), **options)


def abstract_step_of(config, **options):
    layout = Layout.smallest(config.layout)
    return TrainStep(step_spec(config), layout, abstract_mesh(layout), **options)


def model_of(config):
    return PipelinedModel(config.model, config.loss, config.data.seq_len, *build_mesh(config.layout))


def abstract_model_of(config):
    layout = Layout.smallest(config.layout)
    return PipelinedModel(config.model, config.loss, config.data.seq_len, layout, abstract_mesh(layout))


def schedule_of(config, start=0, peak=None):
    peak = config.optimizer.learning_rate if peak is None else peak
    return build_schedule(config.optimizer, Schedule(config.total_steps, start), peak)


def save_config(config, path):
    """As a run writes it."""
    folder = RunFolder(path.parent)
    folder.config = path
    folder.save_settings(config.model_dump(mode="json"))
