"""How a job ends badly, beside `InputError`."""

from pipeline.report import Report


class GateError(Exception):
    """The quantized model failed validation, and was not delivered."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class JobError(Exception):
    """Storage or workers kept failing. Finished work is kept, so the same command resumes."""
