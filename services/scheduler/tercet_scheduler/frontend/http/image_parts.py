"""The base of each API's part for an image."""

from typing import Self

from pydantic import PrivateAttr, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.body_fields import Body
from tercet_scheduler.input_processing.media.data_urls import decode_data_url, is_data_url


class ImagePart(Body):
    """Decodes its base64 as it is validated, so that an error has the part's place in the body."""

    _image: pb.Image = PrivateAttr()

    def to_block(self) -> pb.ContentBlock:
        return pb.ContentBlock(image=self._image)

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(image=self._image)

    def read_image(self) -> pb.Image:
        """Raises ValueError."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _keep_image(self) -> Self:
        self._image = self.read_image()
        return self


def image_at(url: str) -> pb.Image:
    if not url:
        raise ValueError("the image's URL is empty")
    return pb.Image(data=decode_data_url(url)) if is_data_url(url) else pb.Image(url=url)
