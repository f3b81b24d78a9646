"""onnxruntime behind uvicorn, for `dnn-small`: as a bare ASGI application, and under FastAPI.

Both take the requests that `oxteam serve` takes. MODEL in the environment names the ONNX file.
"""

import os
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import onnxruntime
import orjson
from fastapi import FastAPI, Request, Response

Message = dict[str, Any]
JSON_LENGTH = "inference-header-content-length"
IDS = [f"C{n}" for n in range(1, 27)]

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(os.environ["MODEL"], options)


def predict(body: bytes) -> bytes:
    row = orjson.loads(body)
    feed = dict(zip(IDS, np.array([row[name] for name in IDS], np.int64).reshape(-1, 1, 1)))
    feed["dense"] = np.array([row["dense"]], np.float32)
    answer: bytes = orjson.dumps({"outputs": {"pred": session.run(["pred"], feed)[0][0].tolist()}})
    return answer


def infer(body: bytes, start: int) -> bytes:
    feed = {}
    for tensor in orjson.loads(body[:start])["inputs"]:
        rows, width = tensor["shape"]
        dtype = np.float32 if tensor["datatype"] == "FP32" else np.int64
        feed[tensor["name"]] = np.frombuffer(body, dtype, rows * width, start).reshape(rows, width)
        start += tensor["parameters"]["binary_data_size"]
    scores = session.run(["pred"], feed)[0]
    size = {"binary_data_size": scores.nbytes}
    output = {"name": "pred", "datatype": "FP32", "shape": scores.shape, "parameters": size}
    answer: bytes = orjson.dumps({"outputs": [output]}) + scores.tobytes()
    return answer


async def bare(
    scope: Message,
    receive: Callable[[], Awaitable[Message]],
    send: Callable[[Message], Awaitable[None]],
) -> None:
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    if scope["path"] == "/predict":
        answer = predict(body)
    else:
        answer = infer(body, int(dict(scope["headers"])[JSON_LENGTH.encode()]))
    headers = [(b"content-length", b"%d" % len(answer))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": answer})


async def predict_route(request: Request) -> Response:
    return Response(predict(await request.body()))


async def infer_route(request: Request) -> Response:
    return Response(infer(await request.body(), int(request.headers[JSON_LENGTH])))


framework = FastAPI()
framework.add_api_route("/predict", predict_route, methods=["POST"])
framework.add_api_route("/v2/models/model/infer", infer_route, methods=["POST"])
