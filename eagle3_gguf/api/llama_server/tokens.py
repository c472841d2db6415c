"""Answers `/tokenize` in llama-server's shape."""

from eagle3_gguf.api.llama_server.requests import TokenizeRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.text.prompter import Prompter


def tokenize_reply(prompter: Prompter, request: TokenizeRequest) -> Json:
    """Returns the token ids of the request's text, each with its piece if the request asks for that."""

    def with_piece(token: int) -> Json:
        piece = prompter.model.piece(token, special=True)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            # llama-server also gives a token that is only part of a character as a list of bytes.
            return {"id": token, "piece": list(piece)}

    tokens = prompter.split(
        request.content, add_special=request.add_special, parse_special=request.parse_special
    )
    return {"tokens": list(map(with_piece, tokens)) if request.with_pieces else tokens}
