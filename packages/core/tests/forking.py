"""A whole executor, with flaws on request. As a script, it prints what the suite says of each that is named."""

import json
import multiprocessing
import os
import socket
import sys
from contextlib import ExitStack
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import Literal

import meshwright as mw
from meshwright.descriptions import Choice, Section
from meshwright.interfaces import Executor
from meshwright.registry import registry
from meshwright.testing import check_executor, installed


def work(function, args, variables, pipe):
    os.environ.update(variables)
    try:
        pipe.send(function(*args))
    except Exception as error:
        pipe.send(error)


class Forks(Executor):
    name: Literal["forks"] = "forks"
    flaw: str = ""

    def run(self, function, *args):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(self.workers)}
        forking = multiprocessing.get_context("fork")
        ranks = {}
        with ExitStack() as stack:
            for rank in range(self.workers):
                variables = {} if self.flaw == "no variables" else world | {"RANK": str(rank)}
                receiver, sender = forking.Pipe(duplex=False)
                process = forking.Process(target=work, args=(function, args, variables, sender))
                process.start()
                sender.close()
                ranks[receiver] = rank
                stack.callback(process.join if self.flaw == "waits" else process.kill)
                if self.flaw == "in turn":
                    process.join()
            results = self.collect(ranks)
        if self.flaw == "by ending":
            return list(results.values())
        return [results[rank] for rank in sorted(results)]

    def collect(self, ranks):
        """The results by rank, in the order of their arrival. It raises at the first error."""
        results = {}
        while ranks:
            pipe = wait(list(ranks))[0]
            try:
                result = pipe.recv()
            except EOFError:
                result = None if self.flaw == "misses deaths" else mw.MeshwrightError("A worker died.")
            if isinstance(result, Exception):
                raise RuntimeError("A worker failed.") if self.flaw == "hides the cause" else result
            results[ranks.pop(pipe)] = result
        return results


def verdict(flaw):
    try:
        check_executor("forks", seconds=1 if flaw in ("in turn", "waits", "misses deaths") else 30, flaw=flaw)
    except AssertionError as error:
        return str(error)
    return "passed"


if __name__ == "__main__":
    sections = []
    if "executor" not in registry().names("sections"):
        sections.append(Section("executor", Executor, choices="executors"))
    hooks = {"meshwright_sections": lambda: sections, "meshwright_executors": lambda: [Choice("forks", Forks)]}
    with installed(SimpleNamespace(MESHWRIGHT_API=1, **{name: mw.hookimpl(hook) for name, hook in hooks.items()})):
        print(json.dumps(list(map(verdict, sys.argv[1:]))))
