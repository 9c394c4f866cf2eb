"""The plan's [model], and [rotary], which changes its config."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, field_validator

from meshwright.options import MAY_CHANGE_ON_RESUME, ModelName, Names, Options, PlanPath
from meshwright_layers.options.values import Factors, as_json

Vision = Literal["off", "frozen", "projector", "all"]


class ModelOptions(Options):
    """Which model to load or to train from scratch, and how it runs."""

    name: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A pretrained model or a LoRA adapter: its name on the Hugging Face Hub, or a folder."""
    revision: str = Field("main", min_length=1, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A branch, tag or commit on the Hub."""
    subfolder: str | None = None
    """The folder that has the model's files, inside its repository on the Hub or inside its own folder."""
    token: SecretStr | None = Field(None, exclude=True)
    """The Hub's access token, for private and gated models. It is never written out. Left out, it is `HF_TOKEN` or the
    saved login.
    """
    cache_dir: PlanPath | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The folder that caches downloads. Left out, it is huggingface_hub's cache."""
    offline: bool = Field(False, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Offline mode: use only the cache, as `HF_HUB_OFFLINE=1` does."""
    trust_remote_code: bool = Field(False, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Run the custom Python code that comes with the model."""
    from_config: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Train from scratch, with random init, in place of `name`. It is a model family's name, a config file, or a folder
    or a model on the Hub whose config to use.
    """
    config: Annotated[dict[str, Any], BeforeValidator(as_json)] = Field(default_factory=dict)
    """Overrides of keys in the model's config, such as `{ num_hidden_layers = 4 }`. In an image-text model they are the
    language model's keys, and a table such as `vision_config` holds those of another part.
    """
    dequantize: bool = False
    """Load a model that is stored quantized as if it were dense, so that all its weights can train."""
    vision: Vision | None = None
    """For an image-text model in PyTorch: whether its vision tower and projector are left out (`off`) or loaded, and
    which of them train: neither (`frozen`), the projector (`projector`) or both (`all`). With `[lora]`, the projector
    trains in full and the tower gets adapters. Left out, it is `frozen` if there are images, and otherwise `off`.
    """
    wrapper: bool = True
    """Open an image-text model as the class that its checkpoint names. With `false`, PyTorch opens it as
    `AutoModelForCausalLM` does, and treats all its parts alike. Qwen3.5 is then its text model, whose adapter has other
    keys.
    """
    tokenizer: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """A model on the Hub, or a folder, whose tokenizer to use. Left out, it is the model's own."""
    add_tokens: Names = ()
    """New tokens to add to the tokenizer's vocabulary. The embeddings are resized to hold them."""
    context: int | None = Field(None, ge=2)
    """A longer context length, in tokens. Alone it only moves the limit: `[rotary]` (RoPE scaling) stretches the
    trained positions over it. Left out, it is the model's.
    """
    remat: Literal["none", "dots", "dots_no_batch", "full", "offload"] = Field(
        "none", json_schema_extra=MAY_CHANGE_ON_RESUME
    )
    """Gradient checkpointing, also called activation checkpointing or rematerialization. For the backward pass, each
    block keeps everything (`none`), the outputs of linear layers and attention (`dots`), those of linear layers
    (`dots_no_batch`), only its input (`full`), or only that and in the host's memory (`offload`), and recomputes the
    rest. Left out, `train` takes one of the last two if nothing else fits in memory.
    """
    mlp_chunk: int | None = Field(None, gt=0, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """Chunked MLP: how many tokens of a sequence an MLP takes at a time, keeping none of their hidden activations. Left
    out, it takes whole sequences.
    """
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout rate, for all of the model's dropout. Left out, it is 0 for a model that is loaded, and `prepare`
    leaves a model's own rates.
    """
    balance_loss: float = Field(0.0, ge=0)
    """The weight of the auxiliary load-balancing loss of a mixture of experts (MoE). It makes the result depend on the
    micro-batch size and the mesh.
    """

    @property
    def origin(self) -> str | None:
        """`name`, or else `from_config`."""
        return self.name or self.from_config

    @property
    def loads_towers(self) -> bool:
        return self.vision not in (None, "off")

    @field_validator("subfolder")
    @classmethod
    def _check_subfolder(cls, subfolder: str | None) -> str | None:
        path = PurePosixPath(subfolder or "")
        if path.is_absolute() or ".." in path.parts:
            raise ValueError("it should be a relative path that stays inside the model's folder")
        return path.as_posix() if path.parts else None

    @field_validator("add_tokens")
    @classmethod
    def _check_tokens(cls, tokens: Names) -> Names:
        if "" in tokens or len(set(tokens)) < len(tokens):
            raise ValueError("each token should be given once, and none be empty")
        return tuple(map(str, tokens))


class RotaryOptions(Options):
    """RoPE scaling: changes the rotary embedding for a longer context. The kinds and their keys are transformers'.

    A key that is left out keeps the model's own value. With a new kind, all but `theta` take transformers' defaults.
    """

    name: Literal["default", "linear", "dynamic", "yarn", "longrope", "llama3"] | None = None
    """The kind of RoPE scaling (`rope_type`), which says how the frequencies are stretched."""
    theta: float | None = Field(None, gt=1)
    """The base of the frequencies (`rope_theta`)."""
    factor: float | None = Field(None, ge=1)
    """The scaling factor: the new context length over the trained one. `model.context` gives it too."""
    attention_factor: float | None = Field(None, gt=0)
    """For `yarn` and `longrope`: the factor on the rotated queries and keys."""
    beta_fast: float | None = Field(None, gt=0)
    """For `yarn`: pairs of features that rotate more often than this in the trained context are not slowed."""
    beta_slow: float | None = Field(None, gt=0)
    """For `yarn`: pairs of features that rotate less often than this in the trained context are slowed in full."""
    low_freq_factor: float | None = Field(None, gt=0)
    """For `llama3`: pairs of features that rotate less often than this in the trained context are slowed in full."""
    high_freq_factor: float | None = Field(None, gt=0)
    """For `llama3`: pairs of features that rotate more often than this in the trained context are not slowed."""
    short_factor: Factors | None = None
    """For `longrope`: the divisor of each pair's frequency, in a document that fits the trained context."""
    long_factor: Factors | None = None
    """For `longrope`: the divisor of each pair's frequency, in a longer document."""
