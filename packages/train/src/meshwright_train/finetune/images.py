"""What a job does about images: it loads the vision tower, refuses what cannot serve, and reckons their memory."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError
from meshwright.runtime.run import active
from meshwright_layers import Pretrained
from meshwright_layers.generation.images import ImageProcessing
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.documents import Encoder
from meshwright_train.finetune.data.image_tokens import ImageEncoder
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.records import Chat, Notes, escape_controls
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.sources import open_reader

# `meshwright plan` looks for images in so many rows of a source, and processes so many of those.
_SAMPLED_ROWS = 1000
_SAMPLED_IMAGE_ROWS = 8
_CHANNELS = 3
# Of a tower whose config does not say, as in most.
_USUAL_PATCH_SIZE = 14
# What a layer of a vision transformer keeps for a patch, in multiples of its width and of its MLP's.
_KEPT_PER_WIDTH = 8
_KEPT_PER_MLP_WIDTH = 2


def set_up_images(pretrained: Pretrained, first_place: str) -> ImageEncoder:
    """Give a model its vision tower, for data that have images.

    Args:
        pretrained: A model that is not prepared yet. Its plan has the objective.
        first_place: That of the first example with images, for errors.
    """
    plan = pretrained.plan
    try:
        _check_plan(plan)
        pretrained.use_images()
        processor = pretrained.processor
    except UsageError as error:
        raise UsageError(f"{escape_controls(first_place)} has an image. {error}") from error
    tuned_with = {} if pretrained.prompting is None else pretrained.prompting.image_options
    options = plan.data.image_options if "image_options" in plan.data.model_fields_set else tuned_with
    pretrained.plan = pretrained.plan.replace({"data.image_options": options})
    return ImageEncoder(ImageProcessing(processor, options, "data.image_options"), pretrained.config)


def _check_plan(plan: Plan) -> None:
    if plan.objective.output != "log_probs":
        raise UsageError(f"The objective {plan.objective.name} trains on text only. Use sft, or remove such rows.")
    mesh = None if active.run is None else active.run.mesh
    for axis, size in {} if mesh is None else mesh.sizes.items():
        if axis in ("tp", "sp") and size > 1:
            raise UsageError(f"mesh.{axis} cannot split a model that takes images. Use mesh.fsdp or mesh.dp.")


def sample_images(pretrained: Pretrained) -> tuple[int, int]:
    """Give a model its vision tower if the first rows of its local training data have images.

    Args:
        pretrained: A model that is not prepared yet.

    Returns:
        The most pixel values and the most tokens that one of those rows has. Without images, both are 0.
    """
    plan = pretrained.plan
    if getattr(pretrained.config, "vision_config", None) is None:
        return 0, 0
    chats: list[Chat] = []
    for source in plan.data.sources("train"):
        with suppress(UsageError):  # A plan may be for another machine, or for an objective that its data will choose.
            records = open_reader(plan, "train", source).records(Notes()) if _is_stored_locally(source) else ()
            with_images = (chat for chat in islice(records, _SAMPLED_ROWS) if isinstance(chat, Chat) and chat.images)
            chats += islice(with_images, _SAMPLED_IMAGE_ROWS)
    if not chats:
        return 0, 0
    image_encoder = set_up_images(pretrained, str(chats[0].where))
    vocab_size = pretrained.config.get_text_config().vocab_size
    encoder = Encoder(pretrained.tokenizer, read_template(plan), vocab_size, plan.data, image_encoder)
    documents = [document for encoded in encoder.encode(chats, Notes()) for document in encoded.documents]
    pixel_values = (document.images.prompts[-1].pixel_values for document in documents if document.images)
    return max(pixel_values, default=0), max((len(document.tokens) for document in documents), default=0)


def _is_stored_locally(source: Source) -> bool:
    return isinstance(source.path, Path) and not (source.path.is_fifo() or source.path.is_char_device())


def has_images(corpora: Iterable[Corpus]) -> bool:
    return any(corpus.images is not None for corpus in corpora)


def refuse_unused_keys(plan: Plan, training: list[Corpus] | None, corpora: list[Corpus]) -> None:
    """Refuse what the user's plan says about images, if it would do nothing.

    Args:
        plan: The user's plan.
        training: The examples to train on. None if the model is only evaluated.
        corpora: All the examples.
    """
    if training is None:
        return
    if plan.model.vision in ("projector", "all") and not has_images(training):
        raise UsageError(
            f'model.vision = "{plan.model.vision}" would train nothing, since no row of data.train has an image. '
            "Remove the key, or name data with images."
        )
    if plan.data.image_options and not has_images(corpora):
        raise UsageError("data.image_options would do nothing, since no row has an image. Remove the key.")


@dataclass(frozen=True)
class ImageMemory:
    """A rough estimate of the memory that images take in a step, beside the tower's weights.

    Attributes:
        pixel_values: The most numbers that the processor makes of one sequence's images.
        config: The model's config.
        trains_tower: Whether the backward pass goes through the tower.
    """

    pixel_values: int
    config: Any
    trains_tower: bool

    @staticmethod
    def of(pretrained: Pretrained, pixel_values: int) -> "ImageMemory":
        return ImageMemory(pixel_values, pretrained.config, pretrained.plan.model.vision == "all")

    def added_to(self, forecast: Any, compute_dtype: str) -> Any:
        """The planner's forecast with "images" in its memory. Its `fits` is the caller's to check again."""
        if not self.pixel_values:
            return forecast
        per_sequence = self._bytes_per_sequence(4 if compute_dtype == "float32" else 2)
        image_bytes = per_sequence * forecast.settings["data.micro_batch_size"]
        memory = dict(forecast.bytes_per_device)
        memory |= {"images": image_bytes, "total": memory.pop("total") + image_bytes}
        return replace(forecast, bytes_per_device=memory)

    def _bytes_per_sequence(self, value_bytes: int) -> int:
        """The pixels, and the tower's activations: those of all layers if it trains, and else of one."""
        width = self._setting("embed_dim", "hidden_size", default=1024)
        mlp_width = self._setting("intermediate_size", default=4 * width)
        layers = self._setting("num_hidden_layers", "depth", default=24)
        patch_size = self._setting("patch_size", default=_USUAL_PATCH_SIZE)
        patches = self.pixel_values // (_CHANNELS * patch_size**2 * self._setting("temporal_patch_size", default=1))
        per_layer = _KEPT_PER_WIDTH * width + _KEPT_PER_MLP_WIDTH * mlp_width
        # Some projectors choose among the outputs of all layers, which are then kept in any case.
        per_patch = layers * per_layer if self.trains_tower else per_layer + layers * width
        return 4 * self.pixel_values + value_bytes * patches * per_patch

    def _setting(self, *names: str, default: int) -> int:
        tower = getattr(self.config, "vision_config", None)
        values = (getattr(tower, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), default)
