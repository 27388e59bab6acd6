"""Loads a classifier from its source. Sources need different packages, so imports are lazy."""

from pathlib import Path

from convserve_models.choices import ModelSpec
from convserve_models.errors import ModelError
from convserve_models.export.classifier import Classifier, SourceOptions
from convserve_models.progress import Progress
from convserve_models.zoo import ZOO


def load_classifier(model: ModelSpec, options: SourceOptions, progress: Progress) -> Classifier:
    if model.kind == "onnx":
        from convserve_models.export.sources.onnx_file import onnx_classifier

        return onnx_classifier(Path(model.target), options, progress)
    if model.kind == "program":
        from convserve_models.export.sources.saved_program import program_classifier

        return program_classifier(Path(model.target), options, progress)
    if model.kind == "hub" or (model.kind == "folder" and model.target not in ZOO):
        from convserve_models.export.sources.transformers_hub import transformers_classifier

        return transformers_classifier(model.target, options, progress)
    if model.kind == "timm":
        from convserve_models.export.sources.timm_hub import timm_classifier

        return timm_classifier(model.target, options, progress)
    if model.kind == "torchvision":
        from convserve_models.export.sources.torchvision_models import torchvision_classifier

        return torchvision_classifier(model.target, options, progress)
    if model.kind == "factory":
        from convserve_models.export.sources.own_code import factory_classifier

        return factory_classifier(model.target, options, progress)
    if model.target in ZOO:
        from convserve_models.export.sources.zoo import zoo_classifier

        if model.kind == "folder":
            progress.say(
                f"Using the zoo's {model.target}. To export the folder with that name, give "
                f"./{model.target} as MODEL."
            )
        return zoo_classifier(model.target, options, progress)
    raise ModelError(
        f"The zoo has no model {model.target!r}. It has {', '.join(ZOO)}. For other models, use "
        "timm:NAME, torchvision:NAME, MODULE:FACTORY, hf:OWNER/NAME, a save_pretrained folder, "
        "FILE.pt2 or FILE.onnx. To export a checkpoint, name its architecture as MODEL and give "
        "the file as --weights."
    )
