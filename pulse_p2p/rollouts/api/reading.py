"""From the bytes of a request to its fields, within the limits on a body."""

from typing import TypeVar

import fastapi
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from pulse_p2p.limits import MAX_HTTP_BODY_BYTES
from pulse_p2p.rollouts.api.fields import check_size, refusal

Model = TypeVar("Model", bound=BaseModel)


async def read(http: fastapi.Request) -> bytearray:
    raw = bytearray()
    async for part in http.stream():
        raw += part
        if len(raw) > MAX_HTTP_BODY_BYTES:
            raise HTTPException(413, f"The request is over {MAX_HTTP_BODY_BYTES} bytes.")
    return raw


def parse(kind: type[Model], raw: bytearray) -> Model:
    check_size(raw)
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        raise refusal(error) from None
