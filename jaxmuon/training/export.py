"""A run's latest checkpoint as a Hugging Face folder."""

import shutil
import tempfile
from pathlib import Path

from jaxmuon.models.decoder import weight_dtype
from jaxmuon.models.huggingface import SHARD_BYTES, write_model
from jaxmuon.training.checkpoints import latest_step
from jaxmuon.training.config import Config
from jaxmuon.training.folder import RunFolder


def export(run: Path, out: Path, dtype: str) -> str:
    """Writes the model and the tokenizer, and says what it did."""
    folder = RunFolder(run)
    if (saved := latest_step(folder.checkpoints)) is None:
        raise ValueError(f"{run} has no checkpoint. Name a run's output_dir.")
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise ValueError(f"{out} is not an empty folder, and nothing is overwritten. Name a new one.")
    out.mkdir(parents=True, exist_ok=True)
    weights = ((path, array.astype(weight_dtype(path, dtype))) for path, array in saved.weights())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        write_model(Config.model_validate(saved.manifest.config).model, weights, dtype, Path(scratch), SHARD_BYTES)
        for path in folder.tokenizer.glob("*"):
            shutil.copy(path, scratch)
        for path in Path(scratch).iterdir():
            path.replace(out / path.name)
    missing = "" if folder.tokenizer.exists() else " It has no tokenizer, as the run's data.tokenizer named none."
    return f"Exported step {saved.step} of {run} to {out}, in {dtype}.{missing}"
