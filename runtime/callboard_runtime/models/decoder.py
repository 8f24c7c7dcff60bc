"""The decoder of every family: Llama, Mistral, Qwen2, Qwen3, Qwen3.5 and Gemma 3.

An embedding's scale is never applied. The residual is kept divided by it, which norms cannot tell
once their epsilon is divided too, and what joins the residual is divided by its own norm's weights.
"""

from typing import Generic

import attrs

from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.mixers import DeltaNet, SelfAttention
from callboard_runtime.models.ops import Ops, Rows
from callboard_runtime.models.stock import Loader, Matrix, Part, Projection, Stock, Vector
from callboard_runtime.models.weights import Packer, Tensors, read_weight, same_values

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@attrs.frozen
class Layer(Generic[Matrix, Vector]):
    mixer_norm: Vector
    mixer: SelfAttention[Matrix, Vector] | DeltaNet[Matrix, Vector]
    mixed_norm: Vector | None
    mlp_norm: Vector
    gate_up: Projection[Matrix]
    down: Projection[Matrix]
    down_norm: Vector | None


@attrs.frozen
class Decoder(Generic[Matrix, Vector]):
    config: DecoderConfig
    embedding: Matrix
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix
    stock: Stock[Matrix, Vector]

    def forward(self, ops: Ops[Rows, Matrix, Vector]) -> Rows:
        """The final states of a tick's outputs. The back end applies `head`, a slice at a time."""
        config = self.config
        eps = config.eps / config.embedding_scale**2

        def finish(x: Rows, projection: Projection[Matrix], norm: Vector | None) -> Rows:
            delta = ops.linear(x, *projection)
            return delta if norm is None else ops.norm(delta, norm, config.eps)

        residual, delta = ops.embed(self.embedding), None  # [rows, hidden]
        for layer in self.layers:
            residual, x = ops.add_norm(residual, delta, layer.mixer_norm, eps)
            x = layer.mixer.mix(ops, x)
            if layer is self.layers[-1]:  # The other rows were needed only for the cache.
                residual, x = ops.keep_outputs(residual), ops.keep_outputs(x)
            delta = finish(x, layer.mixer.output, layer.mixed_norm)
            residual, x = ops.add_norm(residual, delta, layer.mlp_norm, eps)
            x = ops.gated_linear(x, *layer.gate_up, config.activation)  # [rows, intermediate]
            delta = finish(x, layer.down, layer.down_norm)
        return ops.add_norm(residual, delta, self.final_norm, eps)[1]  # [outputs, hidden]


def load_decoder(
    config: DecoderConfig,
    tensors: Tensors,
    packer: Packer[Matrix, Vector],
    previous: Decoder[Matrix, Vector] | None = None,
) -> Decoder[Matrix, Vector]:
    """With `previous`, any tensors may be missing. The two decoders then share those weights."""
    loader = Loader(tensors, packer, previous.stock if previous else None)
    hidden, intermediate, net = config.hidden_size, config.intermediate_size, config.delta_net

    def norm(name: str, scale: float = 1.0) -> Vector:
        return loader.vector(
            f"{name}.weight", hidden, prepare=lambda weight: (weight + config.norm_offset) * scale
        )

    def post_norm(name: str) -> Vector | None:
        return norm(name, 1 / config.embedding_scale) if config.post_norms else None

    def layer(index: int) -> Layer[Matrix, Vector]:
        at = f"model.layers.{index}"
        before_mlp = "pre_feedforward" if config.post_norms else "post_attention"
        return Layer(
            mixer_norm=norm(f"{at}.input_layernorm"),
            mixer=DeltaNet.load(config, net, index, loader)
            if net and index in net.layers
            else SelfAttention.load(config, index, loader),
            mixed_norm=post_norm(f"{at}.post_attention_layernorm"),
            mlp_norm=norm(f"{at}.{before_mlp}_layernorm"),
            gate_up=loader.projection(
                Part(f"{at}.mlp.gate_proj", intermediate, hidden, config.mlp_bias),
                Part(f"{at}.mlp.up_proj", intermediate, hidden, config.mlp_bias),
                gated=True,
            ),
            down=loader.projection(
                Part(f"{at}.mlp.down_proj", hidden, intermediate, config.mlp_bias)
            ),
            down_norm=post_norm(f"{at}.post_feedforward_layernorm"),
        )

    # The largest tensors go first, while the copy that packing needs has memory to itself.
    shape = config.vocab_size, hidden
    head = embedding = loader.matrix(Part("model.embed_tokens", *shape))
    tied = previous.head is previous.embedding if previous else config.tied_head
    # Like transformers, trust a stored head that differs from the embedding over the config.
    if not tied or (
        HEAD in tensors
        and not same_values(*(read_weight(tensors, name, *shape) for name in (HEAD, EMBEDDING)))
    ):
        head = loader.matrix(Part("lm_head", *shape))
    layers = [layer(index) for index in range(config.layers)]
    return Decoder(config, embedding, layers, norm("model.norm"), head, loader.stock)
