"""The zoo's catalog. It is plain data, so that the server can read it without torch."""

from dataclasses import dataclass
from pathlib import Path

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.bundle.presets import PRESETS
from convserve_models.errors import ModelError

DATA = Path(__file__).parent / "data"

ZOO_DRAFT = "mobilenet_v2"

_IMAGENET_TERMS = "trained on ImageNet, whose images are for non-commercial research"


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str

    def __str__(self) -> str:
        return f"https://huggingface.co/{self.repository}"


@dataclass(frozen=True, kw_only=True)
class ZooModel:
    """A network with its published weights, and the preprocessing and labels for those weights."""

    name: str
    network: str  # "module:class" in `networks`. The class takes the number of classes.
    weights: HubFile | Path | str  # A str is a URL.
    sha256: str
    licence: str
    preprocessing: Preprocessing
    labels_file: str = "imagenet_labels.txt"

    @property
    def labels(self) -> list[str]:
        return (DATA / self.labels_file).read_text(encoding="utf-8").splitlines()

    @property
    def int8_recipe_file(self) -> Path:
        """The stored int8 recipe and its gate result. The file does not exist for every model."""
        return DATA / f"{self.name}.int8.json"

    @property
    def draft_file(self) -> Path:
        """ZOO_DRAFT's stored threshold. The file exists only if the draft passed and saved time."""
        return DATA / f"{self.name}.draft.json"


_MODELS = (
    ZooModel(
        name="lenet5",
        network="lenet:LeNet5",
        weights=DATA / "lenet5.safetensors",
        sha256="8926cab99ed4adad3437860ba7614aa8773d7c83d9f408b331524c34be9efe7b",
        licence="MIT; trained on MNIST, by LeCun, Cortes and Burges",
        preprocessing=PRESETS["digit"],
        labels_file="digit_labels.txt",
    ),
    ZooModel(
        name="alexnet",
        network="alexnet:AlexNet",
        weights="https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
        sha256="7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
        licence=f"published by torchvision (BSD-3-Clause); {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet"],
    ),
    ZooModel(
        name="vgg16",
        network="vgg:VGG16",
        weights=HubFile("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
        sha256="57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
        licence=f"BSD-3-Clause; {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet"],
    ),
    ZooModel(
        name="resnet18",
        network="resnet:ResNet18",
        weights=HubFile("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        licence=f"Apache-2.0; {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet-235"],
    ),
    ZooModel(
        name="resnet50",
        network="resnet:ResNet50",
        weights=HubFile("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        licence=f"Apache-2.0; {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet-235"],
    ),
    ZooModel(
        name="mobilenet_v2",
        network="mobilenet:MobileNetV2",
        weights=HubFile("timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"),
        sha256="55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
        licence=f"Apache-2.0; {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet-bicubic"],
    ),
    ZooModel(
        name="efficientnet_b0",
        network="efficientnet:EfficientNetB0",
        weights=HubFile("timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"),
        sha256="d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
        licence=f"Apache-2.0; {_IMAGENET_TERMS}",
        preprocessing=PRESETS["imagenet-bicubic"],
    ),
)
ZOO = {model.name: model for model in _MODELS}


def zoo_model(name: str) -> ZooModel:
    if name not in ZOO:
        raise ModelError(f"The zoo has no model {name!r}. It has {', '.join(ZOO)}.")
    return ZOO[name]
