"""From a saved pipeline to a release: checked, and with nothing in it but the model."""

from pathlib import Path

import torch

from ...hub.card import hub_id
from .pipelines import as_pipeline, read_record, save_pipeline
from .sampling import sample_images


def write_release(folder: Path, release: Path) -> bool:
    """Load the pipeline, try it, and save it afresh. Returns whether it got a card of ours."""
    pipeline = as_pipeline(folder)
    record = read_record(str(folder))
    if not all(torch.isfinite(weight).all() for weight in pipeline.unet.parameters()):
        raise ValueError(f"Some weights in {folder} are not finite. Publish an earlier checkpoint.")
    try:
        sample_images(pipeline, [0], seed=0, steps=2)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{folder} loads but does not generate: {error}. Save the model again.") from error
    if record:
        record["base_model"] = hub_id(record["base_model"])
    save_pipeline(pipeline, release, record)
    return record is not None
