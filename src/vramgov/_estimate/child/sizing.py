"""The options that shape a made-up batch. One that the model has no use for is refused."""

from ..._core import InvalidInput
from ..request import EstimateRequest

LENGTH = 512
_IMAGE_SIDE = 224


class ShapeOptions:
    def __init__(self, request: EstimateRequest) -> None:
        self._request = request
        self._unused = {name for name in ("seq_len", "padded") if getattr(request, name)}
        self.shape = request.input_shape
        self.used_length = 0  # of the batch's sequences, if it has any
        self.notes: list[str] = []

    def length(self, usual: int = 0) -> int:
        self._unused.discard("seq_len")
        self.used_length = self._request.seq_len or usual
        return self.used_length

    def is_padded(self) -> bool:
        self._unused.discard("padded")
        return self._request.padded

    def guess_image_side(self) -> int:
        self.notes.append(
            f"The model names no image size, so {_IMAGE_SIDE}x{_IMAGE_SIDE} is a guess. Larger "
            "images take more: give --input-shape."
        )
        return _IMAGE_SIDE

    def refuse_unused(self, model: object) -> None:
        if self._unused:
            beside = " with this input shape" if self.shape else ""
            raise InvalidInput(
                f"{' and '.join(sorted(self._unused))} would have no effect on "
                f"{type(model).__name__}{beside}. Leave it out."
            )
