"""The process in which reward functions run. Each request gets their `Scores`, or a text that says what went wrong."""

import faulthandler
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from meshwright import MeshwrightError
from meshwright.errors import summary
from meshwright_train.finetune.rewards.functions import load_reward


def main(channel: int, stack_file: int) -> None:
    """Serve until the other end of the channel is closed.

    Args:
        channel: The descriptor of a connection.
        stack_file: That of a file, which gets the stack of a function that has timed out.
    """
    # A scheduler signals all of a job's processes, and the run wants to finish its step. SIG_IGN would be inherited.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(channel), stack_file)


def _serve(connection: Connection, stack_file: int) -> None:
    all_options, columns, max_new_tokens, seconds = connection.recv()
    try:
        rewards = [load_reward(options, columns, max_new_tokens) for options in all_options]
    except MeshwrightError as error:
        connection.send(str(error))
        return
    connection.send(None)
    while True:
        index, samples, state = connection.recv()
        # It ends this process even while a function holds the GIL, and even if the run has been killed.
        faulthandler.dump_traceback_later(seconds, file=stack_file, exit=True)
        try:
            reply: object = rewards[index](samples, state)
        except (Exception, SystemExit) as error:  # It is the user's, and can raise anything.
            reply = summary(error) + _place_in(all_options[index].name or "", error)
        faulthandler.cancel_dump_traceback_later()
        connection.send(reply)


def _place_in(address: str, error: BaseException) -> str:
    """The last line of the function's own file that the error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if address.startswith(f"{frame.filename}:")]
    return f", at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
