"""The agent of the local executor: `python -m ireefleet_workers.node.local_agent FD…`.

Its settings come first, on the first pipe. After them, each pipe carries calls and their answers.
"""

import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection

from ireefleet_workers.children.process import name_this_process
from ireefleet_workers.node import pipes
from ireefleet_workers.node.agent import Agent, exit_with_children
from ireefleet_workers.node.settings import AgentSettings
from ireefleet_workers.node.worker import WarmUp
from ireefleet_workers.steps import load_usual_steps


def main(first: Connection, others: Sequence[Connection]) -> None:
    name_this_process("ireefleet-agent")
    agent = Future[Agent]()
    warm_up = None
    with suppress(Exception):  # The agent will meet it again.
        warm_up = WarmUp()
    threading.Thread(target=load_usual_steps, daemon=True).start()
    try:
        agent.set_result(Agent(AgentSettings(*pipes.receive(first)), warm_up))
    except EOFError:  # Its scheduler left without ever leading.
        exit_with_children()
    except Exception as error:  # Every call will say so.
        agent.set_exception(error)
    for pipe in others:
        threading.Thread(target=_answer_calls, args=(pipe, agent), daemon=True).start()
    _answer_calls(first, agent)


def _answer_calls(pipe: Connection, agent: Future[Agent]) -> None:
    with suppress(EOFError, OSError):
        while True:
            method, arguments = pipes.receive(pipe)
            try:
                answer = "", getattr(agent.result(), method)(*arguments)
            except Exception as error:
                answer = f"{type(error).__name__}: {error}", None
            pipes.send(pipe, answer)
    exit_with_children()


if __name__ == "__main__":
    first_pipe, *other_pipes = (Connection(int(fd)) for fd in sys.argv[1:])
    main(first_pipe, other_pipes)
