"""Checks the arguments of a call of a language model, alike in both frameworks."""

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright.modules import LABELS, Module
from meshwright_layers.nn.heads import Readout

#: Why a model has no plain head, once `prepare` has replaced that layer.
REPLACED_HEAD = "its head is quantized, or was replaced"
#: Why a scorer predicts no tokens.
SCORER = "it is a reward model or classifier, which has a score head in place of a language model's"


def check_branches(segment_ids: Array | None, branch_ids: Array | None, positions: Array | None) -> None:
    if branch_ids is None and positions is None:
        return
    if segment_ids is None or branch_ids is None or positions is None:
        raise UsageError("branch_ids and positions go together, and with segment_ids. Give all three.")
    shapes = [tuple(x.shape) for x in (segment_ids, branch_ids, positions)]
    if len(set(shapes)) > 1:
        raise UsageError(f"segment_ids, branch_ids and positions must all be (batch, length), not {shapes}.")


def check_outputs(
    model: Module, targets: Array | None, readout: Readout | None, *, scores: bool, return_balance_loss: bool
) -> None:
    is_scorer = LABELS.get(model) is not None
    if is_scorer and (targets is not None or readout is not None or not scores):
        raise UsageError(
            f"This model gives no logits and takes neither targets nor readout, because {SCORER}. Pass scores=True."
        )
    if scores and not is_scorer:
        raise UsageError("A language model has no scores. Call Pretrained's use_score_head before its model is used.")
    if targets is not None and readout is not None:
        raise UsageError("Pass either targets or readout, not both.")
    if return_balance_loss and targets is None and readout is None and not scores:
        raise UsageError("return_balance_loss goes with targets, readout or scores. Give one of them.")


def check_temperature(temperature: float, targets: Array | None) -> None:
    if temperature != 1 and (targets is None or temperature <= 0):
        raise UsageError("temperature must be positive, and goes with targets. Change it, or remove it.")


def answers_beyond(length: float, branch_ids: Array, positions: Array) -> Array:
    """Whether a batch has an answer, and a token beyond so many positions."""
    xp = namespace(positions)
    return xp.any(branch_ids != 0) & xp.any(positions >= length)


def rotary_obstacle(fixed_rotary_length: float) -> str:
    """Why a prefix cannot be shared under the rotary kinds that follow the length."""
    return (
        f"beyond {fixed_rotary_length} tokens its rotary frequencies follow the length, so the prompt's states "
        "differ from one answer to the next"
    )


def prefix_error(reason: str) -> UsageError:
    return UsageError(f"This model cannot take branch_ids, because {reason}. Repeat the prompt for each answer.")


def readout_error(reason: str) -> UsageError:
    return UsageError(f"This model cannot take readout, because {reason}. Use targets, or its logits.")
