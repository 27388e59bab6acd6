"""Loads a transformers classifier from the Hugging Face Hub or from a `save_pretrained` folder."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from convserve_models.bundle.manifest import HeadName, Provenance
from convserve_models.errors import ModelError, first_few, summary
from convserve_models.export.classifier import NOT_STATED, Classifier, SourceOptions
from convserve_models.export.sources.observed import observe_preprocessing
from convserve_models.export.sources.pytorch import TorchNetwork
from convserve_models.inference.session import Floats
from convserve_models.progress import Progress

_HEADS: dict[str | None, HeadName] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}


def transformers_classifier(name: str, options: SourceOptions, progress: Progress) -> Classifier:
    if options.weights:
        raise ModelError(f"{name} contains its own weights. Leave out --weights.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = _load_module(name)
    config = module.config
    network = TorchNetwork(module)
    folder = Path(name)
    source = Provenance(
        architecture=f"transformers:{type(module).__name__}",
        weights=folder.resolve().name if folder.is_dir() else f"https://huggingface.co/{name}",
        weights_sha256=network.checksum(),
        licence=NOT_STATED,
    )

    known, bgr, hint = None, False, ""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        hint = f"Its image processor can't be loaded: {summary(error)}."
    else:

        def transform(image: Image.Image) -> Floats:
            return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0])

        if found := observe_preprocessing(transform):
            known, bgr = found
        else:
            hint = f"convserve can't reproduce its {_described(processor)}."
    recipe = options.preprocessing.resolve(known, name, hint)
    labels = [config.id2label[number] for number in sorted(config.id2label)]
    classifier = options.classifier(network, recipe, source, labels)
    return dataclasses.replace(
        classifier, bgr=bgr or classifier.bgr, head=_HEADS.get(config.problem_type)
    )


def _load_module(name: str) -> Any:
    try:
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",  # A configuration may name a kernel to download and run.
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # Unknown names and failed downloads raise many error types.
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{name} needs its repository's own code, which convserve never runs. If you trust "
                "that code, load the model in a function and export it as MODULE:FACTORY."
            ) from error
        raise ModelError(
            f"transformers can't load {name} as an image classifier: {summary(error)}. Check the "
            "name and your network connection."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ModelError(
            f"{name} has no weights for {first_few(missing)}, so its answers would be random. "
            "Export a model that was trained to classify images."
        )
    if module.config.problem_type == "regression":
        raise ModelError(f"{name} is a regression model, and convserve serves only classifiers.")
    return module


def _described(processor: Any) -> str:
    settings = processor.to_dict()
    names = ("size", "resample", "do_center_crop", "crop_size", "crop_pct", "do_pad")
    shown = [f"{name} {_plain(settings[name])}" for name in names if settings.get(name) is not None]
    return f"{type(processor).__name__} ({'; '.join(shown)})"


def _plain(setting: object) -> str:
    if isinstance(setting, dict):
        return ", ".join(f"{key}={value}" for key, value in setting.items() if value is not None)
    return str(setting)
