"""Real worker processes that start at once, for the tests whose subject is not how workers are started.

Importing the frameworks takes a fresh process several seconds. These are forked from one server, which has imported
them and done nothing else.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from contextlib import ExitStack
from multiprocessing.connection import wait

import cloudpickle

_SERVER = multiprocessing.get_context("forkserver")
# One that is not installed is passed over.
_SERVER.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "flax.nnx", "optax", "pytest"),
        *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
        *("meshwright.testing", "meshwright_sharding.runtime.torch", "meshwright_train.finetune.commands.train"),
    ]
)


def run(workers, function, *arguments, seconds=600):
    """Calls the function in each process, which has torchrun's variables. Returns the results by rank."""
    work = cloudpickle.dumps((function, arguments))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "no_proxy": "*"}
        shared |= {"WORLD_SIZE": str(workers), "LOCAL_WORLD_SIZE": str(workers), "OMP_NUM_THREADS": "1"}
        shared |= {"MESHWRIGHT_RENDEZVOUS": f"{folder}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
        ranks = {}
        for rank in range(workers):
            ours, theirs = _SERVER.Pipe()
            stack.enter_context(ours)
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _SERVER.Process(target=_work, args=(work, variables, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            ranks[ours] = rank
        # A process that has answered lives on until all have, since the others may still need it.
        results = {}
        while waiting := [pipe for pipe, rank in ranks.items() if rank not in results]:
            answered = wait(waiting, seconds)
            assert answered, f"No worker has answered in {seconds} s."
            results[ranks[answered[0]]], error = cloudpickle.loads(answered[0].recv_bytes())
            if error is not None:
                raise error
        return [results[rank] for rank in range(workers)]


def launch(executor, function, plan, *arguments):
    """Stands in for `LocalExecutor.launch`."""
    if executor.workers == 1:
        return [function(plan, *arguments)]
    return run(executor.workers, function, plan, *arguments)


def _work(work, variables, pipe):
    os.environ.clear()
    os.environ.update(variables)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    try:
        function, arguments = cloudpickle.loads(work)
        answer = function(*arguments), None
    except BaseException as error:
        error.add_note(f"In rank {variables['RANK']}:\n{traceback.format_exc()}")
        answer = None, error
    pipe.send_bytes(cloudpickle.dumps(answer))
    pipe.poll(None)
