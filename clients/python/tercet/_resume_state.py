"""Tracks what has arrived of a streamed reply, to build the request that resumes it."""

from tercet.v1 import inference_pb2 as pb


class ResumeState:
    def __init__(self, request: pb.GenerateRequest) -> None:
        self.complete = False
        self._request = request  # Kept up to date, so that it asks for only what has not arrived.
        self._choices: dict[int, pb.ResumedChoice] | None = None  # The request's own, by index.

    def next_request(self) -> pb.StreamGenerateRequest:
        return pb.StreamGenerateRequest(request=self._request)

    def add(self, message: pb.StreamGenerateResponse) -> None:
        """Records a message, and clears the fields that a resumed stream repeats from its first message."""
        if self._choices is None:
            self._choices = self._begin(message)
        elif message.request_id:
            message.request_id, message.model, message.seed = "", "", 0
            message.weight_version = ""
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
        request.weight_version = first.weight_version
        if request.resume_token_ids:
            request.resume_choices.add(token_ids=request.resume_token_ids)
            request.ClearField("resume_token_ids")
        return {choice.index: choice for choice in request.resume_choices}
