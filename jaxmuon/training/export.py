"""A run's checkpoint as a Hugging Face folder."""

import shutil
import tempfile
from pathlib import Path

from jaxmuon.data.tokenizer import load_tokenizer
from jaxmuon.models.decoder import weight_dtype
from jaxmuon.models.huggingface import SHARD_BYTES, write_model
from jaxmuon.training.checkpoints import SavedStep, saved_steps
from jaxmuon.training.config import Config
from jaxmuon.training.folder import RunFolder


def export(run: Path, out: Path, dtype: str, step: int | None) -> str:
    """Writes the model and the tokenizer, by default of the latest step, and says what it did."""
    folder = RunFolder(run)
    if not (steps := saved_steps(folder.checkpoints)):
        raise ValueError(f"{run} has no checkpoint. Name a run's output_dir.")
    if step not in (None, *steps):
        raise ValueError(f"{run} has no checkpoint of step {step}, only of {', '.join(map(str, sorted(steps)))}.")
    saved = SavedStep(steps[step or max(steps)])
    model = Config.model_validate(saved.manifest.config).model
    has_tokenizer = any(folder.tokenizer.glob("*"))
    if model.eos_token_id is None and has_tokenizer and (end := load_tokenizer(str(folder.tokenizer)).end):
        model = model.model_copy(update={"eos_token_id": end[-1]})  # Or generation would never stop.
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise ValueError(f"{out} is not an empty folder, and nothing is overwritten. Name a new one.")
    out.mkdir(parents=True, exist_ok=True)
    weights = ((path, array.astype(weight_dtype(path, dtype))) for path, array in saved.weights())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        write_model(model, weights, dtype, Path(scratch), SHARD_BYTES)
        for path in folder.tokenizer.glob("*"):
            shutil.copy(path, scratch)
        for path in Path(scratch).iterdir():
            path.replace(out / path.name)
    missing = "" if has_tokenizer else " It has no tokenizer, as the run's data.tokenizer named none."
    return f"Exported step {saved.step} of {run} to {out}, in {dtype}.{missing}"
