"""Welcomes a script's probes and judges their records, as the runner does in a headless run."""

import argparse
import functools
import json
import os
import selectors
from dataclasses import replace
from pathlib import Path

from engine.records.commands import SETTINGS_VARIABLE, Go, Settings, Welcome
from engine.records.run import Hello, RunEnded, RunStarted
from engine.records.tail import tail_path
from engine.rules.judge import Ignore, Judge
from engine.runner.pipeline import ShardCombiner
from engine.runner.plan import BOOT_FOLDER
from engine.runner.transport import Listener

SEED = 1
FLAGS = argparse.ArgumentParser(prog="a forked run")
FLAGS.add_argument("--device")
FLAGS.add_argument("--gradcheck", action="store_true")
FLAGS.add_argument("--trace-step", type=int)
FLAGS.add_argument("--ignore", action="append", default=[])


class SmallRunner:
    """Registers its sockets with `selector`, each with the function to call when it is ready."""

    def __init__(self, argv, flags, selector):
        self._settings = vars(FLAGS.parse_args(flags))
        self._judge = Judge([Ignore(*text.split(":", 1)) for text in self._settings.pop("ignore")])
        self._combiner = ShardCombiner(elsewhere=False)
        self._selector, self._listener = selector, Listener()
        self._connections, self._records = [], []
        selector.register(self._listener.socket, selectors.EVENT_READ, self._accept)
        command = ["tui", "run", Path(argv[0]).name, "--seed", str(SEED)]
        self._take([RunStarted(argv=argv, cwd="", started_at=0, seed=SEED, command=command)])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for connection in self._connections:
            connection.close()
        self._listener.close()

    def environment(self, env):
        """Adds to `env` what starts the probe."""
        socket = self._listener.path
        usual = {"seed": SEED, "capsule_folder": os.path.join(self._listener.folder, "capsules")}
        settings = Settings(socket=socket, boot_path=[str(BOOT_FOLDER)], **usual | self._settings)
        return env | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT_FOLDER), env.get("PYTHONPATH")])),
            SETTINGS_VARIABLE: json.dumps(settings.as_dict()),
        }

    def finish(self, returncode):
        """Returns all the records, findings included."""
        end = RunEnded(status="failed" if returncode else "completed", exit_code=returncode)
        self._take([*self._combiner.flush(), end])
        return self._records

    def _accept(self):
        connection = self._listener.accept()
        self._connections.append(connection)
        read = functools.partial(self._read, connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, read)

    def _read(self, connection):
        for record in connection.receive():
            if isinstance(record, Hello):
                rank = record.rank if record.distributed else self._connections.index(connection)
                record = replace(record, rank=rank)
                connection.tail_path = tail_path(self._listener.path, record.pid)
                connection.send(Welcome(rank=rank, go=Go()))
            self._take(self._combiner.feed(record))
        if connection.closed:
            self._selector.unregister(connection.socket)

    def _take(self, records):
        for record in records:
            self._records += [record, *self._judge.feed(record)]
