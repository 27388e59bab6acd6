"""The simplest API: an image in, JSON out. Its fields are those of the Python client."""

from aiohttp import web

from convserve_server.call import Call
from convserve_server.errors import InvalidRequestError
from convserve_server.http_api.bodies import Bodies, json_response
from convserve_server.model import Answer, Model, only_answer
from convserve_server.service import Service, whole_number

_OPTIONS = ("version", "top_k")


def plain_routes(service: Service, bodies: Bodies) -> list[web.RouteDef]:
    async def classify(request: web.Request) -> web.Response:
        with Call("http") as call:
            if unknown := [name for name in request.query if name not in _OPTIONS]:
                raise InvalidRequestError(
                    f"There is no option {unknown[0][:40]!r}. There are {' and '.join(_OPTIONS)}."
                )
            version, top_k = (whole_number(request.query.get(name, ""), name) for name in _OPTIONS)
            model = service.find(call, request.match_info["name"], version)
            reply = await service.submit(call, model, [await bodies.image(request)], top_k)
            return json_response(_result(only_answer(await reply)))

    async def list_models(request: web.Request) -> web.Response:
        models = [
            {**_facts(m, "name"), "classes": len(m.labels), "input_shape": m.preprocessing.shape}
            for m in service.repository.models
        ]
        return json_response({"models": models})

    return [web.get("/v1/models", list_models), web.post("/v1/models/{name}/classify", classify)]


def _facts(model: Model, name_field: str) -> dict[str, object]:
    return {
        name_field: model.name,
        "version": model.version,
        "precision": model.engine.precision,
        "device": model.engine.device,
    }


def _result(answer: Answer) -> dict[str, object]:
    ranked = zip(answer.classes, answer.probabilities, strict=True)
    return {
        "predictions": [
            {"index": index, "label": answer.model.labels[index], "probability": probability}
            for index, probability in ranked
        ],
        **_facts(answer.model, "model"),
        "batch_size": answer.batch_size,
        "timing": {
            "queue_ms": answer.queue_ms,
            "decode_ms": answer.decode_ms,
            "inference_ms": answer.inference_ms,
        },
    }
