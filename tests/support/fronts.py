"""Fronts apart from their scheduler in all but their process: real links, sockets and shared ports."""

import asyncio
import dataclasses
import os

from tercet_scheduler import front_main


class FrontTasks:
    """A FrontLauncher whose fronts are tasks on the scheduler's loop, which start in a tenth of the time."""

    def __init__(self, folder):
        self._folder = folder
        self._stop = asyncio.Event()
        self._tasks = []

    async def start(self, fronts):
        for settings in fronts:
            own = dataclasses.replace(settings, shared_socket_fd=os.dup(settings.shared_socket_fd))
            task, _ = await start_front(own, self._folder, self._stop)
            self._tasks.append(task)

    async def keep_running(self, joined_pids):
        pass

    def terminate(self):
        self._stop.set()

    async def stop(self, seconds):
        await asyncio.gather(*self._tasks)


async def start_front(settings, folder, stop):
    """Returns its task and its addresses."""
    listening = asyncio.Future()
    task = asyncio.create_task(
        front_main.serve(settings, folder, lambda *each: listening.set_result(each), stop)
    )
    await asyncio.wait([task, listening], return_when=asyncio.FIRST_COMPLETED)
    return task, (task if task.done() else listening).result()
