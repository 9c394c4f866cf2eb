"""In PyTorch the values change places, since FSDP2 and the optimizer hold on to the parameters' memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshwright_train.finetune.online.reference import InitialWeights


def keep_initial_weights(model: torch.nn.Module) -> InitialWeights:
    pairs = [(parameter, parameter.detach().clone()) for parameter in model.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def exchange() -> None:
        for parameter, other in pairs:
            own = parameter.clone()
            parameter.copy_(other)
            other.copy_(own)

    @contextmanager
    def initial_weights() -> Iterator[None]:
        exchange()
        try:
            yield
        finally:
            exchange()

    return initial_weights
