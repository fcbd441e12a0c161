"""What has arrived of a streamed reply, and so the request for the rest of it."""

from tercet.v1 import inference_pb2 as pb


class Transcript:
    def __init__(self, request: pb.GenerateRequest) -> None:
        self.complete = False
        self._request = request  # Kept up to date, so that it asks for only what has not arrived.
        self._choices: dict[int, pb.ResumedChoice] | None = None  # The request's own, by index.

    def request_for_rest(self) -> pb.StreamGenerateRequest:
        return pb.StreamGenerateRequest(request=self._request)

    def add(self, message: pb.StreamGenerateResponse) -> None:
        """Also clears what a resumed stream repeats, so that the reader cannot tell it from the first."""
        if self._choices is None:
            self._choices = self._begin(message)
        elif message.request_id:
            message.request_id, message.model, message.seed = "", "", 0
        for piece in message.choices:
            if piece.index not in self._choices:
                self._choices[piece.index] = self._request.resume_choices.add(index=piece.index)
            choice = self._choices[piece.index]
            choice.token_ids.extend(piece.token_ids)
            choice.finished = bool(piece.finish_reason)
        self.complete = message.HasField("usage")

    def _begin(self, first: pb.StreamGenerateResponse) -> dict[int, pb.ResumedChoice]:
        request = self._request
        request.request_id, request.seed = first.request_id, first.seed
        if request.resume_token_ids:
            request.resume_choices.add(token_ids=request.resume_token_ids)
            request.ClearField("resume_token_ids")
        return {choice.index: choice for choice in request.resume_choices}
