"""The tokenizer and chat template of the test models: ids 0 to 255 are bytes."""

import tokenizers

from callboard_runtime.text.tokenizer import BYTE_OF_CHARACTER, Tokenizer

TURN_END = 257
BASE_SIZE = 258

CHAT_TEMPLATE = """\
{%- if tools %}
    {{- '<|start|>tools\\nCall one with <tool_call>: ' + tools | tojson + '<|end|>' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{{- '<|start|>assistant\\n' }}
{%- if enable_thinking is defined %}
    {{- '<think>' if enable_thinking else '<think></think>' }}
{%- endif %}
"""


class ByteTokenizer(Tokenizer):
    """Text is encoded a byte a token. Longer pieces get ids on request, for scripts to use."""

    def __init__(self, size: int = BASE_SIZE) -> None:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(BYTE_OF_CHARACTER, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|start|>", "<|end|>"])
        super().__init__(backend)
        self._size = size
        self._piece_ids: dict[bytes, int] = {}
        self._pieces: dict[int, bytes] = {}

    def piece_id(self, piece: bytes) -> int:
        if len(piece) == 1:
            return piece[0]
        token = self._piece_ids.setdefault(piece, BASE_SIZE + len(self._piece_ids))
        if token >= self._size:
            raise ValueError(f"scripts can have {self._size - BASE_SIZE} distinct pieces")
        self._pieces[token] = piece
        return token

    def token_bytes(self, token: int) -> bytes:
        return self._pieces.get(token) or super().token_bytes(token)

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")
