"""The plan's section [train]."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from meshwright.options import Options
from meshwright.plan_files import as_tables


class TrainOptions(Options):
    """How long to train, and what to do on the way."""

    alternatives = (("steps", "epochs"),)

    steps: int | None = Field(None, gt=0)
    """The number of optimizer steps. With neither this nor `epochs`, the run is one epoch."""
    epochs: float | None = Field(None, gt=0, le=100_000)
    """The number of epochs, instead of `steps`. It may be a fraction."""
    eval_every: int | None = Field(None, gt=0)
    """Steps between evaluations of the held-out data. Absent, it is evaluated before and after training."""
    show: str | None = None
    """A prompt, whose answers before and after training are printed. `generate` answers it if it is given no other."""
    compile: bool | Annotated[str, Field(min_length=1)] = False
    """In PyTorch, true or a `torch.compile` backend compiles the blocks and the optimizer. JAX always compiles."""
    cuda_graphs: bool = True
    """In PyTorch on one GPU, replay SFT's micro-batches as CUDA graphs where that is faster. Results are the same."""
    extensions: Annotated[dict[str, dict[str, Any]], BeforeValidator(as_tables)] = Field(default_factory=dict)
    """The loop's extensions (callbacks), as names or as tables of their keys."""

    @field_validator("compile", mode="before")
    @classmethod
    def _parse_boolean(cls, value: Any) -> Any:
        """Text would otherwise be taken for a backend's name."""
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        return value

    @model_validator(mode="after")
    def _check_extensions(self) -> Self:
        if self.extensions:
            from meshwright_train.loop.naming import check_extension  # Most plans need not import the loop.

            for label, settings in self.extensions.items():
                check_extension(label, settings)
        if self.eval_every is not None and "trigger" in self.extensions.get("evaluation", {}):
            raise ValueError("train.eval_every and train.extensions.evaluation.trigger are both set. Remove one.")
        return self

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("train.steps and train.epochs are both set. Remove one.")
        return self
