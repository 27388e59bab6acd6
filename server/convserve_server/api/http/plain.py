"""The simplest API: images in, JSON out. Its fields are those of the Python client."""

import msgspec
from aiohttp import web

from convserve_server.api.http.bodies import json_response, read_images
from convserve_server.api.offload import offloaded
from convserve_server.errors import InvalidRequestError
from convserve_server.repository.model import Model, Outcome, Served, only_answer, values_in
from convserve_server.scheduling.memory import Upload
from convserve_server.scheduling.service import Service, whole_number
from convserve_server.telemetry.call import Call

_OPTIONS = ("version", "top_k", "embedding", "batch")
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


def plain_routes(service: Service) -> list[web.RouteDef]:
    def model_of(request: web.Request) -> Model:
        return service.repository.find(request.match_info["name"], _number(request, "version"))

    async def classify(request: web.Request) -> web.Response:
        with Call("http", request.headers) as call:
            if unknown := [name for name in request.query if name not in _OPTIONS]:
                raise InvalidRequestError(
                    f"There is no option {unknown[0][:40]!r}. Choose from: {', '.join(_OPTIONS)}."
                )
            top_k, embedding = _number(request, "top_k"), _switch(request, "embedding")
            batch = _switch(request, "batch")
            model = service.find(call, request.match_info["name"], _number(request, "version"))
            with Upload(service.memory) as upload:
                images = await read_images(request, upload)
                reply = await service.submit(call, model, images, top_k, embedding=embedding)
            del images
            outcomes = await reply
            if len(outcomes) == 1 and not batch:
                return json_response(_result(only_answer(outcomes)))
            return await offloaded(values_in(outcomes), lambda: _results(outcomes))

    async def preview(request: web.Request) -> web.Response:
        with Call("http-preview", request.headers):
            recipe = model_of(request).preprocessing
            with Upload(service.memory) as upload:
                reply = service.previews.submit((await read_images(request, upload))[0], recipe)
            return web.Response(body=await reply, content_type="image/png")

    async def labels(request: web.Request) -> web.Response:
        model = model_of(request)
        return json_response(
            {"model": model.name, "version": model.version, "labels": model.labels}
        )

    async def list_models(request: web.Request) -> web.Response:
        repository = service.repository
        models = [
            {
                **_facts(m, "name", draft=True),
                "default": repository.is_default(m),
                "head": m.head,
                "classes": len(m.labels),
                "input_shape": m.preprocessing.shape,
            }
            for m in repository.models
        ]
        return json_response({"models": models})

    return [
        web.get("/v1/models", list_models),
        web.get("/v1/models/{name}/labels", labels),
        web.post("/v1/models/{name}/classify", classify),
        web.post("/v1/models/{name}/preview", preview),
    ]


def _number(request: web.Request, name: str) -> int:
    return whole_number(request.query.get(name, ""), name)


def _switch(request: web.Request, name: str) -> bool:
    if (on := _SWITCH.get(request.query.get(name, "0").lower())) is None:
        raise InvalidRequestError(f"The option {name} must be true or false.")
    return on


def _facts(model: Model, name_field: str, draft: bool) -> dict[str, object]:
    return {
        name_field: model.name,
        "version": model.version,
        "precision": model.precision,
        "device": model.device,
    } | ({"draft": draft} if model.has_draft else {})


def _results(outcomes: list[Outcome]) -> web.Response:
    """Each is encoded by itself, so that no one step holds the GIL for long."""
    each = (_result(o) if isinstance(o, Served) else {"error": str(o)} for o in outcomes)
    return json_response({"results": [msgspec.Raw(msgspec.json.encode(r)) for r in each]})


def _result(served: Served) -> dict[str, object]:
    model, answer, *_ = served
    ranked = zip(answer.classes, answer.probabilities, strict=True)
    return {
        "predictions": [
            {"index": index, "label": model.labels[index], "probability": probability}
            for index, probability in ranked
        ],
        **_facts(model, "model", answer.draft),
        "batch_size": answer.batch.size,
        "timing": dict(
            zip(("queue_ms", "decode_ms", "inference_ms"), served.stages_ms, strict=True)
        ),
    } | ({"embedding": served.embedding} if served.with_embedding else {})
