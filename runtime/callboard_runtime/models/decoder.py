"""The decoder of Llama, Mistral, Qwen2 and Qwen3, which differ only in their configs."""

from typing import Generic

import attrs

from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.ops import Attention, Matrix, Ops, Rows, Vector
from callboard_runtime.models.weights import Linear, Packer, Tensors, read_linear, same_values


@attrs.frozen
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    attention: Attention[Vector]
    output: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@attrs.frozen
class Decoder(Generic[Matrix, Vector]):
    config: DecoderConfig
    embedding: Matrix
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix

    def forward(self, ops: Ops[Rows, Matrix, Vector]) -> Rows:
        """The final states of a tick's outputs. The back end applies `head`, a slice at a time."""
        eps = self.config.eps
        residual, delta = ops.embed(self.embedding), None  # [rows, hidden]
        for layer in self.layers:
            residual, x = ops.add_norm(residual, delta, layer.attention_norm, eps)
            x = ops.linear(x, layer.qkv)  # [rows, (heads + 2 * kv_heads) * head_dim]
            x = ops.attend(x, layer.attention)  # [rows, heads * head_dim]
            if layer is self.layers[-1]:  # The other rows were needed only for the cache.
                residual, x = ops.keep_outputs(residual), ops.keep_outputs(x)
            delta = ops.linear(x, layer.output)
            residual, x = ops.add_norm(residual, delta, layer.mlp_norm, eps)
            x = ops.gated_linear(x, layer.gate_up)  # [rows, intermediate]
            delta = ops.linear(x, layer.down)
        return ops.add_norm(residual, delta, self.final_norm, eps)[1]  # [outputs, hidden]


def load_decoder(
    config: DecoderConfig, tensors: Tensors, packer: Packer[Matrix, Vector]
) -> Decoder[Matrix, Vector]:
    hidden, intermediate, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.heads * head_dim, config.kv_heads * head_dim

    def linear(name: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        return read_linear(tensors, name, outputs, inputs, biased)

    def norm(name: str, size: int) -> Vector:
        return packer.vector(tensors.read(f"{name}.weight", size))

    def layer(index: int) -> Layer[Matrix, Vector]:
        at = f"model.layers.{index}"
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm", hidden),
            qkv=packer.matrix(
                linear(f"{at}.self_attn.q_proj", queries, hidden, config.qkv_bias),
                linear(f"{at}.self_attn.k_proj", keys, hidden, config.qkv_bias),
                linear(f"{at}.self_attn.v_proj", keys, hidden, config.qkv_bias),
            ),
            attention=Attention(
                layer=index,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=head_dim,
                frequencies=config.frequencies,
                sliding_window=config.sliding_windows[index],
                query_norm=norm(f"{at}.self_attn.q_norm", head_dim) if config.qk_norm else None,
                key_norm=norm(f"{at}.self_attn.k_norm", head_dim) if config.qk_norm else None,
                eps=config.eps,
            ),
            output=packer.matrix(
                linear(f"{at}.self_attn.o_proj", hidden, queries, config.output_bias)
            ),
            mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
            gate_up=packer.gated_matrix(
                linear(f"{at}.mlp.gate_proj", intermediate, hidden, config.mlp_bias),
                linear(f"{at}.mlp.up_proj", intermediate, hidden, config.mlp_bias),
            ),
            down=packer.matrix(
                linear(f"{at}.mlp.down_proj", hidden, intermediate, config.mlp_bias)
            ),
        )

    def vocabulary(name: str) -> Linear:
        return linear(name, config.vocab_size, hidden)

    # The largest tensors go first, while the copy that packing needs has memory to itself.
    head = embedding = packer.matrix(vocabulary("model.embed_tokens"))
    # Like transformers, trust a stored head that differs from the embedding over the config.
    if not config.tied_head or (
        "lm_head.weight" in tensors
        and not same_values(vocabulary("lm_head").weight, vocabulary("model.embed_tokens").weight)
    ):
        head = packer.matrix(vocabulary("lm_head"))
    layers = [layer(index) for index in range(config.layers)]
    return Decoder(config, embedding, layers, norm("model.norm", hidden), head)
