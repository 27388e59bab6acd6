"""The simplest API: an image in, JSON out. Its fields are those of the Python client."""

from aiohttp import web

from convserve_server.api.http.bodies import Bodies, json_response
from convserve_server.errors import InvalidRequestError
from convserve_server.repository.model import Model, Served, only_answer
from convserve_server.scheduling.service import Service, whole_number
from convserve_server.telemetry.call import Call

_NUMBERS = ("version", "top_k")
_OPTIONS = (*_NUMBERS, "embedding")
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


def plain_routes(service: Service, bodies: Bodies) -> list[web.RouteDef]:
    async def classify(request: web.Request) -> web.Response:
        with Call("http") as call:
            if unknown := [name for name in request.query if name not in _OPTIONS]:
                raise InvalidRequestError(
                    f"There is no option {unknown[0][:40]!r}. There are {', '.join(_OPTIONS)}."
                )
            version, top_k = (whole_number(request.query.get(name, ""), name) for name in _NUMBERS)
            if (embedding := _SWITCH.get(request.query.get("embedding", "0").lower())) is None:
                raise InvalidRequestError("The option embedding is true or false.")
            model = service.find(call, request.match_info["name"], version)
            reply = await service.submit(
                call, model, [await bodies.image(request)], top_k, embedding=embedding
            )
            return json_response(_result(only_answer(await reply)))

    async def list_models(request: web.Request) -> web.Response:
        models = [
            {
                **_facts(m, "name", draft=True),
                "head": m.head,
                "classes": len(m.labels),
                "input_shape": m.preprocessing.shape,
            }
            for m in service.repository.models
        ]
        return json_response({"models": models})

    return [web.get("/v1/models", list_models), web.post("/v1/models/{name}/classify", classify)]


def _facts(model: Model, name_field: str, draft: bool) -> dict[str, object]:
    return {
        name_field: model.name,
        "version": model.version,
        "precision": model.precision,
        "device": model.device,
    } | ({"draft": draft} if model.has_draft else {})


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
