"""Loads a program saved by torch.export.save, as a .pt2 file."""

import dataclasses
import io
import json
import re
import tempfile
import zipfile
from pathlib import Path

import onnx
import torch
import torch.export.passes

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ModelError, summary
from convserve_models.export.classifier import Classifier, SourceOptions, own_source
from convserve_models.export.sources.onnx_file import OnnxNetwork
from convserve_models.export.sources.pytorch import as_onnx, scores_of
from convserve_models.inference.session import Floats
from convserve_models.progress import Progress

# The graph, raw tensors and their indexes. Other members are pickles or compiled code.
_PLAIN_MEMBER = re.compile(
    r"models/model\.json|data/(weights/weight_|constants/tensor_)\d+|data/\w+/\w+_config\.json"
    r"|archive_\w+|byteorder|\.data/\w+"
)
_EXAMPLES = "data/sample_inputs/model.pt"
_FACTORY = "a factory that returns torch.export.load(FILE).module(), as MODULE:FACTORY"


def program_classifier(path: Path, options: SourceOptions, progress: Progress) -> Classifier:
    if options.weights:
        raise ModelError("A .pt2 file contains its own weights. Leave out --weights.")
    network = _ProgramNetwork(_load(path))
    _, channels, height, width = network.shape
    given = options.preprocessing
    completed = dataclasses.replace(
        given, size=given.size or (height, width), channels=given.channels or channels
    )
    return options.classifier(network, completed.resolve(None, str(path)), own_source("pt2", path))


class _ProgramNetwork:
    reference = "PyTorch"
    advice = (
        "Save the program again from a module in eval() mode, with a dynamic batch axis "
        "(dynamic_shapes=({0: torch.export.Dim('batch')},))."
    )

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._program, self._module = program, program.module()
        names = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        if len(names) != 1 or getattr(inputs[0], "ndim", 0) != 4:
            raise ModelError("The program must take exactly one input, a batch of images.")
        # The sizes of the example that it was traced with.
        self.shape = [n if isinstance(n, int) else n.node.hint for n in inputs[0].shape]

    def run(self, image: Floats) -> Floats:
        return scores_of(self._module, image.repeat(self.shape[0], axis=0))[:1]

    def to_onnx(self, recipe: Preprocessing) -> onnx.ModelProto:
        """Goes through an ONNX file, because OnnxNetwork can make a fixed batch size dynamic."""
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(as_onnx(self._program), file := Path(scratch, "program.onnx"))
            return OnnxNetwork(file).to_onnx(recipe)

    def record_layers(self, recipe: Preprocessing, folder: Path) -> None:
        """Writes nothing, since only the graph is known."""


def _load(path: Path) -> torch.export.ExportedProgram:
    try:
        program = torch.export.load(_without_pickles(path))
        return torch.export.passes.move_to_device_pass(program, "cpu")
    except ModelError:
        raise
    except Exception as error:  # Each release of the format fails in its own way.
        raise ModelError(
            f"PyTorch {torch.__version__} can't load {path}: {summary(error)}. Check that it is a "
            "complete file from torch.export.save, and that this release of PyTorch wrote it."
        ) from error


def _without_pickles(path: Path) -> io.BytesIO:
    """Copies the archive without pickles or input guards, which torch.export.load would run."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy := io.BytesIO(), "w") as target:
        for member in source.namelist():
            name = member.partition("/")[2]
            data = source.read(member)
            if name == _EXAMPLES:
                data = b""
            elif name.startswith("extra/"):
                continue
            elif not _PLAIN_MEMBER.fullmatch(name) or (
                name.endswith("_config.json")
                and any(each["use_pickle"] for each in json.loads(data)["config"].values())
            ):
                raise ModelError(
                    f"{path} contains pickled objects or compiled code ({name}), which convserve "
                    f"does not run. If you trust the file, export it through {_FACTORY}."
                )
            elif name == "models/model.json":
                data = json.dumps(json.loads(data) | {"guards_code": []}).encode()
            target.writestr(member, data)
    copy.seek(0)
    return copy
