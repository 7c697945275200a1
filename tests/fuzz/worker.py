"""A process that runs programs, so that a crash or a hang is one more outcome."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import traceback

from fuzz.outcome import Outcome

_FORK = multiprocessing.get_context("fork")
_STDERR = 2


class Worker:
    """Answers each request with an `Outcome`, or dies trying."""

    def __init__(self, answer):
        self.connection, theirs = _FORK.Pipe()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = _FORK.Process(target=self._serve, args=(theirs, answer), daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, connection, answer):
        os.dup2(self._log.fileno(), _STDERR)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable(_STDERR, all_threads=False)
        faulthandler.register(signal.SIGALRM, _STDERR, all_threads=False, chain=True)
        while True:
            patience, request = connection.recv()
            signal.alarm(patience)
            try:
                outcome = answer(*request)
            except Exception as error:
                outcome = Outcome("exception", f"{error!r}\n{traceback.format_exc()}")
            signal.alarm(0)
            connection.send(outcome)

    def ask(self, patience, *request):
        """After `patience` seconds, the worker has hung."""
        self._log.seek(0)
        self._log.truncate()
        self.connection.send((patience, request))

    def outcome(self):
        """A failure comes with all that the worker wrote to its standard error."""
        try:
            outcome = self.connection.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode
            outcome = Outcome("hang" if code == -signal.SIGALRM else "crash", f"exit status {code}")
        if not (outcome and outcome.is_failure):
            return outcome
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        return outcome._replace(detail=f"{outcome.detail}\n{log}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self._log.close()
