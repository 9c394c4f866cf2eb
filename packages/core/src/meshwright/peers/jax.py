"""The processes of jax.distributed."""

import jax
from jax.experimental import multihost_utils

from meshwright.peers import Peers


def find() -> Peers:
    if not jax.distributed.is_initialized():
        return Peers()
    return Peers(jax.process_index(), jax.process_count(), multihost_utils.process_allgather)
