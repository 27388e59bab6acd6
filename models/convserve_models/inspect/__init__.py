"""Builds the report of `convserve inspect`.

torch and onnx are imported only by the sources and options that need them.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from convserve_models.bundle import Bundle, DamagedBundleError, is_bundle
from convserve_models.choices import EXTRAS, missing_module_error
from convserve_models.cost.layers import LAYERS_FILE, Account, MisfitError, Size, sides
from convserve_models.cost.pairing import resized
from convserve_models.errors import ModelError
from convserve_models.inspect.report import BundleFacts, Report, Timing, VariantFacts
from convserve_models.zoo import ZOO, ZooModel

if TYPE_CHECKING:
    from onnx import ModelProto

    from convserve_models.cost.graph import GraphCount

_FOLDED = (
    "These counts come from the ONNX graph. Normalization layers that were folded into it can't be "
    "recovered, so the original network may have more parameters."
)
_INTEGER_OPERATORS = {"ConvInteger", "DequantizeLinear", "MatMulInteger", "QLinearConv"}


def inspect_model(model: str, size: Size | None = None, timed: bool = False) -> Report:
    """`model` is a bundle, a zoo name or an ONNX file, tried in that order."""
    path = Path(model)
    try:
        if is_bundle(path):
            return _inspect_bundle(Bundle.open(path), size, timed)
        if model in ZOO:
            return _inspect_zoo(ZOO[model], size, timed)
        if path.is_file():
            return _inspect_file(path, size, timed)
    except MisfitError as error:
        if size is None:
            raise ModelError(
                f"{model} is not a valid network: {error}. Export it again."
            ) from error
        raise ModelError(
            f"{model} can't take an input of {sides(size)}: {error}. Choose another --size, or "
            "leave it out to use the network's own size."
        ) from error
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS["export"]:
            raise
        extra = "onnx" if error.name in EXTRAS["onnx"] else "export"
        raise missing_module_error(error.name, extra) from error
    raise ModelError(
        f"{model!r} is not a zoo model ({', '.join(ZOO)}), a bundle's folder or an .onnx file."
    )


def _inspect_zoo(model: ZooModel, size: Size | None, timed: bool) -> Report:
    import torch

    from convserve_models.cost.network import count_network
    from convserve_models.zoo.networks import build_network

    recipe = model.preprocessing
    classes = len(model.labels)
    with torch.device("meta"):
        network = build_network(model, classes)
    account = count_network(network, (*(size or recipe.shape[:2]), recipe.channels))
    if not timed:
        return _report(model.name, account, "definition", {}, [])

    from convserve_models.export.sources.pytorch import TorchNetwork

    graph = TorchNetwork(build_network(model, classes)).to_onnx(recipe)
    timing = _time(_count(Path(model.name), size, graph), account)
    note = "Timed with random weights. To time int8 as well, export a bundle and inspect that."
    return _report(model.name, account, "definition", {"fp32": timing}, [note])


def _inspect_file(path: Path, size: Size | None, timed: bool) -> Report:
    count = _count(path, size)
    timings = {_precision(count): _time(count, count.account)} if timed else {}
    return _report(path.name, count.account, "graph", timings, [])


def _inspect_bundle(bundle: Bundle, size: Size | None, timed: bool) -> Report:
    manifest = bundle.manifest
    graphs = {name: bundle.folder / v.plain_graph for name, v in manifest.variants.items()}
    defined = _read_layers(bundle)
    if defined is None:
        account = _count(graphs["fp32"], size).account
    elif size and size != defined.input_shape[:2]:
        before, after = (_count(graphs["fp32"], each).account for each in (None, size))
        account = resized(defined, before, after)
    else:
        account = defined

    timings, notes = {}, []
    for precision, graph in graphs.items() if timed else ():
        if precision == "fp16":
            notes.append("fp16 is served only on a GPU, and is not timed.")
        else:
            timings[precision] = _time(_count(graph, size), account)

    facts = BundleFacts(
        source=manifest.source,
        classes=len(manifest.labels),
        preprocessing=manifest.preprocessing,
        variants={
            name: VariantFacts(weights_bytes=bundle.weights(name).stat().st_size, gate=variant.gate)
            for name, variant in manifest.variants.items()
        },
        draft=manifest.draft,
    )
    return _report(
        manifest.name, account, "definition" if defined else "graph", timings, notes, facts
    )


def _read_layers(bundle: Bundle) -> Account | None:
    if LAYERS_FILE not in bundle.manifest.sha256:
        return None
    try:
        return msgspec.json.decode((bundle.folder / LAYERS_FILE).read_bytes(), type=Account)
    except msgspec.DecodeError as error:
        raise DamagedBundleError(bundle.folder, f"{LAYERS_FILE} is not valid ({error})") from error


def _count(path: Path, size: Size | None, model: "ModelProto | None" = None) -> "GraphCount":
    from convserve_models.cost.graph import GraphCount
    from convserve_models.cost.shapes import ShapedGraph, read_model

    try:
        return GraphCount(ShapedGraph(model or read_model(path), path, size))
    except (LookupError, TypeError, ValueError) as error:  # onnx raises these for a bad node.
        raise ModelError(
            f"{path} is not a well-formed ONNX model ({type(error).__name__}: {error}). Copy or "
            "export it again."
        ) from error


def _time(count: "GraphCount", account: Account) -> Timing:
    from convserve_models.inspect.timing import time_layers

    return time_layers(count, account.layers)


def _precision(count: "GraphCount") -> str:
    if any(node.op_type in _INTEGER_OPERATORS for node in count.graph.nodes):
        return "int8"
    halved = any(count.graph.element_type(node.output[0]) == "float16" for node in count.nodes)
    return "fp16" if halved else "fp32"


def _report(
    name: str,
    account: Account,
    counted_from: Literal["definition", "graph"],
    timings: dict[str, Timing],
    notes: list[str],
    bundle: BundleFacts | None = None,
) -> Report:
    caveats = [_FOLDED] if counted_from == "graph" else []
    if account.uncounted:
        caveats.append(f"The multiply-adds of {', '.join(account.uncounted)} are not counted.")
    return Report(
        model=name,
        counted_from=counted_from,
        input_shape=account.input_shape,
        parameters=sum(layer.parameters for layer in account.layers),
        multiply_adds=sum(layer.multiply_adds for layer in account.layers),
        layers=account.layers,
        timings=timings,
        bundle=bundle,
        notes=caveats + notes,
    )
